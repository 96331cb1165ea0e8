"""Max and average pools: which elements each output reads, and what it divides by."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ...sizes import ceil_div
from .array import BYTES, FLOATS, Array, Index, Shape, widened
from .formula import Formula
from .reductions import GlobalPool
from .source import Source
from .window import Window

_FLOAT32_TERMS = 1 << 10
"""Longer sums are taken in float64: terms of one sign round the same way every time."""

POOL_DTYPES = {"average": FLOATS, "max": (*FLOATS, *BYTES)}
"""What each kind of pool takes."""


@dataclass(frozen=True)
class Axis:
    """One axis of a pool. Positions and taps may be numbers or expressions."""

    size: int
    output: int
    taps: int
    stride: int
    """0 for an adaptive pool with unequal windows, of which the longest has `taps` elements."""
    dilation: int = 1
    before: int = 0
    after: int = 0

    @staticmethod
    def adaptive(size: int, output: int) -> Axis:
        if size % output == 0:
            return Axis(size, output, size // output, size // output)
        taps = max(ceil_div((i + 1) * size, output) - i * size // output for i in range(output))
        return Axis(size, output, taps, 0)

    def input_at(self, position: Index, tap: Index) -> Index:
        if not self.stride:
            return position * self.size // self.output + tap
        return position * self.stride + tap * self.dilation - self.before

    def end(self, position: Index) -> Index:
        """Elements from here on are not in the window."""
        if not self.stride:
            return ((position + 1) * self.size + self.output - 1) // self.output
        return self.size

    def conditions(self, position: Index, tap: Index) -> list[Index]:
        """What must hold for a tap to read the input, and not padding. Omits what always does."""
        element, (low, high) = self.input_at(position, tap), (0, self.taps - 1)
        low, high = (tap, tap) if isinstance(tap, int) else (low, high)
        may_end = self.input_at(self.output - 1, high) >= self.size if self.stride else high > 0
        may_start = self.input_at(0, low) < 0
        return [element >= 0] * may_start + [element < self.end(position)] * may_end

    @property
    def is_whole(self) -> bool:
        """Whether there is one window, and it is the axis."""
        span = self.input_at(0, 0), self.input_at(0, self.taps - 1) + 1
        return (self.output, self.taps, span) == (1, self.size, (0, self.size))

    @cached_property
    def always_meets(self) -> bool:
        """Whether every window has an element that is not padding."""
        return all(
            any(0 <= self.input_at(i, k) < self.size for k in range(self.taps))
            for i in range(self.output)
        )


def sliding_axes(spatial: Shape, w: Window) -> tuple[Axis, ...]:
    return tuple(map(Axis, spatial, w.output, w.kernel, w.strides, w.dilations, w.before, w.after))


def adaptive_axes(spatial: Shape, output: Shape) -> tuple[Axis, ...]:
    return tuple(map(Axis.adaptive, spatial, output))


@dataclass(frozen=True)
class Pool:
    """Arguments: the source's operands, then the epilogue's."""

    source: Source
    kind: str
    """"max" or "average"."""
    axes: tuple[Axis, ...]
    epilogue: Formula
    count_pads: bool = False

    @property
    def shape(self) -> Shape:
        return (*self.source.shape[:2], *(axis.output for axis in self.axes))

    @property
    def name(self) -> str:
        return f"{self.kind}_pool"

    def total_dtype(self, terms: int) -> str:
        """The dtype in which to combine `terms` elements one after another."""
        is_long = self.kind == "average" and terms > _FLOAT32_TERMS
        return "float64" if is_long else widened(self.source.dtype)


def pool_spec(x: Array, kind: str, axes: tuple[Axis, ...], count_pads: bool) -> Pool | GlobalPool:
    """With no prologue and no epilogue."""
    if all(axis.is_whole for axis in axes):
        return GlobalPool(Source.of(x), kind, True, Formula.keeping(x.dtype))
    return Pool(Source.of(x), kind, axes, Formula.keeping(x.dtype), count_pads)
