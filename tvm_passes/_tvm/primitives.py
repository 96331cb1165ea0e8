"""Schedule primitives on TE's operations, under one name on both versions of TVM."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import HAS_RELAY

if TYPE_CHECKING or not HAS_RELAY:
    from .primitives_v0_27 import Primitives, TensorRead, tensor_read
else:
    from .primitives_v0_19 import Primitives, TensorRead, tensor_read

__all__ = ["Primitives", "TensorRead", "tensor_read"]
