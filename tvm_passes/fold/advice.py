"""The report's warnings: what a fold does to per-tensor quantization."""

from collections.abc import Iterator

import numpy as np

from .graph import Node
from .scale_shifts import ScaleShift
from .weights import Weights

_HARMFUL_SPREAD = 16
"""Widest channel over median one. At this ratio the median is left with 4 of int8's 8 bits."""
_NOTABLE_GROWTH = 4


def is_repaired(norm: ScaleShift, zero_variance: str) -> bool:
    channels = norm.statistics.variance.size if norm.statistics else 0
    return zero_variance == "repair" and 0 < len(norm.dead) < channels


def dead_channels(norm: ScaleShift, zero_variance: str) -> Iterator[str]:
    if not norm.dead or not norm.statistics:
        return
    channels = norm.statistics.variance.size
    if len(norm.dead) == channels:
        advice = "every channel is dead, so there is no live channel to repair them with"
    elif is_repaired(norm, zero_variance):
        advice = "these dead channels were repaired, which can change results"
    else:
        advice = "the large scales of dead channels hurt per-tensor quantization; see zero_variance"
    yield f"{norm.node} has zero variance in {len(norm.dead)} of {channels} channels: {advice}"


def _spread(weights: Weights) -> float:
    """The range of the widest channel, over that of the median one. Empty ones do not count."""
    ranges = np.sort(weights.ranges())
    ranges = ranges[ranges > 0]
    return float(ranges[-1] / ranges[(len(ranges) - 1) // 2]) if len(ranges) else 1


def weight_range(layer: Node, old: Weights, new: Weights) -> Iterator[str]:
    if old.is_norm or (now := _spread(new)) < _HARMFUL_SPREAD:
        return
    if now >= _NOTABLE_GROWTH * (before := _spread(old)):
        yield (
            f"the widest channel of {layer} now has {now:.0f} times the weight range of the median "
            f"one, up from {before:.1f}: per-tensor quantization will suffer, so quantize it per "
            "channel"
        )
