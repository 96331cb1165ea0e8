"""The CPU back end. A rule takes a spec and a `Machine`, and returns None to decline."""

from .. import specs
from ..kernel import Rules
from . import attention, copy, dense, matmul, pool, recurrent, reductions, resample, rows, shuffle
from .conv import depthwise, direct, fused_depthwise, fused_norm, integer_winograd, winograd

RULES: Rules = {
    specs.Attention: (attention.kernel,),
    specs.Conv: (
        winograd.kernel,
        integer_winograd.kernel,
        depthwise.in_blocks,
        direct.kernel,
        depthwise.kernel,
    ),
    specs.Copy: (copy.to_channels_last, copy.by_squares, copy.to_bytes, copy.kernel),
    specs.Dense: (dense.kernel,),
    specs.FusedLayers: (fused_depthwise.kernel, fused_norm.kernel),
    specs.MatMul: (matmul.kernel,),
    specs.Pool: (pool.by_blocks, pool.by_outputs),
    specs.Recurrent: (recurrent.kernel,),
    specs.Resample: (resample.kernel,),
    specs.RowNorm: (rows.kernel,),
    specs.Shuffle: (shuffle.kernel,),
    **dict.fromkeys(specs.REDUCTIONS, (reductions.kernel,)),
}
