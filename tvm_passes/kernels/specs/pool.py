"""Max and average pools: which cells each output reads, and what it divides by."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ...sizes import ceil_div
from .array import Array, Index, Shape, widened
from .formula import Formula
from .reductions import GlobalPool
from .source import Source
from .window import Window

_FLOAT32_TERMS = 1 << 10
"""More are added up in float64: cells of one sign round the same way every time."""


@dataclass(frozen=True)
class Axis:
    """One axis of a pool. Positions and taps may be numbers or expressions."""

    size: int
    output: int
    taps: int
    stride: int
    """0 for an adaptive pool with unequal windows, of which the longest has `taps` cells."""
    dilation: int = 1
    before: int = 0
    after: int = 0

    @staticmethod
    def adaptive(size: int, output: int) -> Axis:
        if size % output == 0:
            return Axis(size, output, size // output, size // output)
        taps = max(ceil_div((i + 1) * size, output) - i * size // output for i in range(output))
        return Axis(size, output, taps, 0)

    def cell(self, position: Index, tap: Index) -> Index:
        if not self.stride:
            return position * self.size // self.output + tap
        return position * self.stride + tap * self.dilation - self.before

    def end(self, position: Index) -> Index:
        """Cells from here on are not in the window."""
        if not self.stride:
            return ((position + 1) * self.size + self.output - 1) // self.output
        return self.size

    def conditions(self, position: Index, tap: Index) -> list[Index]:
        """For a tap to be in the window and not in the padding, less those that always hold."""
        cell, (low, high) = self.cell(position, tap), (0, self.taps - 1)
        low, high = (tap, tap) if isinstance(tap, int) else (low, high)
        may_end = self.cell(self.output - 1, high) >= self.size if self.stride else high > 0
        return [cell >= 0] * (self.cell(0, low) < 0) + [cell < self.end(position)] * may_end

    @property
    def is_whole(self) -> bool:
        """Whether there is one window, and it is the axis."""
        span = self.cell(0, 0), self.cell(0, self.taps - 1) + 1
        return (self.output, self.taps, span) == (1, self.size, (0, self.size))

    @cached_property
    def always_meets(self) -> bool:
        """Whether every window has a cell that is not padding."""
        return all(
            any(0 <= self.cell(i, k) < self.size for k in range(self.taps))
            for i in range(self.output)
        )


def sliding_axes(plane: Shape, w: Window) -> tuple[Axis, ...]:
    return tuple(map(Axis, plane, w.output, w.kernel, w.strides, w.dilations, w.before, w.after))


def adaptive_axes(plane: Shape, output: Shape) -> tuple[Axis, ...]:
    return tuple(map(Axis.adaptive, plane, output))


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
        """In which to combine that many cells one after another."""
        is_long = self.kind == "average" and terms > _FLOAT32_TERMS
        return "float64" if is_long else widened(self.source.dtype)


def pool_spec(x: Array, kind: str, axes: tuple[Axis, ...], count_pads: bool) -> Pool | GlobalPool:
    """With no prologue and no epilogue."""
    if all(axis.is_whole for axis in axes):
        return GlobalPool(Source.of(x), kind, True, Formula.keeping(x.dtype))
    return Pool(Source.of(x), kind, axes, Formula.keeping(x.dtype), count_pads)
