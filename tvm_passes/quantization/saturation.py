"""Limits on int8 weights that keep other runtimes exact.

On x86 without VNNI, ONNX Runtime and OpenVINO add the products of two neighbouring input channels
in 16 bits, and saturate. That cannot happen if the two weights add up to at most 128 either way,
since 128 * 255 < 2**15. Our own kernels are exact for any weights, but faster for these.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .layers import Layer

MOST_WEIGHT = 127
MOST_OF_PAIR = 128
_MOST_TAPS = 512
"""With more, a pair would not fit one block of covariances."""


@dataclass(frozen=True)
class Limits:
    weight: int
    """The largest magnitude of one."""
    distance: int
    """Between the terms of a pair, which is the number of taps. 0 if pairs need no limit."""

    def partners(self, terms: int) -> np.ndarray:
        """For each term, the other of its pair."""
        return np.arange(terms).reshape(-1, 2, self.distance)[:, ::-1].ravel()


def limits_of(layer: Layer) -> Limits:
    groups, outputs, channels, taps = layer.weights.shape
    if groups > 1 == outputs == channels:  # A depthwise layer has no such pairs.
        return Limits(MOST_WEIGHT, 0)
    # With an odd number of channels, each runtime forms its pairs in another way.
    if channels % 2 or taps > _MOST_TAPS:
        return Limits(MOST_OF_PAIR // 2, 0)
    return Limits(MOST_WEIGHT, taps)
