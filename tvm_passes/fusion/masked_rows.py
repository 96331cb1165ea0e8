"""What a model does about a query whose keys are all masked, and whose softmax is therefore NaN.

Each way is `where(test, 0, weights)`. They differ in the test, and so in what becomes of a NaN that
has another cause.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .graph import Node, Unclaimed
from .norms import reduced


class Zeroing(NamedTuple):
    rows: str
    """As `Attention.zeroes`."""
    weights: Node
    test: Node
    members: list[Node]
    """The operators of the test that read the scores or the weights."""


def _args(node: Any, name: str) -> tuple[Any, ...]:
    is_it = isinstance(node, Node) and isinstance(node.op, Unclaimed) and node.op.name == name
    return tuple(node.op.args or node.inputs) if is_it else ()


def _compared(node: Any, number: float) -> Any:
    """The `x` for which `node` is `x == number`."""
    x, other = _args(node, "equal") or (None, None)
    return x if other == number else None


def _is_all_masked(test: Node, scores: Node, axis: int) -> bool:
    """As `max(scores) == -inf` or, from PyTorch, `max(int(scores != -inf)) == 0`."""
    while (inner := _args(test, "logical_not")) and (twice := _args(inner[0], "logical_not")):
        (test,) = twice
    if reduced(_compared(test, -math.inf), "max") == (scores, (axis,)):
        return True
    counts, axes = reduced(_compared(test, 0), "max") or (None, ())
    (is_seen,) = _args(counts, "astype") or (None,)
    (is_masked,) = _args(is_seen, "logical_not") or (None,)
    return axes == (axis,) and _compared(is_masked, -math.inf) is scores


def _down_to(node: Node, end: Node) -> list[Node]:
    """Of a chain of operators that each have one input."""
    return [] if node is end else [node, *_down_to(node.inputs[0], end)]


def zeroing(node: Node, axis: int) -> Zeroing | None:
    """If `node` makes whole rows of weights 0. `axis` is that of the keys."""
    test, zero, weights = _args(node, "where") or (None, None, None)
    if not isinstance(weights, Node) or weights.array.shape != node.array.shape:
        return None
    if zero != 0 and not (isinstance(zero, Node) and _is_zeros(zero)):
        return None
    if _args(test, "isnan") == (weights,):
        return Zeroing("nan", weights, test, [test])
    for scores in weights.inputs[:1]:
        if _is_all_masked(test, scores, axis):
            return Zeroing("masked", weights, test, _down_to(test, scores))
    sizes = (1,) * len(node.array.shape) + test.array.shape
    is_by_row = sizes[axis - len(node.array.shape)] == 1
    return Zeroing("flagged", weights, test, []) if is_by_row else None


def _is_zeros(node: Node) -> bool:
    return node.constant is not None and not node.constant.any()
