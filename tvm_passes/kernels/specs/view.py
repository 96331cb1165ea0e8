"""Reshapes, transposes, slices and broadcasts as index arithmetic, so that none needs a copy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Digit(NamedTuple):
    """A part of a coordinate that counts up to `extent`. Each step moves `stride` elements."""

    extent: int
    stride: int


Digits = tuple[Digit, ...]
"""The most significant first."""


def _merged(digits: Iterable[Digit]) -> Digits:
    """The same with as few digits as can be."""
    kept: list[Digit] = []
    for extent, stride in (digit for digit in digits if digit.extent > 1):
        if kept and kept[-1].stride == extent * stride:
            extent *= kept.pop().extent
        kept.append(Digit(extent, stride))
    return tuple(kept)


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@dataclass(frozen=True)
class View:
    """For each element of a tensor, its row-major position in another: the base.

    An axis has several digits where a reshape has merged axes that are apart in the base. The
    heads of `[tokens, 3 * 64]`, as `[3 * tokens, 64]`, are `((3, 64), (tokens, 192)), ((64, 1),)`.
    """

    axes: tuple[Digits, ...]
    start: int = 0

    @staticmethod
    def strided(shape: Sequence[int], strides: Sequence[int], start: int = 0) -> View:
        return View(tuple(_merged([Digit(*x)]) for x in zip(shape, strides, strict=True)), start)

    @staticmethod
    def of(shape: Sequence[int]) -> View:
        """A reshape to `shape`."""
        return View.strided(shape, row_major_strides(shape))

    @staticmethod
    def transposing(shape: Sequence[int], order: Iterable[int]) -> View:
        return View.of(shape).grouped(*([axis] for axis in order))

    @staticmethod
    def slicing(shape: Sequence[int], kept: dict[int, range]) -> View:
        """`kept` has, by axis, a range that is not empty and counts up."""
        ranges = [kept.get(axis, range(size)) for axis, size in enumerate(shape)]
        pairs = [*zip(ranges, row_major_strides(shape), strict=True)]
        start = sum(each.start * stride for each, stride in pairs)
        return View.strided([*map(len, ranges)], [each.step * n for each, n in pairs], start)

    @staticmethod
    def broadcasting(shape: Sequence[int], to: Sequence[int]) -> View:
        sizes = [1] * (len(to) - len(shape)) + list(shape)
        strides = zip(sizes, row_major_strides(sizes), strict=True)
        return View.strided(to, [stride * (size > 1) for size, stride in strides])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(digit.extent for digit in axis) for axis in self.axes)

    @property
    def digits(self) -> Digits:
        """Those of the row-major position in the view."""
        return _merged(digit for axis in self.axes for digit in axis)

    @property
    def last(self) -> int:
        """The highest position."""
        return self.start + sum((extent - 1) * stride for extent, stride in self.digits)

    def is_reshape_of(self, shape: Sequence[int]) -> bool:
        return self.digits == View.of(shape).digits

    def grouped(self, *groups: Iterable[int]) -> View:
        """Transposed and reshaped, so that each group of axes is one axis."""
        axes = (_merged(digit for axis in group for digit in self.axes[axis]) for group in groups)
        return View(tuple(axes), self.start)

    def then(self, other: View) -> View | None:
        """`other`, taken of this view. None if it cuts a digit unevenly, as reshaping a transposed
        `[2, 3]` to `[2, 3]` does."""
        digits = self.digits
        return other.through([n for n, _ in digits], [s for _, s in digits], self.start)

    def through(self, sizes: Sequence[int], strides: Sequence[int], start: int = 0) -> View | None:
        """This view, if the base has these sizes and lies in memory with these strides."""
        weights = row_major_strides(sizes)
        reach = [self.start // weight % size for weight, size in zip(weights, sizes, strict=True)]
        start += sum(i * stride for i, stride in zip(reach, strides, strict=True))
        axes = []
        for digits in self.axes:
            parts: list[Digit] = []
            for extent, stride in reversed(digits):
                while extent > 1 and stride:
                    axis = next(a for a, weight in enumerate(weights) if weight <= stride)
                    step, rest = divmod(stride, weights[axis])
                    fits = (extent - 1) * step < sizes[axis]
                    count = extent if fits else sizes[axis] // step
                    if rest or count < 2 or extent % count or not (fits or sizes[axis] % step == 0):
                        return None
                    parts.append(Digit(count, step * strides[axis]))
                    reach[axis] += (count - 1) * step
                    extent, stride = extent // count, stride * count
                parts.append(Digit(extent, 0))
            axes.append(_merged(parts[::-1]))
        carries = any(i >= size for i, size in zip(reach, sizes, strict=True))
        return None if carries else View(tuple(axes), start)

    def inverse(self, shape: Sequence[int]) -> View | None:
        """The base, which has `shape`, as a view of this. None unless each element is seen once."""
        digits = self.digits
        weights = row_major_strides([digit.extent for digit in digits])
        order = sorted(range(len(digits)), key=lambda i: -digits[i].stride)
        if not View((tuple(digits[i] for i in order),)).is_reshape_of(shape):
            return None
        flat = View((tuple(Digit(digits[i].extent, weights[i]) for i in order),))
        return flat.then(View.of(shape))

    def at(self, coordinates: Sequence[Any]) -> Any:
        """The position of an element. Coordinates may be integers, arrays or expressions."""
        position = self.start
        for i, digits in zip(coordinates, self.axes, strict=True):
            weights = row_major_strides([digit.extent for digit in digits])
            for place, ((extent, stride), weight) in enumerate(zip(digits, weights, strict=True)):
                if stride:
                    digit = i // weight if weight > 1 else i
                    position = position + (digit % extent if place else digit) * stride
        return position
