"""Weights in the order that a kernel reads them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .specs import Array, Shape


@dataclass(frozen=True)
class Packing:
    """Grow axis 0 to `rows` with zeros, reshape to `split`, and put the axes in `order`."""

    rows: int
    split: Shape
    order: Shape
    dtype: str
    prepare: Callable[[np.ndarray], np.ndarray] | None = None
    """Applied first. Only weights that are known at compile time can have one."""
    terms: int = 1
    """The instruction's. The last two axes, `[k, lane]`, become `[k / terms, lane * terms]`, so
    that the terms of one lane are neighbours."""
    finish: Callable[[np.ndarray, np.ndarray], list[np.ndarray]] | None = None
    """For a quantized layer: its arguments, from the packed weights and the bias."""

    @property
    def array(self) -> Array:
        *outer, depth, width = (self.split[axis] for axis in self.order)
        return Array((*outer, depth // self.terms, width * self.terms), self.dtype)

    def apply(self, weights: np.ndarray) -> np.ndarray:
        if self.prepare:
            weights = self.prepare(weights)
        if missing := self.rows - len(weights):
            weights = np.pad(weights, [(0, missing)] + [(0, 0)] * (weights.ndim - 1))
        ordered = weights.reshape(self.split).transpose(self.order)
        grouped = ordered.reshape(*ordered.shape[:-2], -1, self.terms, ordered.shape[-1])
        return np.ascontiguousarray(grouped.swapaxes(-1, -2), self.dtype).reshape(self.array.shape)
