"""The dtypes in which a convolution or a dense layer stores, multiplies and sums."""

from __future__ import annotations

from dataclasses import dataclass

from .array import widened

_FLOAT32_TERMS = 1 << 16
"""Longer sums are taken in float64, since the error of a running sum grows with its length."""


@dataclass(frozen=True)
class NumberTypes:
    """The input's stored dtype is that of the spec's source, and the output's its epilogue's."""

    multiplied: tuple[str, str]
    """The input and the weights, as they reach the multiply-add instruction."""
    summed: str
    stored_weights: str
    """Once they are packed. Weights that a kernel reads as they come keep the source's dtype."""

    @staticmethod
    def exact(dtype: str, terms: int) -> NumberTypes:
        """For floats of `dtype`, with `terms` products in each sum, at full accuracy."""
        wide = widened(dtype)
        return NumberTypes((wide, wide), "float64" if terms > _FLOAT32_TERMS else wide, wide)

    @property
    def input(self) -> str:
        return self.multiplied[0]
