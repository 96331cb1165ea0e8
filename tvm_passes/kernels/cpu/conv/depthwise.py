"""Convolutions in which each lane has input channels of its own. Any grouping is right.

A run of one output row is held in registers. The input is read where it lies: taps in the padding
are left out, which for the runs at the ends of a row is settled at compile time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from ...._tvm import Expr, index, tir
from ....sizes import ceil_div
from ...kernel import Kernel
from ...packing import Packing
from ...specs.array import Array, Shape
from ...specs.conv import Conv
from ...tir.builder import Memory, Vector
from ...tir.formulas import Output
from ...tir.indexing import Lane, Point, clamped, tile_start
from ..builder import VectorCode
from ..machine import Machine
from ..microkernel import Sums, Tile
from ..tasks import keeps_cores_busy
from .cache_tiles import boxes, corner_of, grid_of, shared_cycles
from .direct_plan import Plan
from .regions import Region, staged

_RUN = 8
"""Independent sums that keep both vector units busy."""
_UNROLLED_TAPS = 7
"""The taps of a longer row are a loop."""
_STRANGE_CYCLES = 4
"""Convolutions give each core a part of the plane. One that takes channels instead waits so long
for a vector from another core's cache."""


class Depthwise:
    """The geometry of such a convolution."""

    def __init__(self, conv: Conv, machine: Machine) -> None:
        self.conv, self.window, self.plane = conv, conv.window, conv.window.output
        instruction = machine.instruction(conv.types)
        self.lanes = conv.source.block if conv.source.block > 1 else instruction.lanes
        self.output = Array(conv.shape, conv.epilogue.dtype, self.lanes)
        self.run = ceil_div(self.plane[-1], ceil_div(self.plane[-1], _RUN))
        self.tile = Tile(self.run, 1, self.lanes, instruction)
        self.stays_in_block = conv.channels == conv.source.shape[1] and self.lanes % conv.depth == 0
        """Whether a block of outputs reads only the same block of the input."""

    @property
    def packing(self) -> Packing:
        """`[O, I, *taps]` as `[block, I, *taps, lane]`."""
        conv, blocks = self.conv, self.output.blocks
        split = (blocks, self.lanes, conv.depth, *self.window.kernel)
        order = (0, *range(2, len(split)), 1)
        return Packing(blocks * self.lanes, split, order, conv.types.stored_weights)

    def reach(self, box: Shape) -> Shape:
        """Enough cells of the input for any such box."""
        axes = zip(self.window.reach(box), box, self.plane, self.conv.source.shape[2:], strict=True)
        return tuple(size if n == whole else min(cells, size) for cells, n, whole, size in axes)

    def origin(self, code: VectorCode, corner: Sequence[Expr], box: Shape) -> list[Expr]:
        """Where those start."""
        axes = zip(corner, self.conv.source.shape[2:], self.reach(box), strict=True)
        return [
            code.number(clamped(self.cell(a, i, 0), size - n))
            for a, (i, size, n) in enumerate(axes)
        ]

    def box_cycles(self, box: Shape) -> float:
        runs = math.prod(box[:-1]) * ceil_div(box[-1], self.run)
        return runs * self.tile.cycles(self.conv.depth * self.window.taps)

    def input_channel(self, block: Expr, k: Expr, lane: Expr) -> Expr:
        """The `k`th that an output channel reads."""
        conv = self.conv
        group = (block * self.lanes + lane) // (conv.channels // conv.groups)
        return tir.min(group, index(conv.groups - 1)) * conv.depth + k

    def cell(self, axis: int, position: Expr, tap: Expr) -> Expr:
        window = self.window
        return position * window.strides[axis] + tap * window.dilations[axis] - window.before[axis]

    def inside(self, axis: int, cell: Expr) -> list[Expr]:
        """The conditions for a cell not to be padding, less those that always hold."""
        size = self.conv.source.shape[2 + axis]
        last = self.cell(axis, self.plane[axis] - 1, self.window.kernel[axis] - 1)
        return [cell >= 0] * (self.window.before[axis] > 0) + [cell < size] * (last >= size)

    @property
    def inner_starts(self) -> range:
        """Where a run can start and meet no padding."""
        stride, size = self.window.strides[-1], self.conv.source.shape[-1]
        last = (size - 1 - self.cell(-1, self.run - 1, self.window.kernel[-1] - 1)) // stride
        return range(ceil_div(max(self.window.before[-1], 0), stride), last + 1)


