"""The CPU back end: `kernel(spec, machine)`."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ..kernel import Kernel
from ..specs.conv import Conv
from ..specs.copy import Copy
from ..specs.dense import Dense
from ..specs.fused import Pair
from ..specs.pool import Pool
from ..specs.reductions import GlobalPool, InstanceNorm, InstanceNormGrad
from . import copy, dense, pool, reductions
from .conv import depthwise, direct, fused_depthwise, fused_norm, winograd
from .machine import Machine

__all__ = ["Kernel", "Spec", "kernel"]

Spec = Conv | Copy | Dense | GlobalPool | InstanceNorm | InstanceNormGrad | Pool

_RULES: dict[type, tuple[Callable[[Any, Machine], Kernel | None], ...]] = {
    Conv: (winograd.kernel, depthwise.in_blocks, direct.kernel, depthwise.kernel),
    Copy: (copy.by_squares, copy.kernel),
    Dense: (dense.kernel,),
    GlobalPool: (reductions.kernel,),
    InstanceNorm: (reductions.kernel,),
    InstanceNormGrad: (reductions.kernel,),
    Pool: (pool.by_blocks, pool.by_outputs),
}
"""Tried in order. A rule returns None to decline, and the last of each row never does."""


@lru_cache(maxsize=1024)
def kernel(spec: Spec, machine: Machine) -> Kernel:
    return next(filter(None, (rule(spec, machine) for rule in _RULES[type(spec)])))


@lru_cache(maxsize=1024)
def joint_kernel(spec: Pair, machine: Machine) -> Kernel | None:
    """None where two kernels are as fast."""
    if isinstance(spec.second, Conv):
        return fused_depthwise.kernel(spec.first, spec.second, machine)
    return fused_norm.kernel(spec.first, spec.second, machine)
