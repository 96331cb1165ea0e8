"""What calibration remembers of a tensor, channel by channel, in memory that does not grow."""

from __future__ import annotations

import numpy as np

TAIL = 64
"""How many of a channel's largest values are kept, and as many of its smallest."""


class Moments:
    def __init__(self, channels: int) -> None:
        self.channels, self.count = channels, 0
        """`count` is of the values in each channel."""
        self.sums, self.squares = np.zeros((2, channels))

    def add(self, x: np.ndarray) -> None:
        """`x` is `[channels, values]`."""
        self.count += x.shape[1]
        self.sums += x.sum(1, np.float64)
        self.squares += np.einsum("cn,cn->c", x, x, dtype=np.float64)

    @property
    def variances(self) -> np.ndarray:
        """Exactly 0 for a channel that is constant but for float32's rounding."""
        power = self.squares / self.count
        variances = power - (self.sums / self.count) ** 2
        return np.where(variances > 1e-12 * power, variances, 0)


class Activations(Moments):
    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.nonzero = np.zeros(channels)
        self.highs, self.lows = np.zeros((2, channels, TAIL), np.float32)
        """Magnitudes on each side of 0, the largest first."""

    def add(self, x: np.ndarray) -> None:
        super().add(x)
        self.nonzero += np.count_nonzero(x, 1)
        self.highs = _largest(self.highs, x)
        if x.min(initial=0) < 0:
            self.lows = _largest(self.lows, -x)

    def __add__(self, other: Activations) -> Activations:
        both = Activations(self.channels)
        both.count, both.nonzero = self.count + other.count, self.nonzero + other.nonzero
        both.sums, both.squares = self.sums + other.sums, self.squares + other.squares
        both.highs, both.lows = _largest(self.highs, other.highs), _largest(self.lows, other.lows)
        return both


def _largest(kept: np.ndarray, new: np.ndarray) -> np.ndarray:
    top = np.partition(np.concatenate([kept, new], 1), -TAIL)[:, -TAIL:]
    return np.sort(top)[:, ::-1]


def by_channel(x: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
