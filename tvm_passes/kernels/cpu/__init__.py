"""The CPU back end. A rule takes a spec and a `Machine`, and returns None to decline."""

from ..kernel import Rules
from ..specs.conv import Conv
from ..specs.copy import Copy
from ..specs.dense import Dense
from ..specs.fused import Pair
from ..specs.pool import Pool
from ..specs.recurrent import Recurrent
from ..specs.reductions import GlobalPool, InstanceNorm, InstanceNormGrad
from . import copy, dense, pool, recurrent, reductions
from .conv import depthwise, direct, fused_depthwise, fused_norm, winograd

RULES: Rules = {
    Conv: (winograd.kernel, depthwise.in_blocks, direct.kernel, depthwise.kernel),
    Copy: (copy.by_squares, copy.kernel),
    Dense: (dense.kernel,),
    Pair: (fused_depthwise.kernel, fused_norm.kernel),
    Pool: (pool.by_blocks, pool.by_outputs),
    Recurrent: (recurrent.kernel,),
    **dict.fromkeys((GlobalPool, InstanceNorm, InstanceNormGrad), (reductions.kernel,)),
}
