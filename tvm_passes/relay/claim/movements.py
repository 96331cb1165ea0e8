"""Operators that only move elements: remaps that a kernel applies as it reads, and movements,
which Relay can compute in whatever layout their inputs have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import relay

from ...kernels.specs import Array, Pad, Remap, Shape, View
from ...kernels.specs.source import REPEATING_MODES, Repeat
from ...sizes import ceil_div
from ..graph import Expr, Graph, ints, operator
from .layouts import layout_of, logical_axis, stored_shape
from .views import sliced_ranges, transposed_axes

PADS = ("pad", "mirror_pad")
RESIZES = ("resize1d", "resize2d", "resize3d", "upsampling", "upsampling3d")


def _logical_shape(expr: Expr, like: Array) -> Shape:
    return tuple(stored_shape(expr)[like.stored_axis(axis)] for axis in range(len(like.shape)))


def remap(graph: Graph, call: relay.Call, x: Array) -> Remap | None:
    """For one of `PADS` or `RESIZES`, whose input is plain or channels-last."""
    return _pad(graph, call, x) if operator(call) in PADS else _repeat(call, x)


def _pad(graph: Graph, call: relay.Call, x: Array) -> Pad | None:
    a = call.attrs
    widths = [ints(a.pad_width[x.stored_axis(axis)]) for axis in range(len(x.shape))]
    if any(map(any, widths[:2])):
        return None
    edges = tuple((before, after) for before, after in widths[2:])
    mode = str(a.pad_mode if operator(call) == "pad" else a.mode).lower()
    if mode == "constant":
        fill = graph.constant(call.args[1])
        return None if fill is None else Pad(edges, fill=float(fill.astype(x.dtype).item()))
    # Relay reflects only once, and a symmetric pad of one element repeats the edge.
    most = [1 if mode == "symmetric" else size - 1 for size in x.shape[2:]]
    if not all(0 <= n <= limit for edge, limit in zip(edges, most, strict=True) for n in edge):
        return None
    return Pad(edges, "reflect" if mode == "reflect" else "edge")


def _repeat(call: relay.Call, x: Array) -> Repeat | None:
    a = call.attrs
    default = "align_corners" if getattr(a, "align_corners", False) else "asymmetric"
    roundings = REPEATING_MODES.get(str(getattr(a, "coordinate_transformation_mode", default)), ())
    if a.method != "nearest_neighbor" or str(getattr(a, "rounding_method", "")) not in roundings:
        return None
    axes = list(zip(x.shape[2:], _logical_shape(call, x)[2:], strict=True))
    if a.layout != layout_of(x) or any(want % have for have, want in axes):
        return None
    return Repeat(tuple(want // have for have, want in axes))


@dataclass(frozen=True)
class Mover:
    write: Callable[[Array, list[Expr]], Expr]
    """Takes the result's layout, and the inputs in that layout."""
    cuts: Sequence[int] = ()
    """The channels at which it cuts or joins."""
    concat_axis: int | None = None
    view: View | None = None
    """If it is a slice."""


def concat(call: relay.Call, parts: Sequence[Array]) -> Mover:
    axis = logical_axis(parts[0], int(call.attrs.axis))
    cuts = [part.shape[1] for part in parts[:-1] if axis == 1]
    return Mover(lambda array, xs: relay.concatenate(xs, array.stored_axis(axis)), cuts, axis)


def sliced(expr: Expr, x: Array) -> Mover | None:
    """A `strided_slice`, or a part of a split."""
    kept = sliced_ranges(expr)
    return _slice(x, kept) if kept else None


def _slice(x: Array, stored: Sequence[range]) -> Mover:
    kept = [stored[x.stored_axis(axis)] for axis in range(len(stored))]

    def write(array: Array, xs: list[Expr]) -> Expr:
        width = 1 if array.last else array.block
        blocks = range(kept[1].start // width, ceil_div(kept[1].stop, width), kept[1].step)
        cuts = [(each.start, each.stop, each.step) for each in (kept[0], blocks, *kept[2:])]
        axes = [array.stored_axis(axis) for axis in range(len(kept))]
        return relay.strided_slice(xs[0], *map(list, zip(*cuts, strict=True)), axes=axes)

    # A slice that skips channels cuts after each one.
    cuts = [kept[1].start, *[1] * (kept[1].step > 1)]
    return Mover(write, cuts, view=View.slicing(x.shape, dict(enumerate(kept))))


def resize(call: relay.Call, x: Array) -> Mover | None:
    """Relay's resizes in two dimensions take any of our layouts."""
    a = call.attrs
    if len(x.shape) != 4 or a.layout != layout_of(x):
        return None

    def write(array: Array, xs: list[Expr]) -> Expr:
        (image,), layout = xs, layout_of(array)
        if operator(call) == "upsampling":
            return relay.nn.upsampling(
                image, a.scale_h, a.scale_w, layout, a.method, a.align_corners
            )
        modes = a.method, a.coordinate_transformation_mode, a.rounding_method
        numbers = a.cubic_alpha, a.cubic_exclude, a.extrapolation_value
        return relay.image.resize2d(image, a.size, a.roi, layout, *modes, *numbers)

    return Mover(write)


def change_of_layout(call: relay.Call, x: Array) -> Mover | None:
    """A transpose between plain and channels-last changes nothing in a blocked tensor."""
    rank = len(x.shape)
    other = [0, rank - 1, *range(1, rank - 1)] if x.last else [0, *range(2, rank), 1]
    return Mover(lambda _, xs: xs[0]) if transposed_axes(call) == other else None


MOVEMENTS: dict[str, Callable[[Expr, Array], Mover | None]] = {
    **dict.fromkeys(RESIZES, resize),
    **dict.fromkeys(("split", "strided_slice"), sliced),
    "transpose": change_of_layout,
}
"""Those of one input."""
