"""The CUDA back end: `kernel(spec, gpu)`. Convolutions leave their results channels-last."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ..kernel import Kernel
from ..specs.conv import Conv
from ..specs.copy import Copy
from ..specs.dense import Dense
from ..specs.pool import Pool
from ..specs.reductions import GlobalPool, InstanceNorm, InstanceNormGrad
from . import copy, pool
from . import gemm as products
from . import reductions as planes
from .builder import Gpu

__all__ = ["Gpu", "kernel"]

_RULES: dict[type, Callable[[Any, Gpu], Kernel]] = {
    Conv: products.conv,
    Copy: copy.kernel,
    Dense: products.dense,
    Pool: pool.kernel,
    **dict.fromkeys((GlobalPool, InstanceNorm, InstanceNormGrad), planes.kernel),
}


@lru_cache(maxsize=1024)
def kernel(spec: Any, gpu: Gpu) -> Kernel:
    return _RULES[type(spec)](spec, gpu)
