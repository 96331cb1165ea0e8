"""Operators without a kernel of ours that can work on channel-blocked tensors as they are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm import relax

from ...kernels.specs.array import Array, ceil_div
from ..graph import Call, Graph
from ..lower import concat_views as parts
from ..values import dtype, ints, plane_letters, shape


@dataclass(frozen=True, eq=False)
class Carrying:
    graph: Graph
    builder: relax.BlockBuilder
    like: Array
    """An input, in the layout to keep."""
    blocked: Callable[[relax.Expr], relax.Expr]
    """Gives a value in that layout."""


def tensor_inputs(graph: Graph, call: Call) -> list[relax.Expr]:
    first = call.args[0]
    if call.name != "concat":
        return [first]
    parts = graph.values.get(first, first)
    return list(parts.fields) if isinstance(parts, relax.Tuple) else []


def _concat(call: Call, c: Carrying) -> relax.Expr | None:
    """On the channel axis, every part but the last must fill its blocks."""
    inputs, axis = tensor_inputs(c.graph, call), int(call.attrs.axis) % call.ty.ndim
    if axis == 1 and any(shape(x)[1] % c.like.block for x in inputs[:-1]):
        return None
    stored = [c.blocked(x) for x in inputs]
    if c.like.last:
        return relax.op.concat(stored, c.like.stored_axis(axis))
    return parts.concat(c.builder, stored, axis)


def _slice(call: Call, c: Carrying) -> relax.Expr | None:
    """Channels must be neighbours, from the start of a block."""
    x, *bounds = call.args
    lists = [getattr(each, "fields", [None]) for each in bounds]
    if not all(isinstance(n, tvm.tirx.IntImm) for each in lists for n in each):
        return None
    axes, starts, ends, *steps = map(ints, lists)
    cuts = {}
    for axis, *cut in zip(axes, starts, ends, *steps, strict=True):
        cells = range(shape(x)[axis])[slice(*cut)]
        if (axis := axis % x.ty.ndim) == 1 and not c.like.last:
            if cells.start % c.like.block or cells.step > 1:
                return None
            cells = range(
                cells.start // c.like.block, ceil_div(cells.stop, c.like.block), cells.step
            )
        if cells.step < 0:
            return None
        cuts[c.like.stored_axis(axis)] = cells
    if len(cuts) == 1 and not c.like.last:
        return parts.stretch(c.builder, c.blocked(x), *cuts.popitem())
    edges = zip(*((cells.start, cells.stop, cells.step) for cells in cuts.values()), strict=True)
    return relax.op.strided_slice(c.blocked(x), list(cuts), *map(list, edges)) if cuts else None


def _take(call: Call, c: Carrying) -> relax.Expr | None:
    (x, indices), axis = call.args, call.attrs.axis
    if axis is None or axis % x.ty.ndim == 1 or getattr(indices.ty, "ndim", 0) != 1:
        return None
    axis = c.like.stored_axis(axis % x.ty.ndim)
    return relax.op.take(c.blocked(x), indices, axis, call.attrs.mode)


def _resize(call: Call, c: Carrying) -> relax.Expr | None:
    """Each block of channels is resized as a channels-last image of its own."""
    (x, size), a, plane = call.args, call.attrs, plane_letters(call.ty.ndim - 2)
    if a.layout != "NC" + plane or dtype(call) != dtype(x):
        return None
    sizes = c.like.like(shape(x), dtype(x)).stored_shape
    resized = getattr(relax.op.image, call.name)(
        relax.op.reshape(c.blocked(x), [-1, *shape(x)[2:], sizes[-1]]),
        size,
        [edge.value for edge in a.roi],
        f"N{plane}C",
        a.method,
        a.coordinate_transformation_mode,
        a.rounding_method,
        a.cubic_alpha,
        a.cubic_exclude,
        a.extrapolation_value,
    )
    return relax.op.reshape(resized, c.like.like(shape(call), dtype(call)).stored_shape)


CARRIERS: dict[str, Callable[[Call, Carrying], relax.Expr | None]] = {
    "concat": _concat,
    "strided_slice": _slice,
    "take": _take,
    "resize2d": _resize,
    "resize3d": _resize,
}
"""Each returns the call for blocked inputs, whose result is blocked too, or None to decline."""
