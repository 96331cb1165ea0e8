"""Tensors as kernels see them: a logical shape, and the layout that stores it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ...sizes import ceil_div, itemsize, size_in_bytes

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
