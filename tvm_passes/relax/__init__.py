"""The Relax passes. Only `pipeline` is public."""

from typing import TYPE_CHECKING

from .. import installed

if TYPE_CHECKING or not installed.HAS_RELAY:
    from .pipeline import pipeline
else:
    pipeline = installed.unavailable("tvm_passes.relax.pipeline")

__all__ = ["pipeline"]
