"""Tensors as kernels see them: a logical shape, and the layout that stores it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ...sizes import ceil_div, itemsize, size_in_bytes
from .view import Digit, View

Shape = tuple[int, ...]
Index: TypeAlias = Any
"""An integer, or an expression for one. A spec only does arithmetic on it."""
FLOATS = ("float16", "float32", "float64")
BYTES = ("int8", "uint8")


def widened(dtype: str) -> str:
    """The dtype of elementwise arithmetic on `dtype`. Sums of products have `NumberTypes`."""
    return "float32" if dtype == "float16" else dtype


@dataclass(frozen=True)
class Array:
    """A tensor in memory.

    With `block` above 1, `[N, C, *spatial]` is stored as `[N, ceil(C / block), *spatial, block]`.
    The lanes past the last channel hold no meaning, and no kernel lets them reach a real channel.
    With `last` it is channels-last, `[N, *spatial, C]`, and `block` channels are read at a time.
    With `placement` it is a view of another array, and `block` channels are taken at a time.
    """

    shape: Shape
    dtype: str
    block: int = 1
    last: bool = False
    placement: Placement | None = None

    def like(self, shape: Shape, dtype: str) -> Array:
        return Array(shape, dtype, self.block, self.last)

    def seen_as(self, view: View) -> Array | None:
        """None if `view` does not keep the images, the channels and the pixels of this apart."""
        if self.is_plain:
            return Array(view.shape, self.dtype, placement=Placement(self, view))
        sizes, channels = (*self.shape[:2], math.prod(self.shape[2:])), self.shape[1]
        image = self.size // self.shape[0]
        offsets = view.through(sizes, (image, 1, channels) if self.last else (image, 0, self.block))
        channel = None if self.last else view.through(sizes, (0, 1, 0))
        if not offsets:
            return None
        return Array(view.shape, self.dtype, placement=Placement(self, offsets, channel))

    @property
    def is_plain(self) -> bool:
        return self.block == 1 and not self.last and not self.placement

    @property
    def blocks(self) -> int:
        return ceil_div(self.shape[1], self.block)

    @property
    def stored_shape(self) -> Shape:
        if self.placement:
            return self.placement.base.stored_shape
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
    def distinct(self) -> int:
        """How many elements it has, less the repeats of a broadcast."""
        at = self.placement
        return math.prod(
            n for a, n in enumerate(self.shape) if not at or not at.is_constant_along(a)
        )

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @property
    def bytes(self) -> int:
        return size_in_bytes(self.stored_shape, self.dtype)

    def pack(self, values: np.ndarray) -> np.ndarray:
        """`values`, which have the logical shape, in this layout."""
        if self.block == 1:
            return values
        widths = [(0, 0)] * values.ndim
        widths[1] = (0, -self.shape[1] % self.block)
        split = (self.shape[0], self.blocks, self.block, *self.shape[2:])
        return np.moveaxis(np.pad(values, widths, "edge").reshape(split), 2, -1)


@dataclass(frozen=True)
class Placement:
    """Where the elements of a view lie in the memory of its base."""

    base: Array
    offsets: View
    channel: View | None = None
    """If the base is blocked: which of its channels. `offsets` are then from that one's start."""

    def at(self, coordinates: Sequence[Index]) -> Index:
        offset = self.offsets.at(coordinates)
        if not self.channel:
            return offset
        channel, block = self.channel.at(coordinates), self.base.block
        return offset + channel // block * math.prod(self.base.stored_shape[2:]) + channel % block

    def is_constant_along(self, axis: int) -> bool:
        views = filter(None, (self.offsets, self.channel))
        return not any(digit.stride for view in views for digit in view.axes[axis])

    def lanes(self, axis: int, most: int) -> int:
        """The widest vectors along `axis`, each from a multiple of its width, that are contiguous.
        `most` is a power of two."""
        view = self.channel or self.offsets
        *outer, (extent, stride) = view.axes[axis] or [Digit(1, 0)]
        if stride != 1:
            return 1
        multiples = [extent] if outer else []
        if self.channel:
            # Merged digits may differ between the two, so the pixel must stay put for long enough.
            *slower, (still, moves) = self.offsets.axes[axis]
            others = [*outer, *(d for a, ds in enumerate(view.axes) if a != axis for d in ds)]
            multiples += [self.base.block, view.start, *(digit.stride for digit in others)]
            multiples += [1] if moves else [still] if slower else []
        return math.gcd(most, *multiples)

    @property
    def has_whole_planes(self) -> bool:
        """Whether each channel's pixels are one stretch of memory."""
        shape = self.offsets.shape
        plane = self.offsets.grouped(range(2, len(shape)))
        return not self.channel and plane.is_reshape_of(shape[2:])

    def has_whole_vectors(self, axis: int, lanes: int) -> bool:
        """Whether a last vector that sticks out of the axis still lies within the base."""
        extra = -self.offsets.shape[axis] % lanes
        return bool(self.channel) or self.offsets.last + extra < self.base.size

    def is_laid_out_as(self, array: Array) -> bool:
        """Whether the base's memory, as it is, holds the view in the layout of `array`."""
        if array.size != self.base.size or array.dtype != self.base.dtype:
            return False
        if self.channel:
            # Offsets are a sum of one term for each axis if only one moves within a block.
            moving = [any(s % self.base.block for _, s in ds) for ds in self.channel.axes]
            if sum(moving) > 1:
                return False
        own = array.seen_as(View.of(array.shape))
        assert own
        assert own.placement
        for axis, size in enumerate(array.shape):
            line = [np.arange(size) if a == axis else 0 for a in range(len(array.shape))]
            if np.any(self.at(line) != own.placement.at(line)):
                return False
        return True
