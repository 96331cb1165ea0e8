"""Convolutions in which each lane has input channels of its own. Any grouping is right.

A run of one output row is held in registers, and so are the weights of some neighbouring taps. Each
input is then loaded once, for all the outputs that it reaches through those taps. The input is read
where it lies: taps in the padding are left out, which for the runs at the ends of a row is settled
at compile time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from ...._tvm import Expr, index, tir
from ....sizes import ceil_div
from ...kernel import Kernel
from ...packing import Packing
from ...specs import Array, Conv, Formula, Shape
from ...specs.number_types import FLOAT16_TERMS
from ...tir.builder import Memory, Vector
from ...tir.formulas import Output, evaluate
from ...tir.indexing import Lane, Point, clamped, tile_start
from .. import quantized
from ..builder import CpuBuilder
from ..machine import Machine
from ..microkernel import Sums, Tile, hidden
from ..narrowing import narrows, store_run
from ..panels import Panel, panel
from ..tasks import keeps_cores_busy
from .cache_tiles import cache_tiles, corner_of, grid_of, shared_cycles
from .direct_plan import Plan
from .regions import Region, staged

_LONGEST_RUN = 15
"""Outputs to a register tile. The sums of more would not fit TVM's limit for the stack."""
_LONGEST_GROUPED_RUN = 8
"""If an output reads several channels, each of which has its own copy of the code."""
_UNROLLED_PRODUCTS = 200
"""If a run has more for one row of the window, its taps are a loop."""
_HELD_TAPS = 7
"""Of 16 registers, this leaves one for an input and eight for sums, which keep two units busy."""
_CROSS_CORE_CYCLES = 4
"""To get a vector from another core's cache, as a kernel must if it splits its work by channels
when the kernel before split by rows."""


