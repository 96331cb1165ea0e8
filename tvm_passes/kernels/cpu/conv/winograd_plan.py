"""When Winograd's convolution pays, and how it is tiled."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, product

from ....sizes import ceil_div
from ...specs import Conv, Shape
from ..builder import LINE
from ..machine import L3_BYTES_PER_CYCLE, Machine
from ..microkernel import Tile
from . import direct_plan
from .cache_tiles import MOST_SPILL, channel_splits, shared_cycles, split_sizes, with_weights
from .transforms import MOST_ROUNDING, Transform

_PASS_CYCLES = 1.5
"""For a vector of a patch, to transform it along one axis."""
_WEIGHT_CYCLES = 1
"""For a vector of transformed weights, to make it from the taps."""
_WRITTEN_BYTES_PER_CYCLE = 32
"""How fast it then goes to L2. A narrower vector takes a whole cycle too."""
_FETCH_CYCLES = 1
"""For a vector of kept weights, to bring it to L1 for a band's first tile. If a cache line holds
more than two, their products hide the wait."""
_MOST_PRODUCTS = 160
_MAX_DEPTH = 4096
"""Input channels. With more, a band of transformed patches fits no cache."""
_LEAST_DEPTH = 32
"""With fewer channels at a time, storing the sums would take too large a share."""
_TILES_TRIED = 4
_MOST_ROUNDING = {"float32": MOST_ROUNDING, "float16": 3.0}
"""By the type of the products. In float16 only such small transforms as F(2x2, 3x3) pass."""


@dataclass(frozen=True)
class Plan:
    transforms: tuple[Transform, ...]
    tile: Tile
    """Patches by vectors of output channels."""
    band: int
    """Tiles of patches in a task."""
    part: int
    """Tiles of channels in a task."""
    cycles: float
    growth: int
    """Bytes that the weights gain by being kept transformed. With none they are kept as their taps,
    and each task transforms those that it needs, into its scratch."""
    depth: int
    """Input channels whose products are made at a time."""
    layout: str


def grid_of(conv: Conv, transforms: Sequence[Transform]) -> Shape:
    """Images, and patches along each axis. With a dilation of `d`, `d` of them interleave."""
    axes = zip(conv.window.output, conv.window.dilations, transforms, strict=True)
    return (conv.shape[0], *(d * ceil_div(n, d * t.side) for n, d, t in axes))


def _plans(
    conv: Conv, transforms: tuple[Transform, ...], in_tasks: bool, machine: Machine
) -> Iterator[Plan]:
    # Each product has a sum of its own, over the channels alone, so none is long.
    instruction = machine.instruction(replace(conv.types, summed=conv.types.input))
    lanes, size = instruction.lanes, machine.vector_bytes
    blocks_in, blocks_out = ceil_div(conv.depth, lanes), ceil_div(conv.channels, lanes)
    patches, products = math.prod(grid_of(conv, transforms)), math.prod(t.span for t in transforms)
    transforming = products * _PASS_CYCLES * (1 + sum(t.side > 1 for t in transforms))
    weight_bytes = products * conv.depth * blocks_out * size
    stored = conv.weight_bytes if in_tasks else weight_bytes
    sum_vectors = lanes // machine.lanes("float32")
    making = _WEIGHT_CYCLES + max(size / _WRITTEN_BYTES_PER_CYCLE, 1)
    fetching = _FETCH_CYCLES * (2 * size >= LINE)
    # A band leaves room for the weights, if they are small enough to stay for the next one.
    room = machine.l2_bytes * 3 // 4
    if not in_tasks and weight_bytes <= machine.l2_bytes // 2:
        room -= weight_bytes

    def layout(tile: Tile) -> str:
        sides = "x".join(str(t.side) for t in transforms)
        return "winograd, as taps" if in_tasks else f"winograd {sides}, {tile.vectors} vectors"

    def alone(tile: Tile) -> float:
        count = ceil_div(patches, tile.rows) * ceil_div(blocks_out, tile.vectors)
        return count * tile.cycles(conv.depth) * machine.penalty(layout(tile))

    tiles = Tile.every(machine, instruction, lanes, math.gcd(conv.depth, lanes))
    if machine.in_order:
        # LLVM spills here unless a register is left over from the sums, weights and inputs.
        tiles = [t for t in tiles if (t.rows + 1) * t.vectors + t.rows < machine.registers]
    if in_tasks and blocks_out > 1:
        # Each tile of channels reads the band again. With one vector, that outweighs the products.
        tiles = [tile for tile in tiles if tile.vectors > 1]
        if 2 * size == LINE:
            # Transformed weights are slow to write if a row of them ends within a cache line.
            tiles = [tile for tile in tiles if tile.vectors % 2 == 0]
    for tile in sorted(tiles, key=alone)[:_TILES_TRIED]:
        rows, columns = ceil_div(patches, tile.rows), ceil_div(blocks_out, tile.vectors)
        tile_bytes = tile.rows * products * (blocks_in + tile.vectors * sum_vectors) * size
        depth = _depth(conv, products * tile.vectors * size, machine) if in_tasks else conv.depth
        most = max(room // tile_bytes, 1)
        bands = [*islice((n for n in split_sizes(rows) if n <= most), 4 + machine.cores)]
        # One band that spills from L2 may be better than reading larger weights twice.
        may_spill = most < rows and rows * tile_bytes <= min(MOST_SPILL * machine.l2_bytes, stored)
        for band in bands + [rows] * may_spill:
            each = band * products * tile.cycles(depth) * (conv.depth // depth)
            each += band * tile.rows * tile.vectors * sum_vectors * transforming
            if band > most:
                each += band * tile_bytes / L3_BYTES_PER_CYCLE / 2
            if in_tasks:
                spills = products * depth * tile.vectors * size > machine.l2_bytes // 2
                moving = spills * 2 * size / machine.memory_bytes_per_cycle
                each += products * conv.depth * tile.vectors * (making + moving)
                each += band * tile.rows * products * tile.vectors * (conv.depth // depth - 1)
            else:
                each += products * conv.depth * tile.vectors * fetching
                if weight_bytes + band * tile_bytes > machine.l2_bytes:
                    again = 1 - 1 / ceil_div(rows, band)
                    each += again * products * conv.depth * tile.vectors * size / L3_BYTES_PER_CYCLE
            for part, tasks in channel_splits(columns, ceil_div(rows, band), machine):
                task = band * tile.rows * blocks_in * transforming + part * each
                cycles = shared_cycles(tasks, task, machine)
                cycles = with_weights(cycles, stored, ceil_div(rows, band), machine)
                cycles, growth = cycles * machine.penalty(layout(tile)), stored - conv.weight_bytes
                yield Plan(transforms, tile, band, part, cycles, growth, depth, layout(tile))


def _depth(conv: Conv, channel_bytes: int, machine: Machine) -> int:
    """The most input channels, in equal parts of whole vectors, whose transformed weights leave
    room in the cache for the band."""
    lanes = machine.lanes(conv.types.input)
    parts = [n for n in range(_LEAST_DEPTH, conv.depth + 1, lanes) if conv.depth % n == 0]
    fitting = (n for n in parts if n * channel_bytes <= machine.l2_bytes // 4)
    return max(fitting, default=min(parts, default=conv.depth))


@lru_cache(maxsize=512)
def direct_cycles(conv: Conv, machine: Machine) -> float:
    return direct_plan.best(conv, machine).plan.cycles


@lru_cache(maxsize=512)
def _faster_plans(conv: Conv, machine: Machine) -> list[Plan]:
    """The best for each transform and way to keep the weights, if it beats the direct kernel."""
    types = conv.types.widened
    if not machine.winograd or conv.quantized or types.input != "float32":
        return []
    if not machine.lanes(conv.types.input) <= conv.depth <= _MAX_DEPTH:
        return []
    if conv.groups > 1 or max(conv.window.strides) > 1 or conv.inserted_zeros:
        return []
    if not conv.constant_weights or conv.direct_sums:
        return []
    # Weights that are narrower than float32 are so in order to be small.
    ways = (False, True) if types.stored_weights == "float32" else (True,)
    plans = [
        min(_plans(conv, each, in_tasks, machine), key=lambda plan: plan.cycles)
        for each in product(*map(Transform.choices, conv.window.kernel))
        if any(t.side > 1 for t in each)
        and math.prod(t.span for t in each) <= _MOST_PRODUCTS
        and math.prod(t.rounding for t in each) <= _MOST_ROUNDING[conv.types.input]
        for in_tasks in ways
    ]
    directly = direct_cycles(conv, machine) if plans else 0
    return [plan for plan in plans if plan.cycles < directly]


def plan_for(conv: Conv, machine: Machine) -> Plan | None:
    """None where it does not apply, or gains too little on the direct kernel for what it costs."""

    def cost(plan: Plan) -> float:
        growth = 0 if plan.layout in machine.packed else plan.growth
        return plan.cycles + growth * machine.cycles_per_byte

    key = conv, replace(machine, cycles_per_byte=0)
    best = min(_faster_plans(*key), key=cost, default=None)
    return best if best and cost(best) < direct_cycles(*key) else None
