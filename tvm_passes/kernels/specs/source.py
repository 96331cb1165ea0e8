"""A kernel's input: a formula, seen through pads and upsamplings that are never stored whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...sizes import ceil_div
from .array import Array, Shape
from .formula import Formula


@dataclass(frozen=True)
class Pad:
    """Elements added before and after each spatial axis. Negative widths crop."""

    widths: tuple[tuple[int, int], ...]
    mode: str = "constant"
    """Or "edge", "reflect" or "wrap", as in ONNX."""
    fill: float = 0
    sign: float = field(init=False, repr=False)
    """Specs are the keys of the kernel cache, and in Python 0.0 equals -0.0."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "sign", math.copysign(1, self.fill))

    def size(self, axis: int, size: int) -> int:
        return size + sum(self.widths[axis])


@dataclass(frozen=True)
class Repeat:
    """Each element repeated: nearest-neighbour upsampling by whole factors."""

    factors: Shape
    fill: float = 0

    def size(self, axis: int, size: int) -> int:
        return size * self.factors[axis]


REPEATING_MODES = {
    "asymmetric": ("floor", ""),
    "half_pixel": ("round", "round_prefer_floor", "round_prefer_ceil"),
    "pytorch_half_pixel": ("round", "round_prefer_floor", "round_prefer_ceil"),
}
"""For each coordinate mode of a resize, the roundings with which it is a `Repeat`."""


@dataclass(frozen=True)
class InsertZeros:
    """Zeros put between the elements, which makes a transposed convolution an ordinary one."""

    strides: Shape
    fill: float = 0

    def size(self, axis: int, size: int) -> int:
        return (size - 1) * self.strides[axis] + 1


@dataclass(frozen=True)
class Subsample:
    """Every so many elements: what a strided window of one tap reads."""

    strides: Shape
    fill: float = 0

    def size(self, axis: int, size: int) -> int:
        return ceil_div(size, self.strides[axis])


Remap = Pad | Repeat | InsertZeros | Subsample


@dataclass(frozen=True)
class Source:
    formula: Formula
    formula_shape: Shape
    remaps: tuple[Remap, ...] = ()

    @staticmethod
    def of(array: Array) -> Source:
        return Source(Formula.reading(array), array.shape)

    @property
    def dtype(self) -> str:
        return self.formula.dtype

    @property
    def shape(self) -> Shape:
        return (*self.formula_shape[:2], *self.spatial_shapes()[-1])

    @property
    def array(self) -> Array:
        """The source in the layout in which it is cheapest to read."""
        return self.largest.like(self.shape, self.dtype)

    @property
    def largest(self) -> Array:
        """The operand that has the most elements, not counting those that a view repeats."""
        return max(self.formula.tensors, key=lambda array: array.distinct)

    @property
    def block(self) -> int:
        return self.array.block

    @property
    def only_reads(self) -> bool:
        """Whether it is its one operand, unchanged, and that is no view."""
        array = self.formula.operands[0]
        return self == Source.of(array) and not array.placement

    def is_stored_as(self, dtype: str) -> bool:
        """Whether a kernel that wants it plain or blocked, in `dtype`, can read it in place."""
        return self.only_reads and self.dtype == dtype and not self.array.last

    def then(self, remap: Remap) -> Source:
        return replace(self, remaps=(*self.remaps, remap))

    def less(self, zero: int, dtype: str) -> Source:
        """As `Formula.less`, for the borders too."""
        remaps = tuple(replace(remap, fill=remap.fill - zero) for remap in self.remaps)
        return replace(self, formula=self.formula.less(zero, dtype), remaps=remaps)

    def padded(self, before: Sequence[int], spatial: Sequence[int], fill: float = 0) -> Source:
        """This source with `before` of `fill` in front, and enough behind to reach `spatial`."""
        axes = zip(before, spatial, self.shape[2:], strict=True)
        widths = tuple((front, max(want - front - have, 0)) for front, want, have in axes)
        return self.then(Pad(widths, fill=fill)) if any(map(any, widths)) else self

    def without_last_pads(self) -> tuple[Source, int]:
        """This source less what its final pads add to each row, and the width of the left pad."""
        remaps, before = list(self.remaps), 0
        for i, remap in reversed(list(enumerate(remaps))):
            if not isinstance(remap, Pad) or min(remap.widths[-1]) < 0:
                break
            remaps[i] = replace(remap, widths=(*remap.widths[:-1], (0, 0)))
            before += remap.widths[-1][0]
        return replace(self, remaps=tuple(remaps)), before

    def spatial_shapes(self) -> list[Shape]:
        """The spatial shape before each remap, and after the last."""
        shapes = [self.formula_shape[2:]]
        for remap in self.remaps:
            shapes.append(tuple(remap.size(a, size) for a, size in enumerate(shapes[-1])))
        return shapes
