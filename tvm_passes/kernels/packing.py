"""Weights in the order that a kernel reads them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .specs.array import Array, Shape


@dataclass(frozen=True)
class Packing:
    """Grow axis 0 to `rows` with zeros, reshape to `split`, and put the axes in `order`."""

    rows: int
    split: Shape
    order: Shape
    dtype: str
    prepare: Callable[[np.ndarray], np.ndarray] | None = None
    """A step before those. Only weights that are known at compile time can have one."""

    @property
    def array(self) -> Array:
        return Array(tuple(self.split[axis] for axis in self.order), self.dtype)

    def apply(self, weights: np.ndarray) -> np.ndarray:
        if self.prepare:
            weights = self.prepare(weights)
        if missing := self.rows - len(weights):
            weights = np.pad(weights, [(0, missing)] + [(0, 0)] * (weights.ndim - 1))
        return np.ascontiguousarray(weights.reshape(self.split).transpose(self.order), self.dtype)
