"""A BatchNorm's parameters: their checks, their repair, and the scale and shift that they give."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ..errors import Error
from .affine import Affine
from .rounding import check_underflow, rounded

DEAD_VARIANCE = 1e-12
PARTS = ("gamma", "beta", "mean", "variance")


@dataclass(frozen=True, eq=False)
class Statistics:
    gamma: np.ndarray
    beta: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    epsilon: float

    @staticmethod
    def of(
        parts: list[np.ndarray | None], epsilon: float, scale: bool = True, center: bool = True
    ) -> Statistics | None:
        """None if a parameter that is used arrives at run time."""
        gamma, beta, mean, variance = parts
        if mean is None or variance is None:
            return None
        gamma = gamma if scale else np.ones_like(mean)
        beta = beta if center else np.zeros_like(mean)
        if gamma is None or beta is None:
            return None
        return Statistics(gamma, beta, mean, variance, epsilon)

    @property
    def parts(self) -> list[np.ndarray]:
        return [self.gamma, self.beta, self.mean, self.variance]

    def widened(self) -> Statistics:
        gamma, beta, mean, variance = (part.astype(np.float64) for part in self.parts)
        return Statistics(gamma, beta, mean, variance, self.epsilon)

    def check(self, layer: str, channels: int | None) -> None:
        """Refuse parameters of the wrong length, or that make a channel NaN for every input."""

        def refuse(bad: np.ndarray, what: str) -> None:
            if bad.any():
                raise Error(f"BatchNorm {layer!r} has {what} in channel {bad.argmax()}")

        channels = self.gamma.size if channels is None else channels
        for name, part in zip(PARTS, self.parts, strict=True):
            if part.shape != (channels,):
                raise Error(
                    f"BatchNorm {layer!r} has {channels} channels, "
                    f"but a {name} of shape {part.shape}"
                )
        for name, part in zip(PARTS[:3], self.parts, strict=False):
            refuse(~np.isfinite(part), f"a {name} that is NaN or infinite")
        refuse(np.isnan(self.variance), "a variance that is NaN")
        refuse(self.variance < 0, "a negative variance")
        refuse(self.variance + self.epsilon == 0, "a variance and an epsilon that are both zero")

    @property
    def dead(self) -> np.ndarray:
        return self.variance <= DEAD_VARIANCE

    def repaired(self) -> Statistics:
        """Dead channels get the mean variance of the others (Sheng et al., arXiv 1803.08607)."""
        dead = self.dead
        if dead.all() or not dead.any():
            return self
        return replace(self, variance=np.where(dead, self.variance[~dead].mean(), self.variance))

    def affine(self) -> Affine:
        scale = self.gamma / np.sqrt(self.variance + self.epsilon)
        return Affine(scale, self.beta - scale * self.mean)

    def computing(self, affine: Affine) -> Statistics:
        """These statistics, with the gamma and beta that make the BatchNorm compute `affine`."""
        scale, shift = affine.scale.ravel(), affine.shift.ravel()
        gamma = scale * np.sqrt(self.variance + self.epsilon)
        return replace(self, gamma=gamma, beta=shift + scale * self.mean)

    def rounded_like(self, stored: Statistics, layer: str) -> Statistics:
        pairs = zip(self.parts, stored.parts, strict=True)
        gamma, beta, mean, variance = (rounded(new, old.dtype, layer) for new, old in pairs)
        check_underflow(gamma, self.gamma, np.arange(gamma.size), layer)
        return Statistics(gamma, beta, mean, variance, self.epsilon)


def check_epsilon(layer: str, epsilon: float) -> None:
    if not 0 <= epsilon < math.inf:
        raise Error(f"BatchNorm {layer!r} has the epsilon {epsilon:g}")
