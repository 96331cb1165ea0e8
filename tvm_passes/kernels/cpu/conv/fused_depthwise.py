"""A convolution and the depthwise one after it, with the wide tensor between them never stored.

A task makes some rows of a few blocks of that tensor in its cache, and filters them at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ....sizes import ceil_div
from ...kernel import Kernel
from ...specs.array import Array, Shape
from ...specs.conv import Conv
from ...specs.fused import Pair
from ...specs.source import Source
from ..builder import VectorCode
from ..machine import L3_BYTES_PER_CYCLE, Machine
from ..microkernel import Tile
from . import depthwise, direct
from .cache_tiles import corner_of, part_sizes, parts, shared_cycles
from .depthwise import Depthwise
from .direct_plan import Direct, Plan
from .regions import Region
from .winograd_plan import plan_for

_CALL_CYCLES = 5000
"""To call another kernel, and for its threads to start and to meet."""
_L3_SHARE = 4
"""A tensor of more than so many times a core's own cache goes to memory and back."""


class _Pair:
    def __init__(self, first: Conv, second: Conv, machine: Machine) -> None:
        self.machine, self.images = machine, first.shape[0]
        self.first = Direct(first, machine)
        self.between = self.first.output
        self.second = Depthwise(replace(second, source=Source.of(self.between)), machine)

    def first_box(self, box: Shape) -> Shape:
        reach = self.second.reach(box)
        return (math.prod(reach),) if self.first.is_flat else reach

    def scratch(self, tile: Tile, box: Shape) -> Array:
        return self.between.like((1, tile.width, *self.second.reach(box)), self.between.dtype)

    def plans(self) -> Iterator[Plan]:
        """Each box is whole rows of the second's output."""
        first, second, (height, *rest) = self.first, self.second, self.second.plane

        def room(inner: Shape) -> int:
            return self.machine.l2_bytes * 5 // 8 - first.band(inner).bytes

        for rows in part_sizes(height):
            box, count = (rows, *rest), self.images * ceil_div(height, rows)
            if box[-1] < second.run or count > 64 * self.machine.cores * self.images:
                return
            inner = self.first_box(box)
            fitting = (t for t in first.tiles() if self.scratch(t, box).bytes <= room(inner))
            for tile in first.best_tiles(inner, fitting):
                each = first.box_cycles(tile, inner) + tile.vectors * second.box_cycles(box)
                for part, tasks in parts(first.channel_tiles(tile), count, self.machine):
                    task = first.read_cycles(inner) + part * each
                    yield Plan(tile, box, part, shared_cycles(tasks, task, self.machine))

    def plan(self) -> Plan | None:
        """None unless it beats the two kernels, though it makes the rows between boxes twice."""
        first, second, between = self.first, self.second, self.between
        if plan_for(first.conv, self.machine):
            return None
        tasks, each = self.images * between.blocks, second.box_cycles(second.plane)
        apart = first.plan.cycles + tasks * each + _CALL_CYCLES
        is_huge = between.bytes > _L3_SHARE * self.machine.l2_bytes
        speed = self.machine.memory_bytes_per_cycle if is_huge else L3_BYTES_PER_CYCLE
        apart += 2 * between.bytes / speed
        plans = (plan for plan in self.plans() if plan.cycles < apart)
        return min(plans, key=lambda plan: plan.cycles, default=None)


def kernel(spec: Pair, machine: Machine) -> Kernel | None:
    if not isinstance(spec.second, Conv):
        return None
    pair = _Pair(spec.first, spec.second, machine)
    if not (plan := pair.plan()):
        return None
    code, first, second = VectorCode(machine), pair.first, pair.second
    tile, box, tiles = plan.tile, plan.box, first.channel_tiles(plan.tile)
    making = direct.Loops(code, first, tile, pair.first_box(box))
    filtering = depthwise.Loops(code, second, box)
    tasks = (pair.images, ceil_div(second.plane[0], box[0]), ceil_div(tiles, plan.part))
    with code.grid(tasks, int(plan.cycles)) as (image, band, part):
        corner = corner_of(code, second.plane, box, (band, *[0] * len(box[1:])))
        origin = second.origin(code, corner, box)
        start = [origin[0] * math.prod(pair.between.shape[3:])] if first.is_flat else origin
        x, scratch = making.input(image, start), code.scratch(pair.scratch(tile, box))
        with code.loop(code.share(tiles, plan.part, part)) as c:
            channels = part * plan.part + c
            between = Region(scratch, (image, channels * tile.vectors, *origin))
            making.compute(x, between, image, start, channels)
            with code.loop(code.share(pair.between.blocks, tile.vectors, channels)) as j:
                block = channels * tile.vectors + j
                filtering.compute(between, image, block, corner)
    return code.kernel(
        "conv_depthwise", second.output, making.packing, second.packing, **vars(plan)
    )
