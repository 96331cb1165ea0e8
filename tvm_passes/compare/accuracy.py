"""Whether our outputs agree with a reference's."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..signature import Input

_TOLERANCES = {"bfloat16": 8e-2, "float16": 1e-2, "float32": 1e-4, "float64": 1e-9}
_NOISE_FACTOR = 10
"""An error within this factor of the reference's own `noise` proves nothing."""

Verdict = Literal["matches", "differs", "cannot tell"]


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    tolerance: float
    noise: float
    """The reference's error against its own unoptimised run. Infinite if nothing is finite."""

    @property
    def verdict(self) -> Verdict:
        if self.noise > self.tolerance or self.tolerance < self.error < _NOISE_FACTOR * self.noise:
            return "cannot tell"
        return "matches" if self.error <= self.tolerance else "differs"


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    """The largest difference over the largest finite `want`. NaN and infinities must coincide."""
    if got.shape != want.shape or got.dtype != want.dtype:
        return math.inf
    differ = ~((got == want) | ((got != got) & (want != want)))
    if not differ.any():
        return 0.0
    got, want = got.astype(np.float64), want.astype(np.float64)
    if not (np.isfinite(got[differ]).all() and np.isfinite(want[differ]).all()):
        return math.inf
    # Integers beyond 2**53 can differ and still convert to the same float.
    error = np.abs(got[differ] - want[differ]).max() / (np.abs(want[np.isfinite(want)]).max() or 1)
    return float(max(error, np.finfo(np.float64).tiny))


def widened(x: np.ndarray) -> np.ndarray:
    return x.astype("float32") if x.dtype.name.endswith("float16") else x


def compare(
    names: Sequence[str],
    ours: Sequence[np.ndarray],
    reference: Sequence[np.ndarray],
    unoptimised: Sequence[np.ndarray],
    narrow_dtypes: Collection[str] = (),
    tolerance: float | None = None,
) -> list[Comparison]:
    """The model computes in `narrow_dtypes` where the reference has float32, so that no output of
    floats is held to more than their precision."""
    comparisons = []
    for name, got, want, plain in zip(names, ours, reference, unoptimised, strict=True):
        saturated = want.size and not np.isfinite(want).any()
        noise = math.inf if saturated else relative_error(plain, want)
        dtypes = (got.dtype.name, *narrow_dtypes) if got.dtype.name in _TOLERANCES else ()
        limit = max(map(_TOLERANCES.__getitem__, dtypes), default=0.0)
        allowed = limit if tolerance is None else tolerance
        error = relative_error(widened(got) if narrow_dtypes else got, want)
        comparisons.append(Comparison(name, error, allowed, noise))
    return comparisons


def seeded(port: Input, rng: np.random.Generator) -> np.ndarray:
    """Gaussian noise; bytes for an 8-bit image; and otherwise 0 or 1, which suits any index."""
    shape = port.guess()
    if "float" in port.dtype:
        return np.asarray(rng.standard_normal(shape), port.dtype)
    end = 256 if port.dtype.endswith("int8") else 2
    return np.asarray(rng.integers(end, size=shape)).astype(port.dtype)
