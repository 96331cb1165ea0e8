"""When Winograd's convolution in integers pays, and how it is tiled."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ....sizes import ceil_div
from ...instruction import Instruction
from ...specs import Conv, Shape
from ..machine import Machine
from ..microkernel import Tile
from . import direct_plan
from .cache_tiles import cache_tiles, channel_splits, grid_of, shared_cycles, with_weights
from .integer_transforms import IntegerTransform, is_exact

_INPUT_CYCLES = 3.0
_WEIGHT_CYCLES = 2.0
_OUTPUT_CYCLES = 2.0
"""To transform a vector of a patch, along all the axes."""
_MOST_PRODUCTS = 108
_TILES_TRIED = 3


@dataclass(frozen=True)
class Plan:
    transforms: tuple[IntegerTransform, ...]
    tile: Tile
    """Patches by vectors of output channels."""
    cache_tile: Shape
    """In patches."""
    chunk: int
    """Blocks of input channels whose weights are transformed at a time."""
    part: int
    """Tiles of channels in a task."""
    cycles: float
    layout: str


def patches_of(conv: Conv, transforms: tuple[IntegerTransform, ...]) -> Shape:
    return tuple(ceil_div(n, t.side) for n, t in zip(conv.window.output, transforms, strict=True))


def _plans(
    conv: Conv, transforms: tuple[IntegerTransform, ...], op: Instruction, machine: Machine
) -> Iterator[Plan]:
    size, wide, grid = machine.vector_bytes, machine.lanes("int16"), patches_of(conv, transforms)
    blocks, vectors = ceil_div(conv.depth, wide), ceil_div(conv.channels, op.lanes)
    products = math.prod(t.span for t in transforms)

    def fits(cache_tile: Shape) -> bool:
        return math.prod(cache_tile) * products * (blocks + 2) * size <= machine.l2_bytes * 3 // 4

    def layout(tile: Tile) -> str:
        return f"integer winograd {[t.side for t in transforms]}, {tile.vectors} vectors"

    for cache_tile in cache_tiles(grid, 1, fits, machine):
        patches, count = math.prod(cache_tile), conv.shape[0] * math.prod(grid_of(grid, cache_tile))

        def alone(tile: Tile, patches: int = patches) -> float:
            tiles = ceil_div(patches, tile.rows) * ceil_div(vectors, tile.vectors)
            return tiles * tile.cycles(min(conv.depth, 4 * wide)) * machine.penalty(layout(tile))

        for tile in sorted(Tile.every(machine, op, op.lanes), key=alone)[:_TILES_TRIED]:
            most = max(machine.l2_bytes // 3 // (products * tile.width * size), 1)
            chunk = max(n for n in range(1, most + 1) if blocks % n == 0)
            each = ceil_div(patches, tile.rows) * blocks // chunk * tile.cycles(chunk * wide)
            each += blocks * tile.width * _WEIGHT_CYCLES + patches * tile.vectors * _OUTPUT_CYCLES
            for part, tasks in channel_splits(ceil_div(vectors, tile.vectors), count, machine):
                task = products * (patches * blocks * _INPUT_CYCLES + part * each)
                cycles = shared_cycles(tasks, task, machine)
                cycles = with_weights(cycles, conv.weight_bytes, count, machine)
                cycles *= machine.penalty(layout(tile))
                yield Plan(transforms, tile, cache_tile, chunk, part, cycles, layout(tile))


def plan_for(conv: Conv, machine: Machine) -> Plan | None:
    """None where it does not apply, or is no faster than the direct kernel."""
    rows = [row for row in machine.instructions if row.multiplied == ("int16", "int16")]
    if not conv.quantized or not rows or conv.groups > 1 or conv.inserted_zeros:
        return None
    if max(*conv.window.strides, *conv.window.dilations) > 1:
        return None
    op = min(rows, key=lambda row: row.cycles / row.terms)
    plans = [
        plan
        for each in product(*map(IntegerTransform.choices, conv.window.kernel))
        if any(t.side > 1 for t in each)
        and math.prod(t.span for t in each) <= _MOST_PRODUCTS
        and is_exact(conv, each)
        for plan in _plans(conv, each, op, machine)
    ]
    best = min(plans, key=lambda plan: plan.cycles, default=None)
    return best if best and best.cycles < direct_plan.best(conv, machine).plan.cycles else None
