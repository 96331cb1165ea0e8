"""Reductions, and the operators built on a reduction along an axis: softmaxes and scans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tvm import relax, te

from ..._tvm import Expr
from ...relax.values import dtype
from ..node import Node, const, dims_of
from .activations import small_log1p
from .sorting import first_extreme

op = relax.op
Reduce = Callable[[Callable[..., relax.Expr], relax.Expr], relax.Expr]
"""Applies one of Relax's reductions over the node's axes."""
_SOFTMAX_ON_ONE_AXIS = 13
"""Before this opset, a softmax spans its axis and all those after it."""


def _log_sum_exp(node: Node, x: relax.Expr, axes: Sequence[int], reduce: Reduce) -> relax.Expr:
    """The maximum is subtracted first, unless it is not finite."""
    if not axes:
        return x
    zero, top = const(0, dtype(x)), node.let(op.max(x, axes, keepdims=True))
    shift = node.let(op.where(op.isfinite(top), top, zero))
    return op.log(reduce(op.sum, op.exp(x - shift))) + reduce(op.sum, shift)


REDUCTIONS: dict[str, Callable[[relax.Expr, Reduce], relax.Expr]] = {
    "ReduceL1": lambda x, reduce: reduce(op.sum, op.abs(x)),
    "ReduceL2": lambda x, reduce: op.sqrt(reduce(op.sum, x * x)),
    "ReduceLogSum": lambda x, reduce: op.log(reduce(op.sum, x)),
    "ReduceMax": lambda x, reduce: reduce(op.max, x),
    "ReduceMean": lambda x, reduce: reduce(op.mean, x),
    "ReduceMin": lambda x, reduce: reduce(op.min, x),
    "ReduceProd": lambda x, reduce: reduce(op.prod, x),
    "ReduceSum": lambda x, reduce: reduce(op.sum, x),
    "ReduceSumSquare": lambda x, reduce: reduce(op.sum, x * x),
}
_IN_FLOATS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
"""These reduce integers as floats, and truncate the result."""


def reduction(node: Node) -> relax.Expr:
    kind, own = node.source.op_type, node.dtype(0)
    axes = sorted({*map(node.axis, node.integers(1, "axes"))})
    if not axes and not node.attribute("noop_with_empty_axes"):
        axes = [*range(node.rank(0))]

    def reduce(function: Callable[..., relax.Expr], x: relax.Expr) -> relax.Expr:
        return function(x, axes, bool(node.attribute("keepdims", 1))) if axes else x

    # Floats narrower than float32 are widened later, together with the operators around them.
    wide = "uint8" if own == "bool" else own
    if "int" in own and kind in _IN_FLOATS:
        wide = "float64"
    elif kind == "ReduceMean" and own in ("int32", "uint32"):
        wide = "int64"
    elif kind == "ReduceLogSumExp":
        wide = node.wide
    x = node.let(node.cast(0, wide))
    y = REDUCTIONS.get(kind, lambda x, reduce: _log_sum_exp(node, x, axes, reduce))(x, reduce)
    return node.narrowed(y)


def _along_axis(node: Node, function: Callable[[relax.Expr, int], relax.Expr]) -> relax.Expr:
    x, dims = node.widened(), node.dims(0)
    is_old = node.opset < _SOFTMAX_ON_ONE_AXIS
    axis = node.axis(node.attribute("axis", 1 if is_old else -1))
    if not is_old or axis == len(dims) - 1:
        return node.narrowed(function(x, axis))
    rows = node.let(op.reshape(x, [*dims[:axis], math.prod(dims[axis:])]))
    return node.narrowed(op.reshape(function(rows, axis), dims))


def softmax(node: Node) -> relax.Expr:
    return _along_axis(node, op.nn.softmax)


def log_softmax(node: Node) -> relax.Expr:
    """The maximum's own term, 1, is kept out of the sum, where it would swamp a small loss."""

    def along(x: relax.Expr, axis: int) -> relax.Expr:
        total = partial(op.sum, axis=axis, keepdims=True)
        shifted = node.let(x - op.max(x, axis, keepdims=True))
        is_top = node.let(op.equal(shifted, node.number(0)))
        others = total(op.where(is_top, node.number(0), op.exp(shifted)))
        ties = total(op.astype(is_top, node.wide)) - node.number(1)
        return shifted - small_log1p(node, others + ties)

    return _along_axis(node, along)


def hardmax(node: Node) -> relax.Expr:
    def along(x: relax.Expr, axis: int) -> relax.Expr:
        def is_top(at: Sequence[Expr], top: te.Tensor) -> Expr:
            return (top(*at[:axis], 0, *at[axis + 1 :]) == at[axis]).astype(node.wide)

        return node.compute("hardmax", dims_of(x), is_top, first_extreme(node, x, axis, op.max))

    return _along_axis(node, along)


def cumulative(scan: Callable[..., relax.Expr]) -> Callable[[Node], relax.Expr]:
    def convert(node: Node) -> relax.Expr:
        if len(given := node.integers(1, "axis")) != 1:
            raise node.error("needs one axis")
        axis = node.axis(given[0])
        turned = partial(op.flip, axis=axis) if node.attribute("reverse") else lambda x: x
        x, dims = turned(node.widened()), node.dims(0)
        along = partial(scan, axis=axis, exclusive=bool(node.attribute("exclusive")))
        if isinstance(dims[axis], int):
            return node.narrowed(turned(along(x)))
        # TVM's scan writes a first element even if the axis has none, so it is given one more.
        last = op.zeros([*dims[:axis], 1, *dims[axis + 1 :]], node.wide)
        y = node.cropped("cut", along(op.concat([x, last], axis)), dims)
        return node.narrowed(turned(y))

    return convert
