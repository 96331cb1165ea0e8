"""The loops of a direct convolution.

An input that is not stored as they read it (one with borders, a prologue or an upsampling) is made
for one cache tile at a time, in the thread's scratch. A register tile prefetches for the next ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import add

from ...._tvm import Expr, index, tir
from ....sizes import ceil_div
from ...kernel import Kernel
from ...specs import Array, Conv, Formula, Shape
from ...tir.builder import Memory, Vector
from ...tir.formulas import evaluate
from ...tir.functions import like
from ...tir.indexing import Lane, Point, ravel, tile_start, unravel
from .. import quantized
from ..builder import CpuBuilder
from ..machine import Machine
from ..microkernel import Stream, Sums, Tile, accumulate, hidden, next_panel
from ..narrowing import narrows, store_run
from ..panels import Panel, panel
from ..tasks import MIN_LANES
from .cache_tiles import corner_of, grid_of
from .direct_plan import Direct, Narrow, best
from .regions import Region, staged
from .sorted_steps import SortedSteps


@dataclass(frozen=True, eq=False)
class _Place:
    """Where a register tile lies."""

    image: Expr
    channels: Expr
    """The number of its channel tile."""
    phase: Sequence[Expr]
    pixel: Callable[[Expr], list[Expr]]
    """The position of each of its rows."""
    number: Expr
    """Its place among the register tiles of its cache tile."""
    stretch: Expr
    """Which part of the input channels it is adding."""


class Loops:
    """The kernel's loops. Making one declares the kernel's inputs."""

    def __init__(self, code: CpuBuilder, direct: Direct, tile: Tile, cache_tile: Shape) -> None:
        self.code, self.direct, self.conv = code, direct, direct.conv
        self.tile, self.cache_tile = tile, cache_tile
        self.packing = direct.packing(tile)
        self.operands = code.arguments(self.conv.source.formula.operands, "x")
        self.weights = code.argument(self.packing.array, "weights")
        panels = direct.channel_tiles(tile) * direct.phases.count
        self.starts = quantized.starts(code, self.conv, panels, tile.vectors * direct.output.block)
        self.sorted: SortedSteps | None = None
        if SortedSteps.pays(direct):
            x = self.operands[0].array if direct.is_in_place else direct.footprint(cache_tile)
            self.sorted = SortedSteps(code, direct, tile, x)
            self.packing = replace(self.packing, finish=self.sorted.arguments)
        self.extras = code.arguments(self.conv.epilogue.operands, "y")
        self.pixel_tiles = direct.pixel_tiles(tile, cache_tile)
        self.in_row = not direct.crosses_rows(tile, cache_tile)
        self.stretches = direct.stretches(tile, cache_tile)
        self.runs = direct.depth // direct.run // self.stretches
        """Of input channels, in a stretch."""
        self.zeros = [0] * len(cache_tile)
        self.one = hidden(1) if direct.window.kernel[-1] > 1 else 1
        """1, hidden: if LLVM saw that neighbours share inputs, it would keep those, and spill."""

    def input(self, image: Expr, corner: Sequence[Expr]) -> Region:
        """What the cache tile at `corner` reads."""
        direct = self.direct
        if direct.is_in_place:
            return Region(self.operands[0])
        origin = (image, 0, *direct.window.input_at(corner, self.zeros))
        footprint = direct.footprint(self.cache_tile)
        return staged(self.code, direct.source, self.operands, footprint, origin)

    def compute(
        self, x: Region, y: Region, image: Expr, corner: Sequence[Expr], channels: Expr
    ) -> None:
        """One tile of channels, over the cache tile."""
        code, is_reused = self.code, math.prod(self.pixel_tiles) > 1
        skipped = self.sorted.safe_steps(channels) if self.sorted else 0
        weights = panel(
            code, self.tile, self.weights, channels, is_reused or bool(self.sorted), skipped
        )
        kept = None
        if self.stretches > 1:
            shape = (math.prod(self.pixel_tiles), self.tile.rows, self.tile.width)
            kept = code.scratch(Array(shape, self.tile.instruction.summed))
        with (
            code.loops(self.stretches, *self.direct.phases.counts) as (stretch, *phase),
            code.loops(*self.pixel_tiles) as at,
        ):
            pixel, number = self._pixels(corner, at), ravel(at, self.pixel_tiles)
            place = _Place(image, channels, phase, pixel, number, stretch)
            sums = self._sums(x, weights, y, place, kept)
            with code.when(not kept or stretch.equal(self.stretches - 1)):
                self._finish(sums, y, place)
            if kept:
                with code.otherwise():
                    self._keep(sums, kept, number)

    def _keep(self, sums: Sums, kept: Memory, number: Expr) -> None:
        """Store the sums that the next stretch resumes."""
        code, tile = self.code, self.tile
        for j in range(tile.vectors):
            with code.unrolled(tile.rows) as i, code.lanes(tile.lanes) as v:
                code.store(kept, (number, i, j * tile.lanes + v), sums(i, j, v))

    def _resumed(self, kept: Memory, place: _Place, i: Expr, j: int, lane: Expr) -> Expr:
        value = kept(place.number, i, j * self.tile.lanes + lane)
        return tir.Select(place.stretch > 0, value, like(0, value))

    def _pixels(self, corner: Sequence[Expr], at: Sequence[Expr]) -> Callable[[Expr], list[Expr]]:
        """A tile's positions. Within one row they are at fixed offsets, saving registers."""
        code, cache_tile, rows = self.code, self.cache_tile, self.tile.rows
        if self.in_row:
            within = (*at[:-1], tile_start(at[-1], rows, cache_tile[-1]))
            *row, column = map(code.number, map(add, corner, within))
            return lambda i: [*row, column + i]

        def position(axis: int, i: Expr) -> Expr:
            pixel = tir.min(at[0] * rows + i, index(math.prod(cache_tile) - 1))
            return corner[axis] + unravel(pixel, cache_tile)[axis]

        held = [code.numbers(rows, partial(position, axis)) for axis in range(len(cache_tile))]
        return lambda i: [each[i] for each in held]

    def _offset(self, x: Region, image: Expr, block: Expr, lane: Expr, element: list[Expr]) -> Expr:
        array = x.memory.array
        channel = Lane(block, lane, array.block) if array.block > 1 else block
        is_flattened = len(element) < len(array.shape[2:])
        spatial = array.shape[2:] if is_flattened else None
        return x.offset(Point((image, channel, *element), spatial))

    def _windows(self, x: Region, place: _Place) -> Callable[[Expr], Expr]:
        """The offset at which each pixel's window starts."""
        window = self.direct.window

        def offset(i: Expr) -> Expr:
            return self._offset(x, place.image, 0, 0, window.input_at(place.pixel(i), self.zeros))

        if not self.in_row:
            return self.code.numbers(self.tile.rows, offset).__getitem__
        first = self.code.number(offset(0))
        return lambda i: first + i * (window.strides[-1] * self.direct.block)

    def _within(self, x: Region, place: _Place, run: Expr, tap: Sequence[Expr], k: Expr) -> Expr:
        """The offset in a window of a tap of the channel `k` of a run."""
        direct, groups = self.direct, self.conv.groups
        if groups > 1:
            group = place.channels // (direct.channel_tiles(self.tile) // groups)
            run = group * (self.conv.depth // direct.run) + run
        if direct.is_along_row:
            element = direct.window.input_at(self.zeros, [*tap[:-1], 0])
            along = tap[-1] * self.one * direct.run + k
            return self._offset(Region(x.memory), 0, run, 0, element) + along
        runs = direct.block // direct.run
        tap = self.zeros if direct.is_flat else direct.phases.in_window(place.phase, tap)
        element = direct.window.input_at(self.zeros, [*tap[:-1], tap[-1] * self.one])
        return self._offset(Region(x.memory), 0, run // runs, run % runs * direct.run + k, element)

    def _sums(
        self, x: Region, weights: Panel, y: Region, place: _Place, kept: Memory | None
    ) -> Sums:
        code, direct, tile = self.code, self.direct, self.tile
        window, is_narrow = self._windows(x, place), isinstance(direct, Narrow)
        terms, first = tile.instruction.terms, place.stretch * self.runs

        def factors(step: Sequence[Expr], i: Expr, j: int, v: Expr, t: Expr) -> tuple[Expr, ...]:
            run, *tap, k = first + step[0], *step[1:]
            channel = v if is_narrow else k * terms + t
            last = (j, v) if is_narrow else (k, (j * tile.lanes + v) * terms + t)
            value = x.memory.at(window(i) + self._within(x, place, run, tap, channel))
            return value, *weights(*place.phase, run, *tap, *last)

        def next_pixels(at: Sequence[Expr]) -> None:
            """The blocks of a deep input are more streams than a core follows by itself."""
            if direct.is_flat and direct.run > 1 and not x.origin and code.is_large(x.memory):
                run = first + (at[0] if at else 0)
                start = window(tile.rows) + self._within(x, place, run, (), 0)
                code.fetch_all(x.memory, start, tile.rows * direct.block)

        def upcoming(step: Sequence[Expr]) -> Expr:
            """A share of the next block or, after the last, of the next tile's first."""
            later = step[0] + 1
            block = self._within(x, place, first + later % self.runs, (), 0)
            ahead = block + later // self.runs * tile.rows * direct.block
            return x.memory.at(window(0) + ahead + step[-1] * tile.rows)

        tiles = self.weights.array.shape[: 1 + len(place.phase)]
        number, uses = ravel((place.channels, *place.phase), tiles), math.prod(self.pixel_tiles)
        now, panels = number * self.stretches + place.stretch, math.prod(tiles) * self.stretches
        streams = next_panel(self.weights, now, panels, place.number, uses)
        start = partial(self._start, number) if self.starts else None
        if kept:
            start = partial(self._resumed, kept, place)
        if self.sorted:
            return self.sorted.sums(
                x.memory, window, self.weights, weights, place.channels, streams, start
            )
        run = 1 if is_narrow else direct.run // terms
        taps = direct.taps if direct.is_along_row else direct.phases.taps(place.phase)
        streams += self._epilogue_streams(y, place)
        steps = (self.runs, *taps, run)
        is_dense = self.in_row and direct.window.strides[-1] * direct.block == terms
        most = (steps[0], *direct.taps, run)
        is_blocks = direct.is_flat and self.in_row and terms == 1 < run == direct.block
        return accumulate(
            code,
            tile,
            steps,
            factors,
            streams,
            next_pixels,
            start,
            is_dense,
            most,
            upcoming if is_blocks else None,
        )

    def _start(self, number: Expr, _: Expr, j: int, lane: Expr) -> Expr:
        """Where a quantized layer's sums begin."""
        assert self.starts
        if not isinstance(self.direct, Narrow):
            return self.starts(number, j * self.tile.lanes + lane)
        value = self.starts(number, j)
        return tir.Select(index(lane).equal(0), value, like(0, value))

    def _epilogue_streams(self, y: Region, place: _Place) -> Iterator[Stream]:
        tile, output = self.tile, self.direct.output
        if not self.in_row or self.direct.phases.count > 1:
            return
        for memory in *self.extras, y.memory:
            is_alike = memory.array == replace(output, dtype=memory.array.dtype)
            if is_alike and output.block > 1 and self.code.is_large(memory):
                for j in range(tile.vectors):
                    start = Region(memory).offset(self._point(place, 0, j, 0))
                    yield Stream(memory, start, tile.rows * tile.lanes)

    def _point(self, place: _Place, i: Expr, j: int, lane: Expr) -> Point:
        block, lanes = place.channels * self.tile.vectors + j, self.direct.output.block
        channel = Lane(block, lane, lanes) if lanes > 1 else block
        if self.direct.is_flat:
            return Point((place.image, channel, *place.pixel(i)), self.conv.window.output)
        position = self.direct.phases.output(place.phase, place.pixel(i))
        return Point((place.image, channel, *position))

    def _finish(self, sums: Sums, y: Region, place: _Place) -> None:
        code, direct, tile, epilogue = self.code, self.direct, self.tile, self.conv.epilogue

        def finished(j: int, formula: Formula, i: Expr, lane: Expr) -> Expr:
            return evaluate(formula, self.extras, self._point(place, i, j, lane), sums(i, j, lane))

        def write(point: Point, value: Expr) -> None:
            y.write(code, point, evaluate(epilogue, self.extras, point, value))

        blocks = direct.output.blocks
        sums = sums.widened() if isinstance(direct, Narrow) else sums.set_aside(epilogue)
        for j in range(tile.vectors):
            always = j < (blocks % tile.vectors or tile.vectors)
            with code.when(always or place.channels * tile.vectors + j < blocks):
                if isinstance(direct, Narrow):
                    total = self._across_lanes(sums, j)
                    with code.lanes(tile.rows) as i:
                        write(self._point(place, i, j, 0), total[i])
                    continue
                if self.in_row and direct.phases.count == 1 and narrows(epilogue, y.memory):
                    start = y.offset(self._point(place, 0, j, 0))
                    store_run(code, epilogue, partial(finished, j), y.memory, start, tile.rows)
                    continue
                with sums.rows(epilogue) as i:
                    at: Sequence[Expr] = self._point(place, i, j, 0).coordinates[2:]
                    axes = zip(at, self.conv.window.output, direct.phases.counts, strict=False)
                    inside = [element < size for element, size, phases in axes if size % phases]
                    with code.when_all(inside), code.lanes(tile.lanes) as lane:
                        write(self._point(place, i, j, lane), sums(i, j, lane))

    def _across_lanes(self, sums: Sums, j: int) -> Vector:
        """Each pixel's sums added across their lanes, as one vector with a lane for each pixel."""
        lanes, rows = self.tile.lanes, range(self.tile.rows)
        vectors = [sums.vector(i, j) for i in rows]
        places = {i * lanes + lane: (vectors[i], lane) for i in rows for lane in range(lanes)}
        pixels = [tuple(range(i * lanes, (i + 1) * lanes)) for i in rows]
        return self.code.reduced([pixels], places, add, 0, lanes)[0]


def kernel(conv: Conv, machine: Machine) -> Kernel | None:
    direct = Direct(conv, machine)
    if direct.output.block < min(MIN_LANES, direct.instruction.lanes):
        return None
    code, direct = CpuBuilder(machine), best(conv, machine)
    plan, tiles = direct.plan, direct.channel_tiles(direct.plan.tile)
    loops = Loops(code, direct, plan.tile, plan.cache_tile)
    y = Region(code.argument(direct.output, "output"))
    tasks = (conv.shape[0], *grid_of(direct.spatial, plan.cache_tile), ceil_div(tiles, plan.part))
    with code.grid(tasks, int(plan.cycles)) as (image, *at, part):
        corner = corner_of(code, direct.spatial, plan.cache_tile, at)
        x = loops.input(image, corner)
        with code.loop(code.share(tiles, plan.part, part)) as c:
            loops.compute(x, y, image, corner, part * plan.part + c)
    layout = direct.layout(plan.tile)
    return code.kernel("conv", direct.output, loops.packing, **vars(plan), layout=layout)
