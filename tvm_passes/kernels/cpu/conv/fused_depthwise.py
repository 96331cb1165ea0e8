"""A convolution and the depthwise one after it, with the wide tensor between them never stored.

A task makes some rows of a few blocks of that tensor in its cache, and filters them at once.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from ....sizes import ceil_div
from ...kernel import Kernel
from ...specs import Array, Conv, FusedLayers, Shape, Source
from .. import quantized
from ..builder import CpuBuilder
from ..machine import L3_BYTES_PER_CYCLE, Machine
from ..microkernel import Tile
from . import depthwise, direct
from .cache_tiles import channel_splits, corner_of, shared_cycles, split_sizes
from .depthwise import Depthwise
from .direct_plan import Direct, Plan
from .regions import Region
from .winograd_plan import plan_for

_CALL_CYCLES = 5000
"""The cost of calling a second kernel, with starting and joining its threads."""
_L3_SHARE = 4
"""A tensor of more than so many times a core's own cache goes to memory and back."""


class _Layers:
    def __init__(self, first: Conv, second: Conv, machine: Machine) -> None:
        self.machine, self.images = machine, first.shape[0]
        if second.quantized:
            # What lies between them is rounded, but is never narrowed to bytes.
            dtype = quantized.one_term(second, machine).multiplied[0]
            first = replace(first, epilogue=first.epilogue.less(second.zero, dtype))
            second = replace(second, quantized=replace(second.quantized, zero=0))
        self.first = Direct(first, machine)
        self.between = self.first.output
        self.second = Depthwise(replace(second, source=Source.of(self.between)), machine)

    def first_cache_tile(self, cache_tile: Shape) -> Shape:
        reach = self.second.reach(cache_tile)
        return (math.prod(reach),) if self.first.is_flat else reach

    def scratch(self, tile: Tile, cache_tile: Shape) -> Array:
        return replace(self.between, shape=(1, tile.width, *self.second.reach(cache_tile)))

    def plans(self) -> Iterator[Plan]:
        """Each cache tile is whole rows of the second's output."""
        first, second, (height, *rest) = self.first, self.second, self.second.spatial

        def room(inner: Shape) -> int:
            return self.machine.l2_bytes * 5 // 8 - first.footprint(inner).bytes

        for rows in split_sizes(height):
            cache_tile, count = (rows, *rest), self.images * ceil_div(height, rows)
            if cache_tile[-1] < second.run or count > 64 * self.machine.cores * self.images:
                return
            inner = self.first_cache_tile(cache_tile)
            fitting = (t for t in first.tiles() if self.scratch(t, cache_tile).bytes <= room(inner))
            for tile in first.best_tiles(inner, fitting):
                each = first.cache_tile_cycles(tile, inner)
                each += tile.vectors * second.cache_tile_cycles(cache_tile)
                for part, tasks in channel_splits(first.channel_tiles(tile), count, self.machine):
                    task = first.read_cycles(inner) + part * each
                    cycles = shared_cycles(tasks, task, self.machine)
                    yield Plan(tile, cache_tile, part, first.with_weights(cycles, tile, count))

    def plan(self) -> Plan | None:
        """None unless it beats two kernels, though it computes twice the rows that tiles share."""
        first, second, between = self.first, self.second, self.between
        if plan_for(first.conv, self.machine):
            return None
        tasks, each = self.images * between.blocks, second.cache_tile_cycles(second.spatial)
        apart = first.plan.cycles + tasks * each + _CALL_CYCLES
        is_huge = between.bytes > _L3_SHARE * self.machine.l2_bytes
        speed = self.machine.memory_bytes_per_cycle if is_huge else L3_BYTES_PER_CYCLE
        apart += 2 * between.bytes / speed
        plans = (plan for plan in self.plans() if plan.cycles < apart)
        return min(plans, key=lambda plan: plan.cycles, default=None)


def kernel(spec: FusedLayers, machine: Machine) -> Kernel | None:
    if not isinstance(spec.second, Conv):
        return None
    layers = _Layers(spec.first, spec.second, machine)
    if not (plan := layers.plan()):
        return None
    code, first, second = CpuBuilder(machine), layers.first, layers.second
    tile, cache_tile, tiles = plan.tile, plan.cache_tile, first.channel_tiles(plan.tile)
    making = direct.Loops(code, first, tile, layers.first_cache_tile(cache_tile))
    filtering = depthwise.Loops(code, second, cache_tile)
    tasks = (layers.images, ceil_div(second.spatial[0], cache_tile[0]), ceil_div(tiles, plan.part))
    with code.grid(tasks, int(plan.cycles)) as (image, strip, part):
        corner = corner_of(code, second.spatial, cache_tile, (strip, *[0] * len(cache_tile[1:])))
        origin = second.origin(code, corner, cache_tile)
        start = [origin[0] * math.prod(layers.between.shape[3:])] if first.is_flat else origin
        x, scratch = making.input(image, start), code.scratch(layers.scratch(tile, cache_tile))
        with code.loop(code.share(tiles, plan.part, part)) as c:
            channels = part * plan.part + c
            between = Region(scratch, (image, channels * tile.vectors, *origin))
            making.compute(x, between, image, start, channels)
            with code.loop(code.share(layers.between.blocks, tile.vectors, channels)) as j:
                block = channels * tile.vectors + j
                filtering.compute(between, image, block, corner)
    packings, layout = (making.packing, second.packing), first.layout(tile)
    return code.kernel("conv_depthwise", second.output, *packings, **vars(plan), layout=layout)
