"""Which few batch sizes to compile for, and how to cut a batch of any size into them.

Both go by estimates, never by timing, so that a call gives the same bits in every process.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations

LARGEST = 32
"""Past so many rows, a layer's weights cost next to nothing for each."""
_CANDIDATES = (2, 4, 6, 8, 12, 16, 24, LARGEST)
"""An odd number of images splits unevenly among the cores."""
_MORE_SIZES = 2
"""Besides 1."""
_KERNEL_CYCLES = 5_000
"""To call a kernel, and to start and join its threads."""
_PIECE_CYCLES = 50_000
_LEAST_CYCLES = 20 * _PIECE_CYCLES
"""If rows are so cheap that the largest piece takes fewer, there are larger sizes still."""
_STEP, _MOST_ROWS = 16, 1 << 17
_WASTE = 0.15
"""The rows' worth of arithmetic that ragged tiles and uneven shares cost, whatever the batch."""


def estimated_costs(kernels: Iterable[tuple[float, float]]) -> tuple[float, ...]:
    """For a build of each size from 1 to `LARGEST`, from each kernel's cycles of arithmetic for one
    row, and its cycles to read its weights, which it does once and meanwhile."""
    kernels = list(kernels)
    fixed = _PIECE_CYCLES + _KERNEL_CYCLES * len(kernels)
    return tuple(
        round(fixed + sum(math.hypot((rows + _WASTE) * work, weights) for work, weights in kernels))
        for rows in range(1, LARGEST + 1)
    )


@lru_cache(maxsize=64)
def best_sizes(costs: tuple[float, ...]) -> tuple[int, ...]:
    """Those with which the worst batch is closest to a build for its own size.

    If a row is very cheap, as a point or a sample is, more follow for batches of thousands.
    """

    def worst_ratio(sizes: tuple[int, ...]) -> float:
        totals = (sum(costs[size - 1] for size in cut) for cut in _cuts(LARGEST, sizes, costs)[1:])
        return max(total / cost for total, cost in zip(totals, costs, strict=True))

    sizes = min(((1, *more) for more in combinations(_CANDIDATES, _MORE_SIZES)), key=worst_ratio)
    rows, row_cycles = LARGEST, (costs[-1] - costs[0]) / (LARGEST - 1)
    while rows * row_cycles < _LEAST_CYCLES and rows < _MOST_ROWS:
        sizes += (rows := rows * _STEP,)
    return sizes


@lru_cache(maxsize=1024)
def pieces(rows: int, sizes: tuple[int, ...], costs: tuple[float, ...]) -> tuple[int, ...]:
    """Sizes, the largest first, whose sum is `rows` or, if spare rows are cheaper, more."""
    cut, small = tuple[int, ...](), [size for size in sizes if size <= LARGEST]
    for size in sorted(set(sizes).difference(small), reverse=True):
        cut, rows = cut + (size,) * (rows // size), rows % size
    whole = max(rows - LARGEST, 0) // (largest := max(small))
    return cut + (largest,) * whole + _cuts(rows - whole * largest, small, costs)[-1]


def _cuts(most: int, sizes: Sequence[int], costs: Sequence[float]) -> list[tuple[int, ...]]:
    """The cheapest pieces for each number of rows from 0 to `most`."""
    best: list[tuple[float, tuple[int, ...]]] = [(0, ())]
    for rows in range(1, most + 1):
        rests = ((size, best[max(rows - size, 0)]) for size in sizes)
        best.append(min((cost + costs[size - 1], (size, *cut)) for size, (cost, cut) in rests))
    return [tuple(sorted(cut, reverse=True)) for _, cut in best]
