"""Exact BatchNorm folding and fast CNN kernels for Apache TVM. Other modules are internal."""

from . import relax
from .deploy.profile import target
from .errors import Error
from .model import Model, compile, load
from .passes import FoldBatchNorm, LowerBatchNorm

__all__ = [
    "Error",
    "FoldBatchNorm",
    "LowerBatchNorm",
    "Model",
    "compile",
    "load",
    "relax",
    "target",
]
