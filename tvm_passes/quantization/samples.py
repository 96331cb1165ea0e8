"""The user's samples: checked, thinned to a fixed number, and kept on disk between passes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from ..files import temporary_folder
from ..signature import Signature

MOST_KEPT = 320
_HELD_OUT = 5
"""One sample in this many."""


@dataclass(frozen=True)
class Sample:
    number: int
    """Its place among the user's, from 0."""
    path: Path
    names: tuple[str, ...]

    def load(self) -> dict[str, np.ndarray]:
        with np.load(self.path) as arrays:
            return dict(zip(self.names, arrays.values(), strict=True))


@dataclass(frozen=True)
class Samples:
    given: int
    calibration: Sequence[Sample]
    held_out: Sequence[Sample]
    """Empty if there is only one sample."""


@contextmanager
def stored(samples: Iterable[Mapping[str, Any]], signature: Signature) -> Iterator[Samples]:
    """Keeps a seeded random choice, in a random order, since users' samples are often sorted."""
    if not isinstance(samples, Iterable) or isinstance(samples, Mapping | str):
        raise Error(f"samples must be an iterable of dicts, not a {type(samples).__name__}")
    rng, names = np.random.default_rng(0), tuple(port.name for port in signature.inputs)
    kept: list[Sample] = []
    with temporary_folder() as folder:
        number = -1
        for number, sample in enumerate(samples):
            arrays = _checked(sample, number, signature)
            slot = number if number < MOST_KEPT else int(rng.integers(number + 1))
            if slot < MOST_KEPT:
                np.savez(path := folder / f"{slot}.npz", *arrays)
                kept[slot : slot + 1] = [Sample(number, path, names)]
        if not kept:
            raise Error("there are no samples to calibrate on")
        kept = [kept[i] for i in rng.permutation(len(kept))]
        held_out = min(max(len(kept) // _HELD_OUT, 1), len(kept) - 1)
        yield Samples(number + 1, kept[held_out:], kept[:held_out])


def _checked(sample: Mapping[str, Any], number: int, signature: Signature) -> list[np.ndarray]:
    try:
        arrays = [x if isinstance(x, np.ndarray) else x.numpy() for x in signature.arrays(sample)]
    except Error as error:
        raise Error(f"sample {number}: {error}") from None
    for port, x in zip(signature.inputs, arrays, strict=True):
        if not np.isfinite(x).all():
            what = "NaN" if np.isnan(x).any() else "an infinity"
            raise Error(f"sample {number}: input {port.name!r} holds {what}")
        if not x.size and not port.is_fixed:
            raise Error(f"sample {number}: input {port.name!r} is empty, of the shape {x.shape}")
    return arrays
