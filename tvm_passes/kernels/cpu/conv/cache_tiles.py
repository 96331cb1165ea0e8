"""Cutting a convolution's output into boxes, each of whose input stays in a core's cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from ...._tvm import Expr
from ....sizes import ceil_div, power_of_two
from ...specs.array import Shape
from ...tir.indexing import tile_start
from ..builder import VectorCode
from ..machine import Machine


def part_sizes(extent: int) -> Iterator[int]:
    """Sizes of equal parts, from the whole down to 1. Past 32 parts, most counts are left out."""
    count, last = 1, 0
    while last != 1:
        if (size := ceil_div(extent, count)) != last:
            yield (last := size)
        count += power_of_two(count // 16)


def boxes(plane: Shape, run: int, fits: Callable[[Shape], bool], machine: Machine) -> list[Shape]:
    """The largest that fit, and enough smaller ones to suit the cores. A row is cut into runs."""
    *outer, width = plane
    widths = [min(n * run, width) for n in part_sizes(ceil_div(width, run))]
    heights = [
        (*[1] * axis, size, *outer[axis + 1 :])
        for axis, extent in enumerate(outer)
        for size in part_sizes(extent)
    ]
    cuts = [[(*each, w) for each in heights] for w in widths[:4] + widths[7::8]]
    cuts.append([(*[1] * len(outer), w) for w in widths])
    found = [box for each in cuts for box in islice(filter(fits, each), 4 + 2 * machine.cores)]
    return found or cuts[-1][-1:]


def grid_of(plane: Shape, box: Shape) -> Shape:
    return tuple(map(ceil_div, plane, box))


def corner_of(code: VectorCode, plane: Shape, box: Shape, at: Sequence[Expr]) -> list[Expr]:
    """The last box along an axis overlaps the one before it."""
    return [code.number(tile_start(*each)) for each in zip(at, box, plane, strict=True)]


def shared_cycles(tasks: int, cycles: float, machine: Machine) -> float:
    """The work of equal tasks. Cores that they leave idle count half, as not all may be used."""
    return cycles * (tasks + ceil_div(tasks, machine.cores) * machine.cores) / 2


def parts(tiles: int, tasks: int, machine: Machine) -> Iterator[tuple[int, int]]:
    """Ways to share out tiles of channels among copies of `tasks`: tiles in each, and all tasks."""
    for part in part_sizes(tiles):
        yield part, (count := tasks * ceil_div(tiles, part))
        if count >= 4 * machine.cores or count % machine.cores == 0:
            return
