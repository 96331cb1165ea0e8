"""Weights that absorb a scale and shift, and the check that their dtype can hold the result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .affine import Affine


class Declined(Exception):
    """A rule cannot be shown to be exact here. The message is the reason that the user reads."""


@dataclass(frozen=True, eq=False)
class Weights:
    kernel: np.ndarray
    bias: np.ndarray
    """One value per output channel; zeros if the layer has none."""
    channel: np.ndarray
    """The output channel of each element of `kernel`, in a shape that broadcasts to it."""

    def followed_by(self, affine: Affine) -> Weights:
        """`s * (w x + b) + t = (s * w) x + (s * b + t)`, in float64 and rounded once."""
        dtype = self.kernel.dtype
        exact = self.kernel.astype(np.float64) * affine.scale[self.channel]
        with np.errstate(over="ignore"):
            kernel = exact.astype(dtype)
            bias = (affine.scale * self.bias.astype(np.float64) + affine.shift).astype(
                self.bias.dtype
            )
        if not (np.isfinite(kernel).all() and np.isfinite(bias).all()):
            raise Declined(f"the folded weights would not be finite in {dtype}")
        # Rounding costs at most half an epsilon of a channel's weight. More than one is underflow.
        epsilon = float(np.nextafter(dtype.type(1), dtype.type(2))) - 1
        lost = self._per_channel(kernel.astype(np.float64) - exact)
        if (faded := lost > epsilon * self._per_channel(exact)).any():
            raise Declined(
                f"the folded weights of channel {faded.argmax()} would underflow {dtype}"
            )
        return replace(self, kernel=kernel, bias=bias)

    def _per_channel(self, values: np.ndarray) -> np.ndarray:
        shared = tuple(axis for axis, size in enumerate(self.channel.shape) if size == 1)
        sums = np.abs(values).sum(shared, keepdims=True)
        return np.bincount(self.channel.ravel(), sums.ravel(), len(self.bias))


def output_channels(
    shape: Sequence[int], out_axis: int, in_axis: int, transposed_groups: int = 1
) -> np.ndarray:
    """`Weights.channel` for a kernel. A transposed convolution has its groups along `in_axis`."""
    grid = np.indices(shape, sparse=True)
    if transposed_groups == 1:
        return grid[out_axis]
    group = grid[in_axis] // (shape[in_axis] // transposed_groups)
    return group * shape[out_axis] + grid[out_axis]
