"""Index arithmetic: where an element lies in a tensor, a tile or a pool's window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..._tvm import Expr, index, tir
from ..specs import Array, Axis, Shape


def unravel(flat: Expr, sizes: Sequence[int]) -> tuple[Expr, ...]:
    """The coordinates of a row-major position."""
    coordinates = []
    for size in sizes[:0:-1]:
        coordinates.append(flat % size)
        flat = flat // size
    return (flat, *reversed(coordinates)) if sizes else ()


def along_last_axis(rank: int, position: Expr) -> tuple[Expr, ...]:
    """The index of a row-major position. It runs past the last axis, and so needs no division."""
    return (*[index(0)] * (rank - 1), index(position)) if rank else ()


def ravel(coordinates: Sequence[Expr], sizes: Sequence[int]) -> Expr:
    """The row-major position of some coordinates. The last may be a vector."""
    *outer, last = (i * math.prod(sizes[axis + 1 :]) for axis, i in enumerate(coordinates))
    return sum(outer, index(0)) + last


def tile_start(tile: Expr, size: int, extent: int) -> Expr:
    """Where a tile begins. A last tile that would stick out overlaps the one before it instead."""
    return tile * size if extent % size == 0 else tir.min(tile * size, index(extent - size))


def clamped(i: Expr, most: Expr) -> Expr:
    return tir.min(tir.max(index(i), index(0)), index(most))


@dataclass(frozen=True, eq=False)
class Lane:
    """Channel `block * width + lane`, kept in parts so that a vector access stays contiguous."""

    block: Expr
    lane: Expr
    width: int
    overlaps: bool = False
    """Whether a last vector that would stick out starts earlier instead."""
    is_whole: bool = False
    """Whether the lanes are known to be real channels, so that none needs to be clamped."""

    @staticmethod
    def of(array: Array, block: Expr, lane: Expr) -> Lane:
        return Lane(block, lane, array.block, array.last and array.shape[1] % array.block > 0)


@dataclass(frozen=True, eq=False)
class Point:
    """A position in a logical tensor. The coordinate of axis 1 may be a `Lane` and, if only
    views are read, that of any one axis."""

    coordinates: tuple[Expr | Lane, ...]
    spatial: Shape | None = None
    """If set, the last coordinate is a row-major position in these trailing axes."""

    @staticmethod
    def of(array: Array, stored: Sequence[Expr]) -> Point:
        """The logical position of a stored index."""
        if array.block == 1:
            return Point(tuple(stored))
        n, block, *position, lane = stored
        return Point((n, Lane(block, lane, array.block), *position))

    def spelled_out(self) -> tuple[Expr | Lane, ...]:
        if self.spatial is None:
            return self.coordinates
        return (*self.coordinates[:-1], *unravel(self.coordinates[-1], self.spatial))

    def index(self, array: Array, *, broadcast: bool = False) -> tuple[Expr, ...]:
        """The stored index of this position. `broadcast` follows numpy's rules."""
        at, sizes, block = self.spelled_out(), array.shape, array.block
        if array.placement:
            return along_last_axis(len(array.stored_shape), self._offset(array))
        if self.spatial and sizes[-(rank := len(self.spatial)) :] == self.spatial:
            # Running past the last axis reaches the same element with no division.
            at = (*self.coordinates[:-1], *[0] * (rank - 1), self.coordinates[-1])
            sizes = (*sizes[:-rank], *[0] * rank)
        if broadcast:
            pairs = zip(sizes, at[len(at) - len(sizes) :], strict=True)
            at = tuple(0 if n == 1 else i for n, i in pairs)
        if block == 1 or array.last:
            flat = tuple(channel_of(i, n) for i, n in zip(at, array.shape, strict=True))
            return (flat[0], *flat[2:], flat[1]) if array.last else flat
        if isinstance(at[1], Lane) and at[1].width == block and not at[1].overlaps:
            return (at[0], at[1].block, *at[2:], at[1].lane)
        channel = channel_of(at[1], array.blocks * block)
        return (at[0], channel // block, *at[2:], channel % block)

    def _offset(self, array: Array) -> Expr:
        assert array.placement
        if self.spatial and array.placement.has_whole_planes:
            *outer, position = self.coordinates
            corner = [*map(channel_of, outer, array.shape), *[0] * len(self.spatial)]
            return array.placement.at(corner) + position
        return array.placement.at([*map(channel_of, self.spelled_out(), array.shape)])


def channel_of(coordinate: Expr | Lane, extent: int) -> Expr:
    if not isinstance(coordinate, Lane):
        return coordinate
    if coordinate.overlaps:
        return tile_start(coordinate.block, coordinate.width, extent) + coordinate.lane
    flat = coordinate.block * coordinate.width + coordinate.lane
    return (
        tir.min(flat, index(extent - 1))
        if extent % coordinate.width and not coordinate.is_whole
        else flat
    )


def nearest_input(axis: Axis, position: Expr, tap: Expr) -> Expr:
    """The element that a pool's tap reads or, for a tap in the padding, one that exists."""
    element = index(axis.input_at(position, tap))
    return clamped(element, axis.end(position) - 1) if axis.conditions(position, tap) else element


def divisor(axis: Axis, position: Expr, count_pads: bool) -> Expr:
    """What an average divides by. The elements that `ceil_mode` adds are never counted."""
    start, step = index(axis.input_at(position, 0)), axis.dilation
    if not axis.stride:
        return axis.end(position) - start
    low, high = (-axis.before, axis.size + axis.after) if count_pads else (0, axis.size)
    first, end = index(0), index(axis.taps)
    if -axis.before < low:
        first = tir.max(first, (low - start + step - 1) // step)
    if axis.input_at(axis.output - 1, axis.taps - 1) >= high:
        end = tir.min(end, (high - start + step - 1) // step)
    return tir.max(end - first, index(0))
