"""A kernel's input: a formula, seen through pads and upsamplings that are never stored whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tvm import te

from ..._tvm import Expr, index, tir
from .array import Array, Point, Shape, ceil_div, working_dtype
from .formula import Formula

Origin = tuple[Expr, list[Expr]]
"""The coordinate that a cell comes from, and the conditions for it to come from anywhere."""


@dataclass(frozen=True)
class Pad:
    """Cells added before and after each axis of the plane. Negative widths crop."""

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

    def origin(self, axis: int, size: int, i: Expr) -> Origin:
        before, after = self.widths[axis]
        i = i - before
        if self.mode == "constant" or max(before, after) <= 0:
            return i, [i >= 0] * (before > 0) + [i < size] * (after > 0)
        if self.mode == "wrap":
            return i % size, []
        last = index(size - 1)
        if self.mode == "edge" or size == 1:
            return tir.min(tir.max(i, index(0)), last), []
        i = i % (2 * last) if max(before, after) >= size else tir.max(i, -i)
        return tir.min(i, 2 * last - i), []


@dataclass(frozen=True)
class Repeat:
    """Each cell repeated: nearest-neighbour upsampling by whole factors."""

    factors: Shape
    fill: float = 0

    def size(self, axis: int, size: int) -> int:
        return size * self.factors[axis]

    def origin(self, axis: int, size: int, i: Expr) -> Origin:
        return i // self.factors[axis], []


@dataclass(frozen=True)
class Spread:
    """Zeros put between the cells, which makes a transposed convolution an ordinary one."""

    strides: Shape
    fill: float = 0

    def size(self, axis: int, size: int) -> int:
        return (size - 1) * self.strides[axis] + 1

    def origin(self, axis: int, size: int, i: Expr) -> Origin:
        stride = self.strides[axis]
        return i // stride, [(i % stride).equal(0)] * (stride > 1)


@dataclass(frozen=True)
class Step:
    """Every so many cells: what a strided window of one tap reads."""

    strides: Shape
    fill: float = 0

    def size(self, axis: int, size: int) -> int:
        return ceil_div(size, self.strides[axis])

    def origin(self, axis: int, size: int, i: Expr) -> Origin:
        return i * self.strides[axis], []


Remap = Pad | Repeat | Spread | Step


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
        return (*self.formula_shape[:2], *self._planes()[-1])

    @property
    def array(self) -> Array:
        """The source in the layout in which it is cheapest to read."""
        largest = max(self.formula.operands, key=lambda array: math.prod(array.shape))
        return largest.like(self.shape, self.dtype)

    @property
    def block(self) -> int:
        return self.array.block

    @property
    def only_reads(self) -> bool:
        """Whether it is its one operand, unchanged."""
        return self == Source.of(self.formula.operands[0])

    @property
    def stored(self) -> Array | None:
        """The array that already holds this source in its working dtype, if one does."""
        array = self.formula.operands[0]
        ready = self.only_reads and array.dtype == working_dtype(array.dtype)
        return array if ready else None

    def then(self, remap: Remap) -> Source:
        return replace(self, remaps=(*self.remaps, remap))

    def padded(self, before: Sequence[int], plane: Sequence[int], fill: float = 0) -> Source:
        """This source with `before` cells of `fill` in front, and enough behind to fill `plane`."""
        axes = zip(before, plane, self.shape[2:], strict=True)
        widths = tuple((front, max(want - front - have, 0)) for front, want, have in axes)
        return self.then(Pad(widths, fill=fill)) if any(map(any, widths)) else self

    def without_last_pads(self) -> tuple[Source, int]:
        """This source less the cells that its final pads add to each row, and how many of those
        come first."""
        remaps, before = list(self.remaps), 0
        for i, remap in reversed(list(enumerate(remaps))):
            if not isinstance(remap, Pad) or min(remap.widths[-1]) < 0:
                break
            remaps[i] = replace(remap, widths=(*remap.widths[:-1], (0, 0)))
            before += remap.widths[-1][0]
        return replace(self, remaps=tuple(remaps)), before

    def located(self, point: Point) -> tuple[Point, list[tuple[Expr, float]]]:
        """Where in the formula a value comes from. Each guard, the outermost first, is a condition
        for that, and the value if it fails."""
        if not self.remaps:
            return point, []
        n, channel, *position = point.spelled_out()
        guards = []
        for remap, plane in zip(self.remaps[::-1], self._planes()[-2::-1], strict=True):
            origins = [remap.origin(a, plane[a], i) for a, i in enumerate(position)]
            position = [i for i, _ in origins]
            if conditions := [c for _, per_axis in origins for c in per_axis]:
                guards.append((tir.all(*conditions), remap.fill))
        return Point((n, channel, *position)), guards

    def read(self, tensors: Sequence[te.Tensor], point: Point) -> Expr:
        """The value at `point`, in the working dtype."""
        origin, guards = self.located(point)
        value = self.formula.evaluate(tensors, origin)
        for inside, fill in reversed(guards):
            value = tir.if_then_else(inside, value, tir.const(fill, working_dtype(self.dtype)))
        return value

    def _planes(self) -> list[Shape]:
        """The plane before each remap, and after the last."""
        planes = [self.formula_shape[2:]]
        for remap in self.remaps:
            planes.append(tuple(remap.size(a, size) for a, size in enumerate(planes[-1])))
        return planes
