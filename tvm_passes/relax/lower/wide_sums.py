"""Give the sums that are left to TVM an accumulator that is wide enough."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import tvm
from tvm import relax

from ..graph import Call, Graph, rule_pass
from ..op_names import ADAPTIVE_POOLS, AVERAGE_POOLS, CONVS, TRANSPOSED_CONVS
from ..values import NARROW_FLOATS, dtype, static_shape

_FLOAT32_TERMS = 1 << 12
"""Longer sums are taken in float64, since the error of a running sum grows with its length."""

Terms = Callable[[Sequence[int], Sequence[int], Call], int]
"""The length of each sum, from the shapes of the first argument and the first result."""


def _reduced(x: Sequence[int], y: Sequence[int], call: Call) -> int:
    return math.prod(x) // max(math.prod(y), 1)


def _along_axis(x: Sequence[int], y: Sequence[int], call: Call) -> int:
    return x[call.attrs.axis]


def _float32_at_most(x: Sequence[int], y: Sequence[int], call: Call) -> int:
    """The rounding errors of products mostly cancel, and TVM's norms take nothing wider."""
    return 0


_SUMS: dict[str, Terms] = {
    **dict.fromkeys(("sum", "mean", "variance", "std", *AVERAGE_POOLS, *ADAPTIVE_POOLS), _reduced),
    **dict.fromkeys(("softmax", "log_softmax"), _along_axis),
    "batch_norm": lambda x, y, call: math.prod(x) // max(x[call.attrs.axis], 1),
    **dict.fromkeys(("matmul", *CONVS, *TRANSPOSED_CONVS), _float32_at_most),
    **dict.fromkeys(("instance_norm", "layer_norm"), _float32_at_most),
}


def widen_sums() -> tvm.transform.Pass:
    return rule_pass("WidenSums", _widened)


def _widened(graph: Graph, var: relax.Var) -> relax.Expr | None:
    if not (call := graph.call(var, *_SUMS)) or getattr(call.attrs, "out_dtype", None):
        return None
    narrow, several = dtype(call.args[0]), isinstance(var.ty, tvm.ir.TupleType)
    types = list(var.ty.fields) if several else [var.ty]
    x, y = static_shape(call.args[0].ty), static_shape(types[0])
    terms = 0 if x is None or y is None else _SUMS[call.name](x, y, call)
    wide = "float64" if terms > _FLOAT32_TERMS else "float32"
    if narrow not in (*NARROW_FLOATS, "float32") or narrow == wide:
        return None
    result = relax.Call(call.op, [relax.op.astype(arg, wide) for arg in call.args], call.attrs)
    if not several:
        return relax.op.astype(result, narrow)
    fields = (relax.TupleGetItem(result, i) for i in range(len(types)))
    return relax.Tuple([relax.op.astype(field, narrow) for field in fields])