class Loops:
    """Making them declares the kernel's arguments from the weights on."""

    def __init__(self, code: VectorCode, depthwise: Depthwise, box: Shape) -> None:
        self.code, self.depthwise, self.conv, self.box = code, depthwise, depthwise.conv, box
        self.weights = code.argument(depthwise.packing.array, "filters")
        self.output = Output(code, self.conv.epilogue, depthwise.output)

    def _read(self, x: Region, image: Expr, block: Expr, cell: Sequence[Expr], k: Expr) -> Vector:
        """For each lane, channel `k` of its group. If that is in the same block, by a shuffle."""
        code, lanes, depth = self.code, self.depthwise.lanes, self.conv.depth
        block = block if self.depthwise.stays_in_block else k
        own = code.vector(lanes, lambda v: x.read(Point((image, Lane(block, v, lanes), *cell))))
        if not self.depthwise.stays_in_block:
            return own
        places = [(own, lane // depth * depth + k) for lane in range(lanes)]
        return code.gathered(places, 0, x.memory.array.dtype)

    def compute(self, x: Region, image: Expr, block: Expr, corner: Sequence[Expr]) -> None:
        """One block of channels, over the box."""
        code, depthwise, width = self.code, self.depthwise, self.box[-1]
        run, inner, count = depthwise.run, depthwise.inner_starts, ceil_div(width, depthwise.run)
        head, tail = 0 not in inner, count > 1 and width - run not in inner
        middle = [min(t * run, width - run) for t in range(head, count - tail)]
        with code.loops(*self.box[:-1]) as within:
            row = [a + b for a, b in zip(corner, within, strict=False)]
            outputs = partial(self._run, x, image, block, row)
            if width < depthwise.plane[-1] or not all(start in inner for start in middle):
                with code.loop(count) as t:
                    start = code.number(corner[-1] + tile_start(t, run, width))
                    is_inner = tir.all(start >= inner.start, start < inner.stop)
                    with code.when(is_inner):
                        outputs(start, is_border=False)
                    with code.when(tir.Not(is_inner)):
                        outputs(start, is_border=True)
                return
            if head:
                outputs(index(0), is_border=True)
            if middle:
                with code.loop(len(middle)) as t:
                    outputs(code.number(tile_start(t + int(head), run, width)), is_border=False)
            if tail:
                outputs(index(width - run), is_border=True)

    def _fetch(self, x: Memory, image: Expr, block: Expr, row: list[Expr], start: Expr) -> None:
        """Ahead of the window's last rows. The others were read for the output row before."""
        code, depthwise, window = self.code, self.depthwise, self.conv.window
        new = [
            min(stride, k) for stride, k in zip(window.strides[:-1], window.kernel, strict=False)
        ]
        with code.loops(*new) as at, code.unrolled(depthwise.run * min(window.strides[-1], 2)) as i:
            cells = [depthwise.cell(a, row[a], window.kernel[a] - 1 - k) for a, k in enumerate(at)]
            column = depthwise.cell(-1, start, 0) + i
            code.fetch_ahead([x], Point((image, Lane(block, 0, depthwise.lanes), *cells, column)))

    def _run(
        self, x: Region, image: Expr, block: Expr, row: list[Expr], start: Expr, is_border: bool
    ) -> None:
        code, depthwise, conv = self.code, self.depthwise, self.conv
        lanes, (*rows, columns) = depthwise.lanes, conv.window.kernel
        sums = Sums(code, depthwise.tile)
        each_tap = code.unrolled if columns <= _UNROLLED_TAPS else code.loop

        def add(k: Expr) -> None:
            with each_tap(columns) as tap, code.unrolled(depthwise.run) as i:
                column = depthwise.cell(-1, start + i, tap)
                with code.when_all(depthwise.inside(len(rows), column) * is_border):
                    value = self._read(x, image, block, [*cells, column], k)
                    with code.lanes(lanes) as v:
                        sums.add(i, 0, v, value[v], self.weights(block, k, *taps, tap, v))

        if not x.origin and code.is_large(x.memory):
            self._fetch(x.memory, image, block, row, start)
        with code.loops(*rows) as taps:
            cells = [code.number(depthwise.cell(a, row[a], k)) for a, k in enumerate(taps)]
            with code.when_all([c for a, i in enumerate(cells) for c in depthwise.inside(a, i)]):
                if depthwise.stays_in_block:
                    for k in range(conv.depth):
                        add(k)
                else:
                    with code.loop(conv.depth) as k:
                        add(k)
        with sums.rows(conv.epilogue) as i:
            first = Point((image, Lane(block, index(0), lanes), *row, start + i))
            code.fetch_ahead([self.output.memory], first, to_write=True)
            with code.lanes(lanes) as v:
                point = Point((image, Lane(block, v, lanes), *row, start + i))
                self.output.write(point, sums(i, 0, v))


def kernel(conv: Conv, machine: Machine) -> Kernel:
    code, depthwise = VectorCode(machine), Depthwise(conv, machine)
    plane, lanes = depthwise.plane, depthwise.lanes

    def tasks(box: Shape) -> Shape:
        return (conv.shape[0], *grid_of(plane, box), depthwise.output.blocks)

    def band(box: Shape) -> Array:
        blocks = 1 if depthwise.stays_in_block else conv.depth
        return Array((1, blocks * lanes, *depthwise.reach(box)), conv.types.input, lanes)

    def cycles(box: Shape) -> float:
        task = depthwise.box_cycles(box) + math.prod(depthwise.reach(box))
        if not keeps_cores_busy(math.prod(tasks(box)[:-1]), machine):
            task += math.prod(box) * _STRANGE_CYCLES
        return shared_cycles(math.prod(tasks(box)), task, machine)

    def fits(box: Shape) -> bool:
        return band(box).bytes <= machine.l2_bytes // 4

    box = min(boxes(plane, depthwise.run, fits, machine), key=cycles)
    operands = code.arguments(conv.source.formula.operands, "x")
    loops = Loops(code, depthwise, box)
    with code.grid(tasks(box), int(cycles(box))) as (image, *at, block):
        corner = corner_of(code, plane, box, at)
        origin = depthwise.origin(code, corner, box)
        stage = partial(staged, code, conv.source, operands, band(box))
        if not depthwise.stays_in_block:
            x = stage((image, 0, *origin), partial(depthwise.input_channel, block))
        elif conv.source.is_stored_as(conv.types.input) and conv.source.block == lanes:
            x = Region(operands[0])
        else:
            x = stage((image, block, *origin))
        loops.compute(x, image, block, corner)
    plan = Plan(depthwise.tile, box, 1, cycles(box))
    return code.kernel("depthwise", depthwise.output, depthwise.packing, **vars(plan))


def in_blocks(conv: Conv, machine: Machine) -> Kernel | None:
    """For groups narrower than a vector, which would leave most of the direct kernel's empty."""
    depthwise = Depthwise(conv, machine)
    is_narrow = conv.groups > 1 and conv.depth < depthwise.lanes
    return kernel(conv, machine) if is_narrow and depthwise.stays_in_block else None
