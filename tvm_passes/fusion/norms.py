"""Layer norm, RMS norm and softmax, found however a model spells them out.

The last operator of each becomes the anchor. Those before it stay if anything else reads them.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..kernels.specs import FLOATS, GlobalPool, View
from . import anchors
from .graph import Anchor, Node, Unclaimed, operands

_ROUNDING = 1e-6
"""How far a constant in float32 may be from the fraction that it stands for."""


class Rows(NamedTuple):
    """A tensor, and the axes along which its rows run."""

    x: Node
    axes: tuple[int, ...]

    @property
    def key(self) -> tuple[Any, tuple[int, ...]]:
        """Equal for the same rows. Each reader of a tensor that is stored in float16, or quantized,
        has a conversion of its own."""
        casts = operands(self.x, "cast")
        if casts and (casts[0].array.dtype, self.x.array.dtype) == ("float16", "float32"):
            return casts[0], self.axes
        return operands(self.x, "dequantize") or self.x, self.axes

    @property
    def length(self) -> int:
        return math.prod(self.x.array.shape[axis] for axis in self.axes)


def _reduction(node: Any) -> tuple[str, Node, tuple[int, ...]] | None:
    """The kind, the input and the axes of a reduction that broadcasts back along those axes."""
    if not isinstance(node, Node):
        return None
    shape = node.array.shape
    while isinstance(node.op, View) and node.op.is_reshape_of(node.inputs[0].array.shape):
        node = node.inputs[0]
    if isinstance(op := node.op, Anchor) and isinstance(op.spec, GlobalPool):
        kind = "mean" if op.spec.kind == "average" else op.spec.kind
        axes = tuple(range(2, len(op.spec.source.shape)))
    elif isinstance(op, Unclaimed) and op.axes:
        kind, axes = op.name, op.axes
    else:
        return None
    (x,) = node.inputs
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.array.shape))
    return (kind, x, axes) if shape == kept else None


def reduced(node: Any, kind: str) -> Rows | None:
    found = _reduction(node)
    return Rows(*found[1:]) if found and found[0] == kind else None


def _mean(node: Any) -> Rows | None:
    """Also a sum, or a mean, with constant factors that make it one."""
    factor = 1.0
    while terms := operands(node, "multiply", number_last=True) or operands(node, "divide"):
        if not isinstance(terms[1], float) or not terms[1]:
            return None
        factor, node = factor * terms[1] ** (1 if node.op[0] == "multiply" else -1), terms[0]
    if rows := reduced(node, "sum"):
        factor *= rows.length
    rows = rows or reduced(node, "mean")
    tolerance = 1e-15 if rows and rows.x.array.dtype == "float64" else _ROUNDING
    return rows if math.isclose(factor, 1, rel_tol=tolerance) else None


def _is_of(rows: Rows | None, x: Any) -> bool:
    return bool(rows and isinstance(x, Node) and rows.key == Rows(x, rows.axes).key)


def _squared(node: Any) -> Node | None:
    a, b = operands(node, "multiply") or operands(node, "square") * 2 or (None, None)
    return a if isinstance(a, Node) and _is_of(Rows(a, ()), b) else None


def _centred(node: Any) -> Rows | None:
    x, mean = operands(node, "subtract") or (None, None)
    return rows if _is_of(rows := _mean(mean), x) else None


def _mean_square(node: Any) -> Rows | None:
    rows = _mean(node)
    return Rows(x, rows.axes) if rows and (x := _squared(rows.x)) else None


def _variance(node: Any) -> Rows | None:
    if squares := _mean_square(node):
        return rows if (rows := _centred(squares.x)) and rows.axes == squares.axes else None
    # The mean square less the square of the mean. A model may keep it from going below 0.
    clamped = operands(node, "relu") or operands(node, "at_least")
    difference = clamped[0] if clamped and clamped[1:] in ((), (0,)) else node
    if terms := operands(difference, "subtract"):
        squares, rows = _mean_square(terms[0]), _mean(_squared(terms[1]))
        return rows if squares and rows and squares.key == rows.key else None
    return reduced(node, "variance")


def _power(node: Any, exponent: float) -> Any:
    """The `x` for which `node` is `x ** exponent`, which is 0.5 or -0.5."""
    if terms := operands(node, "sqrt" if exponent > 0 else "rsqrt"):
        return terms[0]
    if (terms := operands(node, "power")) and terms[1] == exponent:
        return terms[0]
    terms = operands(node, "divide")
    return _power(terms[1], -exponent) if terms and terms[0] == 1 else None


def _unbroadcast(node: Any) -> Any:
    while isinstance(node, Node) and isinstance(node.op, View):
        (x,) = node.inputs
        if len(x.array.shape) != len(node.array.shape):
            break
        if node.op != View.broadcasting(x.array.shape, node.array.shape):
            break
        node = x
    return node


def _norm(x: Any, moment: Any) -> tuple[str, Rows, float] | None:
    """If `x / sqrt(moment)` is one."""
    terms = operands(moment, "add", number_last=True)
    moment, epsilon = terms if terms and isinstance(terms[1], float) else (moment, 0.0)
    centred, rows = _centred(x), _variance(moment)
    if centred and rows and centred.key == rows.key:
        return "layer_norm", centred, epsilon
    rows = _mean_square(moment)
    return ("rms_norm", rows, epsilon) if rows and _is_of(rows, x) else None


def _l2_norm(x: Any, length: Any) -> tuple[str, Rows, float] | None:
    """`x / max(sqrt(sum(x * x)), epsilon)`."""
    length, least = operands(length, "at_least") or (length, 0.0)
    rows = reduced(_power(length, 0.5), "sum")
    if not rows or not isinstance(least, float) or not (squared := _squared(rows.x)):
        return None
    rows = Rows(squared, rows.axes)
    return ("l2_norm", rows, least) if _is_of(rows, x) and not math.isnan(least) else None


def _softmax(power: Any, total: Any) -> tuple[str, Rows, float] | None:
    """Without the maximum taken off, it would overflow where the kernel does not."""
    sums, (shifted,) = reduced(total, "sum"), operands(power, "exp") or (None,)
    x, top = operands(shifted, "subtract") or (None, None)
    rows = reduced(_unbroadcast(top), "max")
    is_match = rows and sums and _is_of(rows, x) and sums == (power, rows.axes)
    return ("softmax", rows, 0) if rows and is_match else None


def _spelled(node: Node) -> tuple[str, Rows, float] | None:
    if terms := operands(node, "divide"):
        x, divisor = terms[0], _unbroadcast(terms[1])
        return _norm(x, _power(divisor, 0.5)) or _l2_norm(x, divisor) or _softmax(x, divisor)
    terms = operands(node, "multiply")
    pairs = [terms, terms[::-1]] if terms else []
    return next(filter(None, (_norm(x, _power(_unbroadcast(f), -0.5)) for x, f in pairs)), None)


def _between(node: Node, x: Node) -> list[Node]:
    """The operators that lead from `x` to `node`."""
    found, work = dict[Node, None](), list(node.inputs)
    while work:
        if (each := work.pop()) not in found and each.op and not _is_of(Rows(x, ()), each):
            found[each] = None
            work += each.inputs
    return list(found)


def claim_norm(node: Node) -> None:
    if not (found := _spelled(node)) or node.array.dtype not in FLOATS:
        return
    name, (x, axes), epsilon = found
    if (
        x.array != node.array.like(x.array.shape, x.array.dtype)
        or x.array.shape != node.array.shape
    ):
        return
    absorbed, rank = _between(node, x), len(x.array.shape)
    if name == "layer_norm" and rank > 3 and axes == tuple(range(2, rank)):
        node.op = anchors.norm(x.array, None, None, epsilon)
    else:
        node.op = anchors.row_norm(x.array, name, axes, epsilon)
    node.inputs, node.absorbed = [x], absorbed
