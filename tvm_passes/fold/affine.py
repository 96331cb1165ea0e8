"""A BatchNorm at inference: `y = scale * x + shift`, per channel, in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ..errors import Error

DEAD_VARIANCE = 1e-12
ZERO_VARIANCE_POLICIES = ("keep", "repair")


def check_zero_variance(policy: str) -> None:
    if policy not in ZERO_VARIANCE_POLICIES:
        raise Error(f"zero_variance must be 'keep' or 'repair', not {policy!r}")


@dataclass(frozen=True, eq=False)
class Affine:
    scale: np.ndarray
    shift: np.ndarray

    def then(self, other: Affine) -> Affine:
        return Affine(other.scale * self.scale, other.scale * self.shift + other.shift)


@dataclass(frozen=True, eq=False)
class Statistics:
    gamma: np.ndarray
    beta: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    epsilon: float

    def check(self, layer: str) -> None:
        """Refuse statistics that would make a channel NaN or infinite for every input."""

        def refuse(bad: np.ndarray, what: str) -> None:
            if bad.any():
                raise Error(f"BatchNorm {layer!r} has {what} in channel {bad.argmax()}")

        if not 0 <= self.epsilon < math.inf:
            raise Error(f"BatchNorm {layer!r} has the epsilon {self.epsilon:g}")
        for part in ("gamma", "beta", "mean"):
            refuse(~np.isfinite(getattr(self, part)), f"a {part} that is NaN or infinite")
        refuse(np.isnan(self.variance), "a variance that is NaN")
        refuse(self.variance < 0, "a negative variance")
        refuse(self.variance + self.epsilon == 0, "a variance and an epsilon that are both zero")

    @property
    def dead(self) -> np.ndarray:
        return self.variance <= DEAD_VARIANCE

    def repaired(self) -> Statistics:
        """Dead channels get the mean variance of the others (Sheng et al., arXiv 1803.08607)."""
        if self.dead.all():
            return self
        typical = self.variance[~self.dead].mean()
        return replace(self, variance=np.where(self.dead, typical, self.variance))

    def affine(self) -> Affine:
        scale = self.gamma / np.sqrt(self.variance + self.epsilon)
        return Affine(scale, self.beta - scale * self.mean)
