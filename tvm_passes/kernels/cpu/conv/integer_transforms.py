"""Winograd's transforms in whole numbers, with no rounding anywhere.

The points are 0, ±1, ±2 and infinity. The fractions that belong in the weights' transform are
multiplied out, so the result is `scale` times the convolution. Inputs and weights are transformed
in 16 bits, where they must fit. The sums are 32 bits wide and may wrap, since all that follows is
linear: the odd part of `scale` has an inverse modulo 2**32, and its power of two is shifted out.
That leaves the exact result if it fits the bits that remain.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...._tvm import Expr, dtype_of, tir
from ...specs import Conv
from ...tir.builder import Builder

_LARGEST = 255
"""Of an input or a weight less its zero point."""
_FACTS = {1: (1, 1, 1), 2: (2, 3, 2), 4: (10, 7, 24)}
"""By the side: how much an input can grow, how much a weight can, and the scale."""


@dataclass(frozen=True)
class IntegerTransform:
    """F(side, 3), or with a side of 1 a plain sum of any number of taps."""

    side: int
    taps: int

    def __repr__(self) -> str:
        return f"F({self.side}, {self.taps})"

    @staticmethod
    def choices(taps: int) -> list[IntegerTransform]:
        return [IntegerTransform(side, taps) for side in (_FACTS if taps == 3 else (1,))]

    @property
    def span(self) -> int:
        return self.side + self.taps - 1

    def of_input(self, code: Builder, d: Sequence[Expr]) -> list[Expr]:
        if self.side == 2:
            return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
        even, odd = code.hold(d[4] - _times(4, d[2])), code.hold(d[3] - _times(4, d[1]))
        near, far = code.hold(d[4] - d[2]), code.hold(d[3] - d[1])
        first, last = _times(4, d[0] - d[2]) + near, d[5] - d[3] - _times(4, far)
        return [first, even + odd, even - odd, near + _times(2, far), near - _times(2, far), last]

    def of_weights(self, code: Builder, g: Sequence[Expr]) -> list[Expr]:
        ends = code.hold(g[0] + g[2])
        if self.side == 2:
            return [g[0], ends + g[1], ends - g[1], g[2]]
        even, odd = code.hold(g[0] + _times(4, g[2])), code.hold(_times(2, g[1]))
        return [g[0], ends + g[1], ends - g[1], even + odd, even - odd, g[2]]

    def of_products(self, code: Builder, m: Sequence[Expr]) -> list[Expr]:
        if self.side == 1:
            return [sum(m[1:], m[0])]
        if self.side == 2:
            return [_times(2, m[0]) + m[1] + m[2], m[1] - m[2] - _times(2, m[3])]
        even, odd = code.hold(m[1] + m[2]), code.hold(m[1] - m[2])
        far_even, far_odd = code.hold(m[3] + m[4]), code.hold(_times(2, m[3] - m[4]))
        return [
            _times(6, m[0]) + far_even - _times(4, even),
            far_odd - _times(4, odd),
            _times(4, far_even - even),
            _times(4, far_odd - odd + _times(6, m[5])),
        ]


def _times(factor: int, x: Expr) -> Expr:
    return x * tir.const(factor, dtype_of(x))


def _totals(transforms: Sequence[IntegerTransform]) -> tuple[int, int, int, int]:
    """The growth of an input and of a weight, and the scale as an odd number and a shift."""
    inputs, weights, scale = map(math.prod, zip(*(_FACTS[t.side] for t in transforms), strict=True))
    shift = (scale & -scale).bit_length() - 1
    return inputs, weights, scale >> shift, shift


def is_exact(conv: Conv, transforms: Sequence[IntegerTransform]) -> bool:
    assert conv.quantized
    inputs, weights, _, shift = _totals(transforms)
    return max(inputs, weights) * _LARGEST < 1 << 15 and conv.quantized.sum_bits + shift < 32


def unscaled(transforms: Sequence[IntegerTransform], total: Expr) -> Expr:
    """The int32 sum, from the uint32 that the last transform gives."""
    _, _, odd, shift = _totals(transforms)
    return tir.reinterpret("int32", _times(pow(odd, -1, 1 << 32), total)) >> shift
