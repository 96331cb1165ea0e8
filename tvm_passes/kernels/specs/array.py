"""Tensors as kernels see them: a logical shape, and the layout that stores it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import te

from ..._tvm import Expr, dtype_of, index, tir

Shape = tuple[int, ...]
FLOATS = ("float16", "float32", "float64")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def working_dtype(dtype: str) -> str:
    """The dtype that arithmetic on `dtype` is done in."""
    return "float32" if dtype == "float16" else dtype


def rounded(value: Expr, dtype: str) -> Expr:
    """`value` as `dtype`. Few CPUs convert between float16 and float64 in one step."""
    return value.astype(working_dtype(dtype_of(value))).astype(working_dtype(dtype)).astype(dtype)


def product_dtype(dtype: str, terms: int) -> str:
    """The dtype in which to add up `terms` products one after another."""
    return "float64" if terms > 1 << 16 else working_dtype(dtype)


def unravel(flat: Expr, sizes: Sequence[int]) -> tuple[Expr, ...]:
    """The coordinates of a row-major position."""
    coordinates = []
    for size in sizes[:0:-1]:
        coordinates.append(flat % size)
        flat = flat // size
    return (flat, *reversed(coordinates)) if sizes else ()


def ravel(coordinates: Sequence[Expr], sizes: Sequence[int]) -> Expr:
    """The row-major position of some coordinates. The last may be a vector."""
    *outer, last = (i * math.prod(sizes[axis + 1 :]) for axis, i in enumerate(coordinates))
    return sum(outer, index(0)) + last


def tile_start(tile: Expr, size: int, extent: int) -> Expr:
    """Where a tile begins. A last tile that would stick out overlaps the one before it instead."""
    return tile * size if extent % size == 0 else tir.min(tile * size, index(extent - size))


def clamped(i: Expr, most: int) -> Expr:
    return tir.min(tir.max(index(i), index(0)), index(most))


def stage(name: str, shape: Sequence[int], value: Callable[..., Expr]) -> te.Tensor:
    """One TE compute. Its name is the name of its block in the schedule."""
    return te.compute([index(n) for n in shape], lambda *i: value(*i), name=name)


def reduce_axes(*extents: int) -> list[Expr]:
    return [te.reduce_axis((index(0), index(n)), f"k{i}") for i, n in enumerate(extents)]


@dataclass(frozen=True, eq=False)
class Lane:
    """Channel `block * width + lane`, kept in parts so that a vector access stays contiguous."""

    block: Expr
    lane: Expr
    width: int
    overlaps: bool = False
    """Whether a last vector that would stick out starts earlier instead."""


@dataclass(frozen=True, eq=False)
class Point:
    """A position in a logical tensor. The coordinate of axis 1 may be a `Lane`."""

    coordinates: tuple[Expr | Lane, ...]
    plane: Shape | None = None
    """If set, the last coordinate is a row-major position in these trailing axes."""

    def spelled_out(self) -> tuple[Expr | Lane, ...]:
        if self.plane is None:
            return self.coordinates
        return (*self.coordinates[:-1], *unravel(self.coordinates[-1], self.plane))


@dataclass(frozen=True)
class Array:
    """A tensor in memory.

    With `block` above 1, `[N, C, *plane]` is stored as `[N, ceil(C / block), *plane, block]`. The
    lanes past the last channel hold no meaning, and no kernel lets them reach a real channel.
    With `last` it is stored as `[N, *plane, C]`, and `block` channels are read at a time.
    """

    shape: Shape
    dtype: str
    block: int = 1
    last: bool = False

    def like(self, shape: Shape, dtype: str) -> Array:
        return replace(self, shape=shape, dtype=dtype)

    @property
    def is_plain(self) -> bool:
        return self.block == 1 and not self.last

    def lane(self, block: Expr, lane: Expr) -> Lane:
        return Lane(block, lane, self.block, self.last and self.shape[1] % self.block > 0)

    @property
    def blocks(self) -> int:
        return ceil_div(self.shape[1], self.block)

    @property
    def stored_shape(self) -> Shape:
        if self.last:
            return (self.shape[0], *self.shape[2:], self.shape[1])
        if self.block == 1:
            return self.shape
        return (self.shape[0], self.blocks, *self.shape[2:], self.block)

    def stored_axis(self, axis: int) -> int:
        return (0, len(self.shape) - 1, *range(1, len(self.shape)))[axis] if self.last else axis

    @property
    def size(self) -> int:
        return math.prod(self.stored_shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def bytes(self) -> int:
        return self.size * self.itemsize

    def pack(self, values: np.ndarray) -> np.ndarray:
        """`values`, which have the logical shape, in this layout."""
        if self.block == 1:
            return values
        widths = [(0, 0)] * values.ndim
        widths[1] = (0, -self.shape[1] % self.block)
        split = (self.shape[0], self.blocks, self.block, *self.shape[2:])
        return np.moveaxis(np.pad(values, widths, "edge").reshape(split), 2, -1)

    def point(self, stored: Sequence[Expr]) -> Point:
        """The logical position of a stored index."""
        if self.block == 1:
            return Point(tuple(stored))
        n, block, *position, lane = stored
        return Point((n, Lane(block, lane, self.block), *position))

    def index(self, point: Point, *, broadcast: bool = False) -> tuple[Expr, ...]:
        """The stored index of a logical position. To broadcast is to do so as numpy does."""
        at, sizes = point.spelled_out(), self.shape
        if point.plane and self.shape[-(rank := len(point.plane)) :] == point.plane:
            # Running past the last axis reaches the same element with no division.
            at = (*point.coordinates[:-1], *[0] * (rank - 1), point.coordinates[-1])
            sizes = (*self.shape[:-rank], *[0] * rank)
        if broadcast:
            at = tuple(0 if n == 1 else i for n, i in zip(sizes[::-1], at[::-1], strict=False))[
                ::-1
            ]
        if self.block == 1 or self.last:
            flat = tuple(channel_of(i, n) for i, n in zip(at, self.shape, strict=True))
            return (flat[0], *flat[2:], flat[1]) if self.last else flat
        if isinstance(at[1], Lane) and at[1].width == self.block and not at[1].overlaps:
            return (at[0], at[1].block, *at[2:], at[1].lane)
        channel = channel_of(at[1], self.blocks * self.block)
        return (at[0], channel // self.block, *at[2:], channel % self.block)

    def read(self, tensor: te.Tensor, point: Point) -> Expr:
        value = tensor(*(index(i) for i in self.index(point, broadcast=True)))
        return value.astype(working_dtype(self.dtype))


def channel_of(coordinate: Expr | Lane, extent: int) -> Expr:
    if not isinstance(coordinate, Lane):
        return coordinate
    if coordinate.overlaps:
        return tile_start(coordinate.block, coordinate.width, extent) + coordinate.lane
    flat = coordinate.block * coordinate.width + coordinate.lane
    return tir.min(flat, index(extent - 1)) if extent % coordinate.width else flat
