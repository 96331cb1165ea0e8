"""Operators without a kernel of ours that can be written for a tensor in any layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import relax

from ...kernels.specs import Array
from ...sizes import ceil_div
from ..graph import Call, resized
from ..lower import concat_views
from ..values import dtype, shape, spatial_letters
from .views import sliced_ranges

Write = Callable[[relax.BlockBuilder, Array, list[relax.Expr]], relax.Expr]
"""Takes the result's layout and the inputs in that layout, and gives the call."""
Found = tuple[Sequence[int], Write] | None
"""The channels at which the operator cuts or joins, and how to write it. None declines."""


def _concat(call: Call, inputs: list[relax.Expr]) -> Found:
    axis = int(call.attrs.axis) % call.ty.ndim

    def write(builder: relax.BlockBuilder, array: Array, stored: list[relax.Expr]) -> relax.Expr:
        if array.last:
            return relax.op.concat(stored, array.stored_axis(axis))
        return concat_views.concat(builder, stored, axis)

    return [shape(x)[1] for x in inputs[:-1] if axis == 1], write


def _slice(call: Call, _: list[relax.Expr]) -> Found:
    if not (kept := sliced_ranges(call)):
        return None
    channels = kept.get(1, range(0))

    def write(builder: relax.BlockBuilder, array: Array, stored: list[relax.Expr]) -> relax.Expr:
        first, end = channels.start // array.block, ceil_div(channels.stop, array.block)
        blocks = range(first, end, channels.step)
        cuts = {array.stored_axis(a): blocks if a == 1 else each for a, each in kept.items()}
        if len(cuts) == 1 and not array.last:
            return concat_views.stretch(builder, stored[0], *cuts.popitem())
        edges = zip(*((each.start, each.stop, each.step) for each in cuts.values()), strict=True)
        return relax.op.strided_slice(stored[0], list(cuts), *map(list, edges))

    # A slice that skips channels cuts after each one.
    return [channels.start, *[1] * (channels.step > 1)], write


def _take(call: Call, _: list[relax.Expr]) -> Found:
    (x, indices), a = call.args, call.attrs
    if a.axis is None or (axis := a.axis % x.ty.ndim) == 1 or getattr(indices.ty, "ndim", 0) != 1:
        return None
    return (), lambda _, array, xs: relax.op.take(xs[0], indices, array.stored_axis(axis), a.mode)


def _resize(call: Call, inputs: list[relax.Expr]) -> Found:
    """Each block of channels is resized as a channels-last image of its own."""
    (x,), letters = inputs, spatial_letters(call.ty.ndim - 2)

    def write(_: relax.BlockBuilder, array: Array, stored: list[relax.Expr]) -> relax.Expr:
        images = relax.op.reshape(stored[0], [-1, *shape(x)[2:], array.stored_shape[-1]])
        return relax.op.reshape(resized(call, images, f"N{letters}C"), array.stored_shape)

    return ((), write) if call.attrs.layout == "NC" + letters and dtype(call) == dtype(x) else None


MOVEMENTS: dict[str, Callable[[Call, list[relax.Expr]], Found]] = {
    **dict.fromkeys(("resize2d", "resize3d"), _resize),
    "concat": _concat,
    "strided_slice": _slice,
    "take": _take,
}