def _equal_part(extent: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most` that cover `extent`."""
    return ceil_div(extent, ceil_div(extent, most))


class Depthwise:
    """The geometry and the tiles of a depthwise convolution."""

    def __init__(self, conv: Conv, machine: Machine) -> None:
        if conv.depth * conv.window.taps > FLOAT16_TERMS:
            conv = replace(conv, types=conv.types.widened)
        instruction = quantized.one_term(conv, machine)
        conv = quantized.lowered(conv, instruction)
        self.conv, self.window, self.spatial = conv, conv.window, conv.window.output
        self.lanes = conv.source.block if conv.source.block > 1 else instruction.lanes
        self.output = Array(conv.shape, conv.epilogue.dtype, self.lanes)
        self.held = _equal_part(taps := self.window.kernel[-1], _HELD_TAPS)
        """Taps whose weights are in registers at a time."""
        free = machine.registers - min(taps, _HELD_TAPS) - (1 if machine.fused else 2)
        longest = _LONGEST_RUN if conv.depth == 1 else _LONGEST_GROUPED_RUN
        self.run = _equal_part(self.spatial[-1], min(free, longest))
        self.tile = Tile(self.run, 1, self.lanes, instruction)
        self.stays_in_block = conv.channels == conv.source.shape[1] and self.lanes % conv.depth == 0
        """Whether a block of outputs reads only the same block of the input."""

    def readers(self, taps: int) -> dict[int, list[tuple[int, int]]]:
        """For each input of a run, counted from its first, each output and tap that reads it."""
        found = defaultdict(list)
        for i, tap in product(range(self.run), range(taps)):
            found[i * self.window.strides[-1] + tap * self.window.dilations[-1]].append((i, tap))
        return dict(sorted(found.items()))

    @property
    def packing(self) -> Packing:
        """`[O, I, *taps]` as `[block, I, *taps, lane]`."""
        conv, blocks = self.conv, self.output.blocks
        split = (blocks, self.lanes, conv.depth, *self.window.kernel)
        order = (0, *range(2, len(split)), 1)
        finish = quantized.finishing(conv, self.tile.instruction, blocks, 1, self.lanes)
        return Packing(blocks * self.lanes, split, order, conv.types.stored_weights, finish=finish)

    def reach(self, cache_tile: Shape) -> Shape:
        """The spatial size of the input that any cache tile of this size reads."""
        reach, sizes = self.window.reach(cache_tile), self.conv.source.shape[2:]
        axes = zip(reach, cache_tile, self.spatial, sizes, strict=True)
        return tuple(size if n == whole else min(read, size) for read, n, whole, size in axes)

    def origin(self, code: CpuBuilder, corner: Sequence[Expr], cache_tile: Shape) -> list[Expr]:
        """Where the input that the cache tile at `corner` reads starts."""
        axes = zip(corner, self.conv.source.shape[2:], self.reach(cache_tile), strict=True)
        starts = (clamped(self.input_at(a, i, 0), size - n) for a, (i, size, n) in enumerate(axes))
        return list(map(code.number, starts))

    def cache_tile_cycles(self, cache_tile: Shape) -> float:
        runs = math.prod(cache_tile[:-1]) * ceil_div(cache_tile[-1], self.run)
        return runs * self.tile.cycles(self.conv.depth * self.window.taps)

    def input_channel(self, block: Expr, k: Expr, lane: Expr) -> Expr:
        """The `k`th input channel that an output channel reads."""
        conv = self.conv
        group = (block * self.lanes + lane) // (conv.channels // conv.groups)
        return tir.min(group, index(conv.groups - 1)) * conv.depth + k

    def input_at(self, axis: int, position: Expr, tap: Expr) -> Expr:
        window = self.window
        return position * window.strides[axis] + tap * window.dilations[axis] - window.before[axis]

    def inside(self, axis: int, element: Expr) -> list[Expr]:
        """The conditions for an element not to be padding, less those that always hold."""
        size = self.conv.source.shape[2 + axis]
        last = self.input_at(axis, self.spatial[axis] - 1, self.window.kernel[axis] - 1)
        return [element >= 0] * (self.window.before[axis] > 0) + [element < size] * (last >= size)

    @property
    def inner_starts(self) -> range:
        """Where a run can start and meet no padding."""
        stride, size = self.window.strides[-1], self.conv.source.shape[-1]
        last = (size - 1 - self.input_at(-1, self.run - 1, self.window.kernel[-1] - 1)) // stride
        return range(ceil_div(max(self.window.before[-1], 0), stride), last + 1)


class Loops:
    """The kernel's loops. Making one declares its arguments from the weights on."""

    def __init__(self, code: CpuBuilder, depthwise: Depthwise, cache_tile: Shape) -> None:
        self.code, self.depthwise, self.conv = code, depthwise, depthwise.conv
        self.cache_tile = cache_tile
        self.weights = code.argument(depthwise.packing.array, "filters")
        self.starts = quantized.starts(code, self.conv, depthwise.output.blocks, depthwise.lanes)
        self.output = Output(code, self.conv.epilogue, depthwise.output)

    def _read(
        self, x: Region, image: Expr, block: Expr, row: Sequence[Expr], k: Expr, column: Expr
    ) -> Vector:
        """For each lane, channel `k` of its group. If that is in the same block, by a shuffle."""
        code, lanes, depth = self.code, self.depthwise.lanes, self.conv.depth
        block = block if self.depthwise.stays_in_block else k
        at = (*row, column)
        own = code.vector(lanes, lambda v: x.read(Point((image, Lane(block, v, lanes), *at))))
        if not self.depthwise.stays_in_block:
            return own
        places = [(own, lane // depth * depth + k) for lane in range(lanes)]
        return code.gathered(places, 0, x.memory.array.dtype)

    def compute(self, x: Region, image: Expr, block: Expr, corner: Sequence[Expr]) -> None:
        """One block of channels, over the cache tile."""
        code, depthwise, width = self.code, self.depthwise, self.cache_tile[-1]
        run, inner, count = depthwise.run, depthwise.inner_starts, ceil_div(width, depthwise.run)
        head, tail = 0 not in inner, count > 1 and width - run not in inner
        middle = [min(t * run, width - run) for t in range(head, count - tail)]
        weights = panel(code, depthwise.tile, self.weights, block, is_reused=True)
        with code.loops(*self.cache_tile[:-1]) as within:
            row = [a + b for a, b in zip(corner, within, strict=False)]
            outputs = partial(self._run, x, weights, image, block, row)
            if width < depthwise.spatial[-1] or not all(start in inner for start in middle):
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
        """Prefetch for the window's last rows. The others were read for the output row before."""
        code, depthwise, window = self.code, self.depthwise, self.conv.window
        new = list(map(min, window.strides[:-1], window.kernel))
        with code.loops(*new) as at, code.unrolled(depthwise.run * min(window.strides[-1], 2)) as i:
            rows = [
                depthwise.input_at(a, row[a], window.kernel[a] - 1 - k) for a, k in enumerate(at)
            ]
            column = depthwise.input_at(-1, start, 0) + i
            code.fetch_ahead([x], Point((image, Lane(block, 0, depthwise.lanes), *rows, column)))

    def _run(
        self,
        x: Region,
        weights: Panel,
        image: Expr,
        block: Expr,
        row: list[Expr],
        start: Expr,
        is_border: bool,
    ) -> None:
        code, depthwise, conv = self.code, self.depthwise, self.conv
        lanes, (*rows, columns) = depthwise.lanes, conv.window.kernel
        starts = self.starts
        sums = Sums(code, depthwise.tile, (lambda _, __, v: starts(block, v)) if starts else None)

        def add(k: Expr) -> None:
            read = partial(self._read, x, image, block, elements, k)
            add_taps = partial(self._add_taps, sums, read, partial(weights, k, *taps), start)
            held, done = depthwise.held, 0
            if depthwise.run * columns > _UNROLLED_PRODUCTS:
                done = columns // held * held
                with code.loop(columns // held) as part:
                    add_taps(part * held, held, is_border)
            for first in range(done, columns, held):
                add_taps(first, min(held, columns - first), is_border)

        if not x.origin and code.is_large(x.memory):
            self._fetch(x.memory, image, block, row, start)
        with code.loops(*rows) as taps:
            elements = [code.number(depthwise.input_at(a, row[a], k)) for a, k in enumerate(taps)]
            with code.when_all([c for a, i in enumerate(elements) for c in depthwise.inside(a, i)]):
                if depthwise.stays_in_block:
                    for k in range(conv.depth):
                        add(k)
                else:
                    with code.loop(conv.depth) as k:
                        add(k)
        self._finish(sums, lambda i, v: Point((image, Lane(block, v, lanes), *row, start + i)))

    def _add_taps(
        self,
        sums: Sums,
        read: Callable[[Expr], Vector],
        weights: Panel,
        start: Expr,
        first: Expr,
        count: int,
        is_border: bool,
    ) -> None:
        """Add `count` taps of a row of the window, from `first` on, to the run at `start`."""
        code, depthwise, lanes = self.code, self.depthwise, self.depthwise.lanes
        held = code.vectors(lanes, lambda v: [weights(first + t, v)[0] for t in range(count)])
        origin = code.number(depthwise.input_at(-1, start, first))
        # If LLVM saw that the taps before read some of these inputs, it would keep them, and spill.
        is_later = isinstance(first, int) and first > 0
        address = code.number(origin - first + hidden(first)) if is_later else origin
        for offset, readers in depthwise.readers(count).items():
            inside = depthwise.inside(len(depthwise.spatial) - 1, origin + offset)
            with code.when_all(inside * is_border):
                value = read(address + offset)
                with code.lanes(lanes) as v:
                    for i, tap in readers:
                        sums.add(i, 0, v, value[v], held[tap][v])

    def _finish(self, sums: Sums, point: Callable[[Expr, Expr], Point]) -> None:
        code, epilogue, y = self.code, self.conv.epilogue, self.output.memory

        def finished(formula: Formula, i: Expr, lane: Expr) -> Expr:
            return evaluate(formula, self.output.operands, point(i, lane), sums(i, 0, lane))

        if narrows(epilogue, y):
            code.fetch_ahead([y], point(0, index(0)), to_write=True)
            store_run(code, epilogue, finished, y, Region(y).offset(point(0, 0)), sums.tile.rows)
            return
        sums = sums.set_aside(epilogue)
        with sums.rows(epilogue) as i:
            code.fetch_ahead([y], point(i, index(0)), to_write=True)
            with code.lanes(sums.tile.lanes) as v:
                self.output.write(point(i, v), sums(i, 0, v))


def kernel(conv: Conv, machine: Machine) -> Kernel:
    code, depthwise = CpuBuilder(machine), Depthwise(conv, machine)
    conv, spatial, lanes = depthwise.conv, depthwise.spatial, depthwise.lanes

    def tasks(cache_tile: Shape) -> Shape:
        return (conv.shape[0], *grid_of(spatial, cache_tile), depthwise.output.blocks)

    def footprint(cache_tile: Shape) -> Array:
        blocks = 1 if depthwise.stays_in_block else conv.depth
        return Array((1, blocks * lanes, *depthwise.reach(cache_tile)), conv.types.input, lanes)

    def cycles(cache_tile: Shape) -> float:
        task = depthwise.cache_tile_cycles(cache_tile) + math.prod(depthwise.reach(cache_tile))
        if not keeps_cores_busy(math.prod(tasks(cache_tile)[:-1]), machine):
            task += math.prod(cache_tile) * _CROSS_CORE_CYCLES
        return shared_cycles(math.prod(tasks(cache_tile)), task, machine)

    def fits(cache_tile: Shape) -> bool:
        return footprint(cache_tile).bytes <= machine.l2_bytes // 4

    cache_tile = min(cache_tiles(spatial, depthwise.run, fits, machine), key=cycles)
    operands = code.arguments(conv.source.formula.operands, "x")
    loops = Loops(code, depthwise, cache_tile)
    with code.grid(tasks(cache_tile), int(cycles(cache_tile))) as (image, *at, block):
        corner = corner_of(code, spatial, cache_tile, at)
        origin = depthwise.origin(code, corner, cache_tile)
        stage = partial(staged, code, conv.source, operands, footprint(cache_tile))
        if not depthwise.stays_in_block:
            x = stage((image, 0, *origin), partial(depthwise.input_channel, block))
        elif conv.source.is_stored_as(conv.types.input) and conv.source.block == lanes:
            x = Region(operands[0])
        else:
            x = stage((image, block, *origin))
        loops.compute(x, image, block, corner)
    plan = Plan(depthwise.tile, cache_tile, 1, cycles(cache_tile))
    return code.kernel("depthwise", depthwise.output, depthwise.packing, **vars(plan))


def in_blocks(conv: Conv, machine: Machine) -> Kernel | None:
    """For groups narrower than a vector, which would leave most of the direct kernel's empty."""
    depthwise = Depthwise(conv, machine)
    is_narrow = conv.groups > 1 and conv.depth < depthwise.lanes
    return kernel(conv, machine) if is_narrow and depthwise.stays_in_block else None
