"""The CUDA back end. A rule takes a spec and a `Gpu`. Convolutions write channels-last."""

from ..kernel import Rules
from ..specs.conv import Conv
from ..specs.copy import Copy
from ..specs.dense import Dense
from ..specs.fused import Pair
from ..specs.pool import Pool
from ..specs.recurrent import Recurrent
from ..specs.reductions import GlobalPool, InstanceNorm, InstanceNormGrad
from . import copy, gemm, pool, recurrent, reductions

RULES: Rules = {
    Conv: (gemm.conv,),
    Copy: (copy.kernel,),
    Dense: (gemm.dense,),
    Pair: (),
    Pool: (pool.kernel,),
    Recurrent: (recurrent.kernel,),
    **dict.fromkeys((GlobalPool, InstanceNorm, InstanceNormGrad), (reductions.kernel,)),
}
