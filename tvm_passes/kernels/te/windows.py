"""Max and average pools as TE computes, right under any schedule or none.

The sizes and the pads of an `Axis` may be symbolic here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import add

from tvm import te

from ..._tvm import Expr, dtype_of, opaque, tir
from ..._tvm.nodes import map_nodes
from ...sizes import power_of_two
from ..specs import Axis, widened
from ..tir import functions as fn
from ..tir.functions import rounded
from ..tir.indexing import unravel
from .elements import (
    Role,
    Run,
    alike,
    as_float,
    compute,
    is_certain,
    is_number,
    plain,
    position,
    reduce_axes,
    sizes,
)

TILE = 8
"""Outputs of a row that are computed together, one to a lane."""
_MOST_COLUMNS = 64
_MOST_ELEMENTS = 512
"""That a tile reads. Each is written out, and should find room in a register."""


def pool(x: te.Tensor, kind: str, axes: Sequence[Axis], count_pads: bool) -> te.Tensor:
    columns = _columns(axes[-1])
    rows = math.prod(axis.taps for axis in axes[:-1])
    is_small = columns <= _MOST_COLUMNS and rows * columns <= _MOST_ELEMENTS
    return (_in_tiles if is_small else _tap_by_tap)(x, kind, _with_safe_pads(axes), count_pads)


def _reach(axis: Axis) -> int:
    """How many columns the windows of a tile span."""
    return (TILE - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1


def _columns(axis: Axis) -> int:
    """LLVM takes a vector apart at each branch unless its width is a power of two. It drops the
    registers whose lanes nothing reads."""
    return power_of_two(2 * _reach(axis) - 1)


def _pooled_shape(x: te.Tensor, axes: Sequence[Axis]) -> list[Expr]:
    shape = alike([*sizes(x)[:2], *(axis.output for axis in axes)])
    return [*shape[:2], *map(_without_overflow, shape[2:])]


def _without_overflow(size: Expr) -> Expr:
    """To divide an int32 that may be negative, TVM adds to it what would make its least value
    positive. That overflows for `(n + 2) // 3`, unless it cannot see that there is a sum."""

    def guarded(division: Expr) -> Expr:
        a, b = division.a, plain(division.b)
        is_sum = dtype_of(a) == "int32" and isinstance(a, tir.Add | tir.Sub)
        is_shift = isinstance(b, int) and b == power_of_two(b)
        return type(division)(opaque(a), division.b) if is_sum and not is_shift else division

    return size if isinstance(size, int) else map_nodes(size, (tir.FloorDiv, tir.FloorMod), guarded)


def _with_safe_pads(axes: Sequence[Axis]) -> list[Axis]:
    safe = _without_overflow
    return [replace(axis, before=safe(axis.before), after=safe(axis.after)) for axis in axes]


def _overhangs(axis: Axis, low: Expr, high: Expr, taps: Sequence[int]) -> tuple[bool, bool]:
    """Whether one of `taps`, in any window, may lie below `low`, and at `high` or above."""
    first, last = axis.input_at(0, taps[0]), axis.input_at(axis.output - 1, taps[-1])
    return not is_certain(first >= low), not is_certain(last < high)


def _tap(axis: Axis, at: Expr, tap: Expr) -> tuple[Expr, list[Expr]]:
    """An element that exists, and what must hold for the tap to read it and not padding."""
    taps = [tap] if isinstance(tap, int) else range(axis.taps)
    (may_start, may_end), i = _overhangs(axis, 0, axis.size, taps), axis.input_at(at, tap)
    conditions = [opaque(i) >= 0] * may_start + [opaque(i) < axis.size] * may_end
    i = tir.min(i, axis.size - 1) if may_end else i
    return tir.max(i, 0) if may_start else i, conditions


def _window(
    axes: Sequence[Axis], at: Sequence[Expr], taps: Sequence[Expr]
) -> tuple[list[Expr], list[Expr]]:
    """`_tap` for several axes."""
    each = list(map(_tap, axes, at, taps))
    return [i for i, _ in each], [condition for _, conditions in each for condition in conditions]


def _masked(value: Expr, conditions: Sequence[Expr], otherwise: Expr) -> Expr:
    if not conditions:
        return value
    return tir.Select(tir.all(*conditions), value, fn.like(otherwise, value))


def _divisor(axis: Axis, at: Expr, lane: Expr, count_pads: bool, dtype: str) -> Expr:
    """How many taps count at `at + lane`. Those that `ceil_mode` adds never do.

    It is worked out in floats, since few CPUs convert a vector of 64-bit integers.
    """
    low, high = (-axis.before, axis.size + axis.after) if count_pads else (0, axis.size)
    taps, zero = tir.const(axis.taps, dtype), tir.const(0, dtype)

    def taps_below(bound: Expr) -> Expr:
        room = as_float(bound - axis.input_at(at, 0), dtype) - as_float(lane * axis.stride, dtype)
        room = tir.ceil(room / float(axis.dilation)) if axis.dilation > 1 else room
        return tir.max(tir.min(room, taps), zero)

    may_start, may_end = _overhangs(axis, low, high, range(axis.taps))
    return (taps_below(high) if may_end else taps) - (taps_below(low) if may_start else zero)


def _combined(kind: str, values: Sequence[Expr]) -> Expr:
    if kind == "average":
        return reduce(add, values)
    if len(values) == 1 or not dtype_of(values[0]).startswith("float"):
        return reduce(tir.max, values)
    # One instruction tests two values for NaN. An odd one is kept by the choice that it enters.
    even = values[: len(values) // 2 * 2]
    largest = reduce(tir.max, even)
    largest = fn.at_least(values[-1], largest) if len(values) % 2 else largest
    return tir.Select(tir.all(*map(is_number, even)), largest, fn.like(math.nan, largest))


def _in_tiles(x: te.Tensor, kind: str, axes: Sequence[Axis], count_pads: bool) -> te.Tensor:
    """A tile's rows are combined into one, and then its columns.

    Tiles have a fixed width, so that their loops are whole vectors at any size of image. What a
    tile reads beyond its row is masked, or reaches only lanes that are not stored.
    """
    shape, last = _pooled_shape(x, axes), axes[-1]
    tiles = [*shape[:-1], (shape[-1] - 1) // TILE + 1]
    columns = _without_padding(_combined_rows(x, kind, axes, tiles), kind, last)
    taps, stride = last.taps, last.stride
    # Taking every other lane is a cheap shuffle, and every fourth is not.
    while last.dilation == 1 and taps % 2 == 0 and stride % 2 == 0 and taps > 2:
        columns = _combined_columns(columns, kind, int(columns.shape[-1]) // 2, range(2), 2)
        taps, stride = taps // 2, stride // 2
    offsets = range(0, taps * last.dilation, last.dilation)
    outputs = _combined_columns(columns, kind, TILE, offsets, stride)
    outputs = _averaged(outputs, axes, count_pads) if kind == "average" else outputs

    def result(*at: Expr) -> Expr:
        return outputs(*at[:-1], at[-1] // TILE, at[-1] % TILE).astype(str(x.dtype))

    return compute(f"{kind}_pool", shape, result, Role.RESULT)


def _combined_rows(
    x: te.Tensor, kind: str, axes: Sequence[Axis], tiles: Sequence[Expr]
) -> te.Tensor:
    """For each tile, the maximum or the sum of each column that its windows reach."""
    (*outer, last), dtype, width = axes, widened(str(x.dtype)), _columns(axes[-1])
    spans = [(axis.taps - 1) * axis.dilation for axis in outer]
    reach = position([0, *spans, 0], sizes(x)[1:]) + width
    run = Run(x, reach, last.before + last.after + width)
    padding = tir.const(fn.reduction(kind, dtype)[1], dtype)
    repeats = kind == "max" and all(map(_may_repeat_an_edge, outer))

    def column(n: Expr, c: Expr, *at: Expr) -> Expr:
        *row, tile, lane = at
        left, rows = last.input_at(tile * TILE, 0), []
        for taps in product(*(range(axis.taps) for axis in outer)):
            nearest, inside = _window(outer, row, taps)
            coordinates = nearest if repeats else map(Axis.input_at, outer, row, taps)
            rows.append((position([n, c, *coordinates, left], sizes(x)), [] if repeats else inside))

        def combined(read: Callable[[Expr, Expr], Expr]) -> Expr:
            values = ((read(start, lane).astype(dtype), inside) for start, inside in rows)
            return _combined(
                kind, [tir.if_then_else(tir.all(*c), v, padding) if c else v for v, c in values]
            )

        return run.group(rows[0][0], combined)

    return compute("columns", [*tiles, width], column, Role.TILE)


def _may_repeat_an_edge(axis: Axis) -> bool:
    """Whether the element nearest to any tap is in that tap's window. A maximum can then read it
    in place of the padding, with no branch."""
    last = axis.input_at(axis.output - 1, 0)
    meets = is_certain(axis.before < axis.taps) and is_certain(last < axis.size)
    return (axis.dilation == 1 and meets) or not any(
        _overhangs(axis, 0, axis.size, range(axis.taps))
    )


def _without_padding(columns: te.Tensor, kind: str, axis: Axis) -> te.Tensor:
    """Columns that lie outside the row get the identity. Only the tiles at its ends have any."""
    may_start, may_end = _overhangs(axis, 0, axis.size, range(axis.taps))
    _, identity = fn.reduction(kind, str(columns.dtype))

    def column(*at: Expr) -> Expr:
        left = opaque(axis.input_at(at[-2] * TILE, 0))
        place, begin, end = (as_float(i, "float32") for i in (at[-1], -left, axis.size - left))
        masked = _masked(
            columns(*at), [place >= begin] * may_start + [place < end] * may_end, identity
        )
        is_inner = tir.all(left >= 0, left + _reach(axis) <= axis.size)
        return tir.if_then_else(is_inner, columns(*at), masked)

    return compute("masked", columns.shape, column, Role.TILE) if may_start or may_end else columns


def _combined_columns(
    columns: te.Tensor, kind: str, lanes: int, offsets: Sequence[int], stride: int
) -> te.Tensor:
    def window(*at: Expr) -> Expr:
        # Were TVM to see which columns are read, it would trim the others from their vector.
        return _combined(kind, [columns(*at[:-1], opaque(at[-1] * stride + k)) for k in offsets])

    return compute("windows", [*list(columns.shape)[:-1], lanes], window, Role.TILE)


def _averaged(totals: te.Tensor, axes: Sequence[Axis], count_pads: bool) -> te.Tensor:
    def average(*at: Expr) -> Expr:
        places = [*((i, 0) for i in at[2:-2]), (at[-2] * TILE, at[-1])]
        pairs = zip(axes, places, strict=True)
        return totals(*at) / math.prod(
            _divisor(a, *p, count_pads, str(totals.dtype)) for a, p in pairs
        )

    return compute("averages", totals.shape, average, Role.TILE)


def _taps(shape: Sequence[Expr], axes: Sequence[Axis]) -> list[Expr]:
    return reduce_axes(*(fn.like(axis.taps, shape[0]) for axis in axes))


def _tap_by_tap(x: te.Tensor, kind: str, axes: Sequence[Axis], count_pads: bool) -> te.Tensor:
    """A reduction, for a large window. A sum is long, so it is taken in float64."""
    dtype = widened(str(x.dtype)) if kind == "max" else "float64"
    (combine, identity), shape = fn.reduction(kind, dtype), _pooled_shape(x, axes)
    reducer = tir.comm_reducer(lambda a, b: combine(a, b), lambda _: tir.const(identity, dtype))
    taps = _taps(shape, axes)

    def reduced(n: Expr, c: Expr, *at: Expr) -> Expr:
        coordinates, inside = _window(axes, at, taps)
        return reducer(_masked(rounded(x(n, c, *coordinates), dtype), inside, identity), taps)

    def result(*at: Expr) -> Expr:
        counts = (_divisor(a, i, 0, count_pads, dtype) for a, i in zip(axes, at[2:], strict=True))
        value = total(*at) if kind == "max" else total(*at) / math.prod(counts)
        return rounded(value, str(x.dtype))

    total = compute("total", shape, reduced)
    return compute(f"{kind}_pool", shape, result)


def pool_indices(x: te.Tensor, y: te.Tensor, axes: Sequence[Axis], transposed: bool) -> te.Tensor:
    """ONNX's `Indices`: the first element of each window that holds its maximum, `y`."""
    axes = _with_safe_pads(axes)
    shape, dtype = _pooled_shape(x, axes), widened(str(x.dtype))
    taps, (_, channels, *plane) = _taps(shape, axes), [n.astype("int64") for n in x.shape]

    def first(n: Expr, c: Expr, *at: Expr) -> Expr:
        coordinates, inside = _window(axes, at, taps)
        value = x(n, c, *coordinates).astype(dtype)
        is_hit = tir.EQ(value, y(n, c, *at).astype(dtype))
        is_hit = tir.any(is_hit, tir.isnan(value)) if dtype.startswith("float") else is_hit
        place = position([i.astype("int64") for i in coordinates], plane)
        return te.min(_masked(place, [*inside, is_hit], math.prod(plane) - 1), axis=taps)

    def result(n: Expr, c: Expr, *at: Expr) -> Expr:
        within = found(n, c, *at)
        within = position(unravel(within, plane)[::-1], plane[::-1]) if transposed else within
        return (n * channels + c) * math.prod(plane) + within

    found = compute("first", shape, first)
    return compute("indices", shape, result)
