"""Cutting a convolution's output into cache tiles: parts whose input stays in a core's cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from ...._tvm import Expr
from ....sizes import ceil_div, power_of_two
from ...specs import Shape
from ...tir.indexing import tile_start
from ..builder import CpuBuilder
from ..machine import Machine

MOST_SPILL = 2
"""How many times the size of L2 an input may be, if it is taken whole to read the weights once."""


def split_sizes(extent: int) -> Iterator[int]:
    """Sizes of equal parts, from the whole down to 1. Past 32 parts, most counts are left out."""
    count, last = 1, 0
    while last != 1:
        if (size := ceil_div(extent, count)) != last:
            yield (last := size)
        count += power_of_two(count // 16)


def cache_tiles(
    spatial: Shape, run: int, fits: Callable[[Shape], bool], machine: Machine
) -> list[Shape]:
    """The largest that fit, and smaller ones for more cores, in whole `run`s of a row."""
    *outer, width = spatial
    widths = [min(n * run, width) for n in split_sizes(ceil_div(width, run))]
    heights = [
        (*[1] * axis, size, *outer[axis + 1 :])
        for axis, extent in enumerate(outer)
        for size in split_sizes(extent)
    ]
    cuts = [[(*each, w) for each in heights] for w in widths[:4] + widths[7::8]]
    cuts.append([(*[1] * len(outer), w) for w in widths])
    found = [size for each in cuts for size in islice(filter(fits, each), 4 + 2 * machine.cores)]
    return found or cuts[-1][-1:]


def grid_of(spatial: Shape, cache_tile: Shape) -> Shape:
    return tuple(map(ceil_div, spatial, cache_tile))


def corner_of(
    code: CpuBuilder, spatial: Shape, cache_tile: Shape, at: Sequence[Expr]
) -> list[Expr]:
    """The last cache tile along an axis overlaps the one before it."""
    return [code.number(tile_start(*each)) for each in zip(at, cache_tile, spatial, strict=True)]


def shared_cycles(tasks: int, cycles: float, machine: Machine) -> float:
    """The cost of equal tasks. A core left idle counts half, since a run may not use them all."""
    return cycles * (tasks + ceil_div(tasks, machine.cores) * machine.cores) / 2


def with_weights(cycles: float, weight_bytes: float, passes: int, machine: Machine) -> float:
    """Weights come from memory during the first of the `passes` over them, while the products are
    made, though never quite for free."""
    first = cycles / passes if machine.has_l3 else cycles
    return cycles - first + math.hypot(first, weight_bytes / machine.memory_bytes_per_cycle)


def channel_splits(tiles: int, tasks: int, machine: Machine) -> Iterator[tuple[int, int]]:
    """Ways to split `tasks` further by channel tiles: the tiles to a task, and the task count."""
    for part in split_sizes(tiles):
        yield part, (count := tasks * ceil_div(tiles, part))
        if count >= 4 * machine.cores or count % machine.cores == 0:
            return
