"""Values that would crash a kernel, such as an index out of range.

A constant is checked now. Anything else goes through a kernel that makes the call fail.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import relax

from ..node import Node, const, int64, take, unless

op = relax.op
Bound = int | np.ndarray


def checked_indices(
    node: Node, i: int, axes: int | Sequence[int], signed: bool = True
) -> relax.Expr:
    """Input `i`, which indexes an axis of the first input, or holds coordinates along several.

    If `signed`, an index may count from the end.
    """
    chosen, dims = np.asarray(axes, np.int64), node.dims(0)
    if all(isinstance(dims[axis], int) for axis in chosen.ravel()):
        ends = np.reshape([dims[axis] for axis in chosen.ravel()], chosen.shape)
        return within(node, i, -ends * signed, ends - 1, "indices")
    wide = node.let(node.cast(i, "int64"))
    end = node.let(take(node.sizes(0), chosen))
    least = op.negative(end) if signed else int64(0)
    is_outside = op.logical_or(op.less(wide, least), op.greater_equal(wide, end))
    return unless(node, node.input(i), is_outside, "has an index out of range")


def within(node: Node, i: int, least: Bound, most: Bound, what: str) -> relax.Expr:
    """The integers of input `i`, checked to be from `least` to `most`."""
    problem = f"needs its {what} to be from {least} to {most}"
    if isinstance(x := node.values[i], np.ndarray):
        if ((x < least) | (x > most)).any():
            raise node.error(problem)
        return node.input(i)
    wide = node.let(node.cast(i, "int64"))
    is_outside = op.logical_or(op.less(wide, int64(least)), op.greater(wide, int64(most)))
    return unless(node, node.input(i), is_outside, problem)


def holds(node: Node, i: int, number: int) -> relax.Expr:
    return op.equal(node.input(i), const(number, node.dtype(i)))
