"""Exact BatchNorm folding and fast CNN kernels for Apache TVM. Other modules are internal."""

from typing import TYPE_CHECKING

from . import _tvm, ops, relax, relay
from .deploy.profile import target
from .errors import Error
from .passes import FoldBatchNorm, LowerBatchNorm

if TYPE_CHECKING or not _tvm.HAS_RELAY:
    from . import gradient  # noqa: F401
    from .build import compile
    from .quantization import quantize
    from .runtime.model import Model, load
else:
    Model, compile, load, quantize = (
        _tvm.unavailable(f"tvm_passes.{n}") for n in ("Model", "compile", "load", "quantize")
    )

__all__ = [
    "Error",
    "FoldBatchNorm",
    "LowerBatchNorm",
    "Model",
    "compile",
    "load",
    "ops",
    "quantize",
    "relax",
    "relay",
    "target",
]
