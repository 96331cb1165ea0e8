"""The scale and shift that the planner moves: `y = scale * x + shift`, in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


class Declined(Exception):
    """A rule cannot be shown to be exact here. The message is the reason that the user reads."""


def along(axis: int, rank: int) -> list[int]:
    """The shape in which a vector broadcasts along `axis`."""
    return [-1 if i == axis else 1 for i in range(rank)]


def varying(shape: Sequence[int]) -> set[int]:
    return {axis for axis, size in enumerate(shape) if size != 1}


@dataclass(frozen=True, eq=False)
class Affine:
    """Two arrays of one shape, with the rank of `x` and 1 on each axis that they ignore."""

    scale: np.ndarray
    shift: np.ndarray

    @staticmethod
    def scaling(scale: np.ndarray) -> Affine:
        return Affine(scale, np.zeros(scale.shape))

    @staticmethod
    def identity(rank: int) -> Affine:
        return Affine.scaling(np.ones((1,) * rank))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.scale.shape

    @property
    def axes(self) -> set[int]:
        return varying(self.shape)

    def fits(self, shape: Sequence[object]) -> bool:
        """Whether this applies to a tensor of `shape` without broadcasting the tensor."""
        return len(shape) == len(self.shape) and all(shape[a] == self.shape[a] for a in self.axes)

    def then(self, other: Affine) -> Affine:
        return Affine(other.scale * self.scale, other.scale * self.shift + other.shift)

    def map(self, move: Callable[[np.ndarray], np.ndarray]) -> Affine:
        return Affine(move(self.scale), move(self.shift))

    def compact(self) -> Affine:
        """The same scale and shift, with 1 on each axis along which it does not change."""
        both = np.stack([self.scale, self.shift])
        for axis in self.axes:
            if (both == (first := both.take([0], axis + 1))).all():
                both = first
        return Affine(*both)

    def working_dtype(self, dtype: str) -> str:
        """The dtype to apply this in: float32 at least, as a scale can overflow float16."""
        fits = np.abs([self.scale, self.shift]).max() <= np.finfo(np.float32).max
        return "float32" if fits and dtype != "float64" else "float64"
