"""A transposed convolution as ordinary ones that multiply no zeros.

Along an axis with stride `s`, the outputs `q * s + phase` all use the same taps, every `s`th one,
and read neighbouring elements of the input. Any other convolution has one phase.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...._tvm import Expr
from ....sizes import ceil_div
from ...specs import Conv, Shape, Source, Window
from ...specs.source import Subsample


@dataclass(frozen=True)
class _Axis:
    phases: int
    kernel: int
    before: int

    @property
    def most_taps(self) -> int:
        return ceil_div(self.kernel, self.phases)

    def first_tap(self, phase: Expr) -> Expr:
        return (self.before - phase) % self.phases

    def taps(self, phase: Expr) -> Expr:
        if self.kernel % self.phases == 0:
            return self.most_taps
        return (self.kernel - self.first_tap(phase) + self.phases - 1) // self.phases

    def shift(self, phase: Expr) -> Expr:
        """Where a phase's first tap lies in the window that all the phases share."""
        late = self.before % self.phases
        return (phase + self.phases - 1 - late) // self.phases if late < self.phases - 1 else 0

    @property
    def span(self) -> int:
        return max(self.shift(phase) + self.taps(phase) for phase in range(self.phases))


@dataclass(frozen=True)
class Phases:
    source: Source
    """Padded for `window`, which has a position for each `q`."""
    window: Window
    axes: tuple[_Axis, ...]

    @staticmethod
    def of(conv: Conv) -> Phases:
        window, ones = conv.window, (1,) * len(conv.window.kernel)
        # Every phase has room for weights, though most have none if the stride dwarfs the kernel.
        zeros = conv.inserted_zeros
        if zeros and window.dilations == ones and math.prod(zeros.strides) <= 8 * window.taps:
            axes = tuple(map(_Axis, zeros.strides, window.kernel, window.before))
            before = tuple(axis.before // axis.phases for axis in axes)
            output = tuple(map(ceil_div, window.output, zeros.strides))
            kernel = tuple(axis.span for axis in axes)
            window = replace(window, kernel=kernel, before=before, output=output)
            source = replace(conv.source, remaps=conv.source.remaps[:-1])
            return Phases(source.padded(before, window.reach(output), conv.zero), window, axes)
        source, axes = conv.padded, tuple(_Axis(1, k, 0) for k in window.kernel)
        if window.kernel == ones != window.strides:
            source, window = source.then(Subsample(window.strides)), replace(window, strides=ones)
        return Phases(source, window, axes)

    @property
    def counts(self) -> Shape:
        return tuple(axis.phases for axis in self.axes)

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def most_taps(self) -> Shape:
        return tuple(axis.most_taps for axis in self.axes)

    def taps(self, phase: Sequence[Expr]) -> list[Expr]:
        return [axis.taps(p) for axis, p in zip(self.axes, phase, strict=True)]

    def in_window(self, phase: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        return [axis.shift(p) + k for axis, p, k in zip(self.axes, phase, tap, strict=True)]

    def output(self, phase: Sequence[Expr], position: Sequence[Expr]) -> list[Expr]:
        return [q * n + p for q, n, p in zip(position, self.counts, phase, strict=True)]

    def sorted_weights(self, weights: np.ndarray) -> np.ndarray:
        """Each axis of taps by phase. One that a phase lacks is 0, and is never read."""
        for number, axis in enumerate(self.axes, 2):
            phases, taps = np.indices((axis.phases, axis.most_taps)).reshape(2, -1)
            widths = [(0, int(a == number)) for a in range(weights.ndim)]
            chosen = axis.first_tap(phases) + taps * axis.phases
            weights = np.pad(weights, widths).take(chosen, number, mode="clip")
        return weights
