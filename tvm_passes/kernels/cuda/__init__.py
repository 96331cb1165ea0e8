"""The CUDA back end. A rule takes a spec and a `Gpu`. Convolutions write channels-last."""

from .. import specs
from ..kernel import Rules
from . import copy, depthwise, gemm, pool, recurrent, reductions, tensor_layers

RULES: Rules = {
    specs.Conv: (depthwise.conv, tensor_layers.layer, gemm.layer),
    specs.Copy: (copy.kernel,),
    specs.Dense: (tensor_layers.layer, gemm.layer),
    specs.FusedLayers: (),
    specs.Pool: (pool.kernel,),
    specs.Recurrent: (recurrent.kernel,),
    **dict.fromkeys(specs.REDUCTIONS, (reductions.kernel,)),
}
