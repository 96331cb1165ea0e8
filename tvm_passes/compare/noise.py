"""Whether the outputs of a quantized model are right.

One rounding that falls the other way grows through a deep network, so two right results differ
about as much as either differs from the float32 model. A result is therefore judged by its *noise*:
its distance from that model, over the distance of the same graph run node by node. 1 is exact.
"""

import math
from collections.abc import Sequence

import numpy as np

from .accuracy import relative_error, widened
from .peers import Engine, Inputs

MOST_NOISE = 1.25
_ROUNDING = 1e-4
"""Of the largest output. An error under it is float32's own."""
_TRIES = 16
_NUDGE = 1e-3
"""The share of its value by which a float is moved, and the share of bytes that move by one."""


def _distance(x: np.ndarray, unrounded: np.ndarray) -> float:
    if x.shape != unrounded.shape:
        return math.nan
    is_finite = np.isfinite(unrounded)
    return float(np.linalg.norm(x[is_finite].astype(np.float64) - unrounded[is_finite]))


def _ratio(ours: float, theirs: float) -> float:
    return ours / theirs if 0 < theirs < math.inf and ours < math.inf else math.inf


def noise(got: np.ndarray, want: np.ndarray, unrounded: np.ndarray) -> float:
    """`want` is the result node by node."""
    got, want = widened(got), widened(want)
    if (error := relative_error(got, want)) <= _ROUNDING * (got.dtype.kind == "f"):
        return 1.0
    return (
        _ratio(_distance(got, unrounded), _distance(want, unrounded)) if error < math.inf else error
    )


def spread(node_by_node: Engine, unrounded: Engine, inputs: Inputs) -> list[float]:
    """For each output, the most noise that a right result is seen to have, on nearly these inputs.

    A classifier's error lies in a few directions, so that one run's noise is from 0.6 to 1.5.
    """
    rng = np.random.default_rng(0)

    def nudged(x: np.ndarray) -> np.ndarray:
        if "float" in x.dtype.name:
            return (x * rng.normal(1, _NUDGE, x.shape)).astype(x.dtype)
        return x ^ (rng.random(x.shape) < _NUDGE) if x.dtype.name.endswith("int8") else x

    def distances(given: Inputs) -> Sequence[float]:
        return [*map(_distance, node_by_node(given), unrounded(given))]

    others = [distances({name: nudged(x) for name, x in inputs.items()}) for _ in range(_TRIES)]
    return [
        max((ratio for other in each if (ratio := _ratio(other, each[0])) < math.inf), default=1)
        for each in zip(distances(inputs), *others, strict=True)
    ]
