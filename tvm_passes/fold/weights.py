"""Weights in any layout, and how they absorb a scale and shift from either side."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from .affine import Affine, Declined, along, varying
from .rounding import check_underflow, per_channel, rounded


@lru_cache(maxsize=256)
def layout_axes(layout: str) -> list[tuple[str, int | None]]:
    """The letter and the block size of each axis of a layout such as "NCHW16c"."""
    return [(a.upper(), int(n) if n else None) for n, a in re.findall(r"(\d*)([A-Za-z])", layout)]


def layout_with(axis: int, rank: int) -> str:
    """A layout that says only where the channels are."""
    return "".join("C" if i == axis % rank else "N" for i in range(rank))


def spatial_axes(layout: str) -> set[int]:
    return {axis for axis, (name, _) in enumerate(layout_axes(layout)) if name not in "NC"}


@lru_cache(maxsize=256)
def _coordinate(layout: str, letter: str, count: int) -> np.ndarray:
    """Which of the `count` values of `letter` each element has, in a shape that broadcasts."""
    axes = layout_axes(layout)
    own = [(axis, block) for axis, (name, block) in enumerate(axes) if name == letter]
    whole = count // math.prod(block or 1 for _, block in own)
    result = np.zeros((1,) * len(axes), np.int64)
    for axis, block in sorted(own, key=lambda item: item[1] is not None):
        size = block or whole
        result = result * size + np.arange(size).reshape(along(axis, len(axes)))
    return result


@dataclass(frozen=True, eq=False)
class Weights:
    kernel: np.ndarray
    bias: np.ndarray | None
    """In a shape that broadcasts to the output."""
    kernel_layout: str
    """"O" and "I" are the output and input channels. Only "O" for a norm's gamma."""
    data_layout: str
    out_layout: str
    groups: int = 1
    transposed: bool = False
    """Whether the groups lie along "I", and not along "O"."""
    factors: tuple[float, float] = (1, 1)
    """What the layer multiplies its kernel and its bias by. New weights have them built in."""

    @property
    def is_norm(self) -> bool:
        return self.kernel_layout == "O"

    @property
    def has_vector_bias(self) -> bool:
        """Whether the bias is one value for each channel, and the channels are one axis."""
        channels = {a for a, (name, _) in enumerate(layout_axes(self.out_layout)) if name == "C"}
        return self.bias is not None and len(channels) == 1 and varying(self.bias.shape) <= channels

    @property
    def bias_vector(self) -> np.ndarray:
        """The bias as a vector, for an operator that takes its bias as an input."""
        assert self.bias is not None
        return self.bias.ravel()

    def _count(self, letter: str) -> int:
        axes = zip(layout_axes(self.kernel_layout), self.kernel.shape, strict=True)
        return math.prod(size for (name, _), size in axes if name == letter)

    def _channel(self, letter: str, other: str, spans_groups: bool) -> np.ndarray:
        own = _coordinate(self.kernel_layout, letter, self._count(letter))
        if spans_groups or self.groups == 1:
            return own
        count = self._count(other)
        group = _coordinate(self.kernel_layout, other, count) // max(count // self.groups, 1)
        return group * self._count(letter) + own

    @cached_property
    def outputs(self) -> np.ndarray:
        """The output channel of each element of the kernel."""
        return self._channel("O", "I", not self.transposed)

    @cached_property
    def inputs(self) -> np.ndarray:
        return self._channel("I", "O", self.transposed)

    def ranges(self) -> np.ndarray:
        """The largest weight of each output channel."""
        return per_channel(np.maximum, np.abs(self.kernel), self.outputs)

    def between(
        self, before: Affine | None, after: Affine | None, dtype: str, layer: str
    ) -> Weights:
        """The weights of `after(layer(before(x)))`, in float64 and rounded once.

        before: `w (s * x + t) + b = (w * s) x + (w t + b)`
        after:  `s * (w x + b) + t = (s * w) x + (s * b + t)`
        """
        exact = np.multiply(self.kernel, self.factors[0], dtype=np.float64)
        place = _coordinate(self.out_layout, "C", int(self.outputs.max()) + 1)
        bias = np.zeros(place.shape)
        if self.bias is not None:
            bias = bias + self.bias.astype(np.float64) * self.factors[1]
        if before is not None:
            grid = _coordinate(self.data_layout, "C", int(self.inputs.max()) + 1)
            before = _by_channel(before, grid, layer)
            bias += per_channel(np.add, exact * before.shift[self.inputs], self.outputs)[place]
            exact *= before.scale[self.inputs]
        if after is not None:
            exact *= _by_channel(after, place, layer).scale[self.outputs]
            bias = after.scale * bias + after.shift
        kernel = rounded(exact, self.kernel.dtype, layer)
        check_underflow(kernel, exact, self.outputs, layer)
        if before is not None:
            check_underflow(kernel, exact, self.inputs, layer)
        if self.bias is None and not bias.any():
            return replace(self, kernel=kernel, factors=(1, 1))
        bias = rounded(bias, np.dtype(dtype) if self.bias is None else self.bias.dtype, layer)
        return replace(self, kernel=kernel, bias=bias, factors=(1, 1))


def norm_weights(
    gamma: np.ndarray | None,
    beta: np.ndarray | None,
    axis: int,
    rank: int,
    scale: bool = True,
    center: bool = True,
) -> Weights | None:
    """A norm's gamma and beta as weights. None if either arrives at run time."""
    if gamma is None or beta is None or gamma.ndim != 1 or beta.shape != gamma.shape:
        return None
    gamma, beta = gamma if scale else np.ones_like(gamma), beta if center else np.zeros_like(beta)
    layout = layout_with(axis, rank)
    return Weights(gamma, beta.reshape(along(axis % rank, rank)), "O", layout, layout)


def _by_channel(affine: Affine, grid: np.ndarray, layer: str) -> Affine:
    """`affine` as two vectors, for a tensor whose channels are numbered by `grid`."""
    if not affine.fits(grid.shape):
        raise Declined(f"it varies along an axis that is not the channels of {layer}")
    order = grid.argsort(None)
    return affine.map(lambda part: np.broadcast_to(part, grid.shape).ravel()[order])
