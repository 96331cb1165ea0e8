"""The CUDA back end. A rule takes a spec and a `Gpu`. Convolutions write channels-last."""

from .. import specs
from ..kernel import Rules
from . import copy, gemm, pool, recurrent, reductions

RULES: Rules = {
    specs.Conv: (gemm.conv,),
    specs.Copy: (copy.kernel,),
    specs.Dense: (gemm.dense,),
    specs.FusedLayers: (),
    specs.Pool: (pool.kernel,),
    specs.Recurrent: (recurrent.kernel,),
    **dict.fromkeys(specs.REDUCTIONS, (reductions.kernel,)),
}
