"""Choose the step of each channel of a tensor, and its zero point, by the error that they cause.

The error has three parts: values are rounded, values are clipped, and the readers' weights are
rounded. The last depends on the steps because a channel's step is moved into the weights that
read it. A range that is fitted to some samples clips others, so each candidate is fitted to one
half of the samples and judged on the other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from .activations import Activations
from .importance import Importance
from .layers import Layer
from .saturation import MOST_WEIGHT

TOP = 255
_HEADROOMS = [2 ** (k / 4) for k in range(-6, 13)]
_RANKS = [0, 3, 15]
_ZEROS = [2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192]
_FLOORS = [2.0**k for k in range(-10, 4)]
_WORTH_EQUALISING = 1.5
"""How many times the error one step for all channels must cause, for each to get its own."""
_CHANCE_OF_DOUBLE = 0.01
"""That a channel has a value twice its largest so far. It matters only where a sample has few
values, as after a global pool, so that the samples say little of the range."""
_LEFT_OF_WEIGHTS = 0.5
"""About how much of the error of rounded weights is left once they make up for one another."""
_TINY = 1e-15


@dataclass(frozen=True, eq=False)
class Encoding:
    """Channel `c` is stored as the bytes `round(x / steps[c]) + zero`."""

    steps: np.ndarray
    zero: int

    @property
    def scale(self) -> np.float32:
        """The one step that the tensor has, after its channels are multiplied by `gains`."""
        return np.float32(self.steps.max())

    @property
    def gains(self) -> np.ndarray:
        return self.steps.max() / self.steps

    def counts(self, x: np.ndarray) -> np.ndarray:
        """The bytes, less the zero point, of an `x` that is `[channels, ...]`."""
        steps = self.steps.astype(np.float32).reshape(-1, *[1] * (x.ndim - 1))
        return np.rint(x / steps).clip(-self.zero, TOP - self.zero)


@dataclass(frozen=True)
class _Recipe:
    """How to get an encoding from what was seen of a tensor."""

    zero: int
    rank: int = 0
    """A channel's range starts from this one of its largest values."""
    headroom: float = 1
    floor: float | None = None
    """No channel's step is so fine that its rounding costs less than this share of the mean. That
    gives room to those that matter little or were dead. None: all channels have one step."""


def choose_encoding(
    halves: Sequence[Activations], readers: Sequence[Layer], importance: Importance, bound: float
) -> Encoding:
    """`bound` is a value that the tensor is known not to pass."""
    judge, seen = _Judge(halves, readers, importance, bound), halves[0] + halves[1]
    low, high = float(seen.lows.max()), float(seen.highs.max())
    zero, others, nearby = 0, [0], [0]
    if low:
        fitting = round(TOP * low / (low + high))
        zero, *nearby = (min(max(fitting + k, 1), TOP - 1) for k in (0, -12, -4, 4, 12))
        others = _ZEROS
    options: dict[str, Sequence[Any]] = {
        "headroom": _HEADROOMS,
        "rank": _RANKS,
        "zero": (*nearby, *others),
    }
    error = cache(judge.error)
    shared = _descend(error, _Recipe(zero), options)
    # The best zero point depends much on the floor, so the two are first tried together.
    starts = (_Recipe(z, floor=floor) for z in (zero, *others[::2]) for floor in _FLOORS[2::4])
    own = _descend(error, min(starts, key=error), options | {"floor": _FLOORS})
    best = own if error(own) * _WORTH_EQUALISING < error(shared) else shared
    return judge.encoding(best, seen)


def _descend(
    error: Callable[[_Recipe], float], best: _Recipe, options: Mapping[str, Sequence[Any]]
) -> _Recipe:
    """Change one field at a time, while that helps."""
    while True:
        start = best
        for name, values in options.items():
            best = min((best, *(replace(best, **{name: v}) for v in values)), key=error)
        if best is start:
            return best


class _Judge:
    def __init__(
        self,
        halves: Sequence[Activations],
        readers: Sequence[Layer],
        importance: Importance,
        bound: float,
    ) -> None:
        self.bound, (a, b) = bound, halves
        self.trials = [(a, b), (b, a)] if a.count and b.count else [(a + b, a + b)]
        self.variances = (a + b).variances
        self.costs = importance.of(readers[0].site.tensor, len(self.variances))
        self.costs = self.costs + _TINY * self.costs.max()
        self.readers = [
            (np.abs(layer.weights).max(3), importance.of_outputs(layer) * layer.weights.shape[3])
            for layer in readers
        ]

    def encoding(self, recipe: _Recipe, seen: Activations) -> Encoding:
        highs, lows, zero = seen.highs, seen.lows, recipe.zero
        if recipe.floor is None:
            highs, lows = (
                np.sort(x[:, : recipe.rank + 1].reshape(1, -1))[:, ::-1] for x in (highs, lows)
            )
        needed = np.maximum(
            highs[:, recipe.rank] / (TOP - zero), lows[:, recipe.rank] / max(zero, 1)
        )
        steps = np.broadcast_to(needed.astype(np.float64) * recipe.headroom, self.costs.shape)
        if recipe.floor is not None:
            cheap = np.sqrt(recipe.floor * np.mean(self.costs * steps**2) / self.costs)
            steps = np.maximum(steps, np.minimum(cheap, steps.max()))
        if not steps.max() > _TINY:
            steps = np.full(steps.shape, 1 / TOP)
        return Encoding(np.minimum(np.maximum(steps, _TINY), self.bound / (TOP - zero)), zero)

    def error(self, recipe: _Recipe) -> float:
        encodings = [self.encoding(recipe, fitted) for fitted, _ in self.trials]
        pairs = zip(encodings, self.trials, strict=True)
        of_values = np.mean(
            [self.costs @ _errors(encoding, seen, self.bound) for encoding, (_, seen) in pairs]
        )
        return float(of_values + self._of_weights(encodings[0].steps) * _LEFT_OF_WEIGHTS)

    def _of_weights(self, steps: np.ndarray) -> float:
        total = 0.0
        for largest, costs in self.readers:
            by_group = len(largest), 1, -1
            live = np.where(self.variances > 0, steps, 0).astype(np.float32).reshape(by_group)
            weight_steps = (largest * live).max(2).astype(np.float64) / MOST_WEIGHT
            counts = (self.variances / steps**2).reshape(by_group).sum(2)
            total += float((costs * weight_steps**2 / 12 * counts).sum())
        return total


def _errors(encoding: Encoding, seen: Activations, bound: float) -> np.ndarray:
    """The mean squared error of each channel. A value under half a step is simply lost."""
    steps, zero = encoding.steps, encoding.zero
    total = np.minimum(seen.nonzero * steps**2 / 12, seen.squares)
    for tail, top in (seen.highs, TOP - zero), (seen.lows, zero):
        ends = steps * top
        clipped = tail[:, 0] > ends
        over = np.maximum(tail[clipped] - ends[clipped, None], 0)
        # Values beyond the kept tail are clipped too, if its last one is.
        total[clipped] += (over**2).sum(1) + seen.nonzero[clipped] * over[:, -1] ** 2
        total += _CHANCE_OF_DOUBLE * ((2 * tail[:, 0]).clip(max=bound) - ends).clip(0) ** 2
    return total / seen.count
