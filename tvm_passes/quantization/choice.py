"""Choose the layers that stay in float32: those that cost most accuracy for the work they save."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from .layers import Layer
from .report import POOR_DB

_LEAST_PRICE = 0.002
"""A float layer also moves four times the bytes, however few its multiplies."""


@dataclass(frozen=True)
class _Goal:
    snr: float
    """In dB."""
    multiplies: float = math.inf
    """The most that may be in float32, as a share of all. So too for the weights."""
    weights: float = math.inf
    least_gain: float = 0
    """The share of the noise that a layer must cause, to be worth leaving."""


_DEFAULT = _Goal(30, multiplies=0.09, weights=0.05, least_gain=0.02)
_IF_POOR = replace(_DEFAULT, multiplies=0.24)
"""For a model that would be poor if it were wholly in int8."""


def choose_int8(
    costs: Mapping[Layer, float],
    multiplies: Mapping[Layer, int],
    noise_of: Callable[[Collection[Layer]], float],
    min_snr: float | None,
) -> set[Layer]:
    """`costs` has the outputs' noise with each layer alone in int8, and `noise_of` measures it for
    any set of layers. A noise is the power of the error over that of the signal."""
    work, size = max(sum(multiplies.values()), 1), sum(layer.weights.size for layer in costs)

    def price(layer: Layer) -> float:
        return multiplies[layer] / work + layer.weights.size / size + _LEAST_PRICE

    int8, noise = sorted(costs, key=lambda layer: -costs[layer] / price(layer)), noise_of(costs)
    default = _IF_POOR if noise > _noise(POOR_DB) else _DEFAULT
    goal = default if min_snr is None else _Goal(min_snr)
    spare_work, spare_size = goal.multiplies * work, goal.weights * size
    # The layers' noises add up only roughly, so the choice is measured, and continued if need be.
    while noise > _noise(goal.snr):
        total, before = sum(costs[layer] for layer in int8), list(int8)
        wanted = total * _noise(goal.snr) / noise
        for layer in before:
            fits = multiplies[layer] <= spare_work and layer.weights.size <= spare_size
            if fits and total > wanted and costs[layer] >= goal.least_gain * total:
                int8.remove(layer)
                total -= costs[layer]
                spare_work -= multiplies[layer]
                spare_size -= layer.weights.size
        if int8 == before:
            break
        noise = noise_of(int8)
    return set(int8)


def _noise(snr: float) -> float:
    return 10 ** (-snr / 10)
