"""Resizes and rolls, which importers spell as several gathers or slices of one tensor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..kernels.specs import FLOATS, View
from . import anchors
from .graph import Movement, Node, operands

_MOST_TAPS = 8
"""Each is unrolled."""


def _terms(x: Any, depth: int = 1) -> list[Any]:
    """Of a sum that is taken from left to right."""
    pair = operands(x, "add") if depth < _MOST_TAPS else ()
    return [*_terms(pair[0], depth + 1), pair[1]] if pair else [x]


def _tap(term: Any) -> tuple[Node, int, np.ndarray, np.ndarray] | None:
    """The input, the axis, the indices and the weights of `take(x, indices) * weights`."""
    taken, weights = operands(term, "multiply") or (None, None)
    if not isinstance(taken, Node) or not isinstance(taken.op, Movement) or not taken.op.picks:
        return None
    (axis, indices), shape = taken.op.picks, taken.array.shape
    along = tuple(n if a == axis else 1 for a, n in enumerate(shape))
    if not isinstance(weights, Node) or weights.constant is None or weights.array.shape != along:
        return None
    return taken.op.inputs[0], axis, indices, weights.constant.ravel()


def claim_resize(node: Node) -> None:
    terms = _terms(node)
    taps = [tap for tap in map(_tap, terms) if tap]
    if not 1 < len(taps) == len(terms) or len({tap[:2] for tap in taps}) > 1:
        return
    (x, *_), (axis, *_), indices, weights = zip(*taps, strict=True)
    if x.array.dtype in ("float32", "float64"):
        node.op = anchors.resample(x.array, axis, np.stack(indices), np.stack(weights))
        node.inputs = [x]


def claim_roll(node: Node) -> None:
    """A concat of slices of one tensor, which cut only the axis that they are joined on."""
    if not isinstance(op := node.op, Movement) or op.joins is None:
        return
    views = [x.op.view if isinstance(x.op, Movement) else x.op for x in op.inputs]
    if not all(isinstance(view, View) for view in views):
        return
    x, axis, indices = op.inputs[0].inputs[0], op.joins, list[int]()
    if len(shape := x.array.shape) != len(node.array.shape) or x.array.dtype not in FLOATS:
        return
    for part, view in zip(op.inputs, views, strict=True):
        assert isinstance(view, View)
        if axis == 1 and isinstance(part.op, Movement):
            return  # Whole blocks of channels are copied faster.
        first = view.start // math.prod(shape[axis + 1 :])
        kept = range(shape[axis])[first : first + part.array.shape[axis]]
        if part.inputs != [x] or not kept or view != View.slicing(shape, {axis: kept}):
            return
        indices += kept
    node.op, node.inputs = anchors.resample(x.array, axis, np.array([indices])), [x]
    node.absorbed = op.inputs
