"""The loops of Winograd's convolution.

A task transforms a band of patches, which then stays in cache. For each tile of channels it makes
one product of matrices for each element of a patch, and transforms the results into outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...._tvm import Expr, index, tir
from ....sizes import ceil_div
from ...kernel import Kernel
from ...packing import Packing
from ...specs import Array, Conv, Pad, Source
from ...tir.builder import Memory
from ...tir.formulas import evaluate, locate, read_source
from ...tir.functions import like
from ...tir.indexing import Lane, Point, clamped, ravel, unravel
from ..builder import LINE, CpuBuilder
from ..machine import Machine
from ..microkernel import Stream, accumulate, next_panel
from ..panels import Panel
from .patches import Read, Write, along_axes
from .regions import Region
from .transforms import TRANSFORMED, gains, weight_transform
from .winograd_plan import Plan, grid_of, plan_for
from .zero_windows import ZeroWindows

_MOST_PATCHES = 2
"""To prefetch before each matrix product."""

Watch = Callable[[Expr, Expr, Expr, Sequence[Expr]], None]
"""Takes a band, whether this is its first patch, a block and the corner of a patch just written."""


def kernel(conv: Conv, machine: Machine) -> Kernel | None:
    if not (plan := plan_for(conv, machine)):
        return None
    loops = Loops(code := CpuBuilder(machine), conv, plan)
    loops.compute(code.argument(loops.output, "output"))
    return loops.kernel("winograd")


def _padded(conv: Conv, reach: Sequence[int]) -> Source:
    """The last patch of an axis may reach past the input. Unless the convolution pads there itself,
    it gets copies of the edge, so that a flat input stays flat."""
    source, before = conv.source, conv.window.before
    axes = zip(conv.padded.shape[2:], source.shape[2:], reach, strict=True)
    widths = tuple((0, max(want - n, 0) if padded == n else 0) for padded, n, want in axes)
    source = source.then(Pad(widths, "edge")) if any(map(any, widths)) else source
    return source.padded(before, reach)


def _times(x: Expr, factor: float) -> Expr:
    return x if factor == 1 else x * like(factor, x)


class Loops:
    """The kernel's loops. Making one declares the kernel's inputs."""

    def __init__(self, code: CpuBuilder, conv: Conv, plan: Plan) -> None:
        self.code, self.conv, self.plan, self.tile = code, conv, plan, plan.tile
        self.lanes, self.grid = plan.tile.lanes, grid_of(conv, plan.transforms)
        self.sides = tuple(t.side for t in plan.transforms)
        self.spans = tuple(t.span for t in plan.transforms)
        self.products, self.patches = math.prod(self.spans), math.prod(self.grid)
        self.size = plan.band * plan.tile.rows
        """Patches in a band."""
        self.bands = ceil_div(self.patches, self.size)
        self.stretches = conv.depth // plan.depth
        """Of input channels, each of which adds to the sums in turn."""
        self.turns = self.stretches * self.products * plan.band
        """Products of matrices for one tile of channels."""
        self.output = Array(conv.shape, conv.epilogue.dtype, self.lanes)
        self.columns = ceil_div(self.output.blocks, self.tile.vectors)
        spatial = [n * side for n, side in zip(self.grid[1:], self.sides, strict=True)]
        self.source = _padded(conv, conv.window.reach(spatial))
        self.dtype = conv.types.input
        """Of the transformed inputs and weights. The products' totals are float32."""
        self.input_gain, self.weight_gain = gains(plan.transforms, self.dtype)
        self.packing = self._packing()
        self.operands = code.arguments(conv.source.formula.operands, "x")
        self.weights = code.argument(self.packing.array, "weights")
        self.extras = code.arguments(conv.epilogue.operands, "y")

    def _packing(self) -> Packing:
        """`[O, I, *taps]`, transformed, as `[channel tile, product, I, channel]`. Weights that
        the tasks transform are `[block, I, tap, lane]`, with no zeros to fill a last tile."""
        conv, matrix = self.conv, weight_transform(self.plan.transforms)
        if not self.plan.growth:
            split = (self.output.blocks, self.lanes, conv.depth, conv.window.taps)
            return Packing(split[0] * split[1], split, (0, 2, 3, 1), conv.types.stored_weights)

        def transformed(weights: np.ndarray) -> np.ndarray:
            return (weights.reshape(-1, conv.window.taps) @ matrix.T).reshape(conv.channels, -1)

        split = (self.columns, self.tile.width, conv.depth, self.products)
        return Packing(split[0] * split[1], split, (0, 3, 2, 1), self.dtype, transformed)

    def kernel(self, name: str) -> Kernel:
        kernel = self.code.kernel(name, self.output, self.packing, **vars(self.plan))
        if not self.plan.growth:
            return kernel
        axes = (n for t in self.plan.transforms for n in (t.side, t.taps))
        mark = [len(self.operands), self.conv.channels, *axes]
        return replace(kernel, func=kernel.func.with_attr(TRANSFORMED, mark))

    def compute(self, result: Memory, watch: Watch = lambda *_: None) -> None:
        code, plan, tile, dtype = self.code, self.plan, self.tile, self.dtype
        blocks, tasks = ceil_div(self.conv.depth, self.lanes), ceil_div(self.columns, plan.part)
        with code.grid((self.bands, tasks), int(plan.cycles)) as (band, part):
            first, count = band * self.size, code.share(self.patches, self.size, band)
            tiles = code.share(ceil_div(self.patches, tile.rows), plan.band, band)
            # Odd strides keep the elements of a patch, and the patches of a tile, out of each
            # other's cache sets.
            line = max(LINE // code.machine.vector_bytes, 1)
            stride = (ceil_div(self.size * blocks, line) | 1) * line
            inputs = code.scratch(Array((self.products, stride, self.lanes), dtype))
            elements = (tile.vectors, self.size, self.products | 1, self.lanes)
            sums = code.scratch(Array(elements, "float32"))
            between = code.scratch(Array((*self.spans, self.lanes), dtype))
            wide = replace(between.array, dtype="float32")
            between_sums = between if between.array == wide else code.scratch(wide)
            with code.loops(blocks, tiles * tile.rows) as (block, i):
                corner = self._corner(tir.min(first + i, index(self.patches - 1)))
                self._transform_input(inputs, between, block, i, corner)
            zeros = ZeroWindows(
                code, self.source, self.operands, plan.transforms, self.size, self.lanes
            )
            with code.loop(count) as i:
                zeros.find(i, partial(self.point, self._corner(first + i)))
            with code.loop(code.share(self.columns, plan.part, part)) as c:
                column = part * plan.part + c
                with code.loop(self.stretches) as stretch:
                    weights = self._transformed_weights(column, stretch, between)
                    with code.loops(self.products, tiles) as (product, t):
                        number = (stretch * self.products + product) * plan.band + t
                        self._fetch_outputs(result, column, first, number)
                        self._fetch_inputs(first + self.size, c * self.turns + number)
                        self._multiply(inputs, weights, sums, column, stretch, product, t)
                vectors = code.share(self.output.blocks, tile.vectors, column)
                with code.loops(vectors, count) as (j, i):
                    block, corner = column * tile.vectors + j, self._corner(first + i)
                    write = partial(self._write, result, partial(zeros.masked, i), block, corner)
                    read = partial(self._element, sums, j, i)
                    self._passes(read, write, between_sums, is_input=False)
                    watch(band, i.equal(0), block, corner)

    def _transformed_weights(self, column: Expr, stretch: Expr, between: Memory) -> Panel:
        code, conv, tile, depth = self.code, self.conv, self.tile, self.plan.depth
        if self.plan.growth:
            return lambda *at: (self.weights(column, *at),)
        made = code.scratch(Array((self.products, depth + 1, tile.width), self.dtype))
        with code.loops(depth, tile.vectors) as (k, j):
            block = code.number(clamped(column * tile.vectors + j, self.output.blocks - 1))

            def read(at: Sequence[Expr], v: Expr) -> Expr:
                tap = self.weights(block, stretch * depth + k, ravel(at, conv.window.kernel), v)
                return _times(tap.astype(self.dtype), 1 / self.weight_gain)

            def write(at: Sequence[Expr], value: Callable[[Expr], Expr]) -> None:
                with code.lanes(self.lanes) as v:
                    code.store(made, (ravel(at, self.spans), k, j * self.lanes + v), value(v))

            passes = [(a, t.of_weights) for a, t in enumerate(self.plan.transforms) if t.side > 1]
            along_axes(code, passes, conv.window.kernel, read, write, between)
        return lambda *at: (made(*at),)

    def _corner(self, patch: Expr) -> list[Expr]:
        """A patch's image, and the position of its first output."""
        image, *at = unravel(patch, self.grid)
        axes = zip(at, self.conv.window.dilations, self.sides, strict=True)
        element = (i // dilation * dilation * side + i % dilation for i, dilation, side in axes)
        return [self.code.number(i) for i in (image, *element)]

    def point(self, corner: Sequence[Expr], block: Expr, at: Sequence[Expr], lane: Expr) -> Point:
        element = self.conv.window.input_at(corner[1:], at)
        return Point((corner[0], Lane(block, lane, self.lanes), *element))

    def _passes(self, read: Read, write: Write, between: Memory, is_input: bool) -> None:
        """Rows come first in the input and last in the output, so that both are met row by row."""
        changed = self.sides if is_input else self.spans
        passes = {
            axis: transform.of_input if is_input else transform.of_products
            for axis, transform in enumerate(self.plan.transforms)
            if changed[axis] > 1
        }
        order = list(passes.items())[:: -1 if is_input else 1]
        along_axes(self.code, order, self.spans, read, write, between)

    def _input_row(self, t: Expr, block: Expr, i: Expr) -> Expr:
        """Of patch `i` of tile `t`, among the transformed inputs, which lie as they are read."""
        return (t * ceil_div(self.conv.depth, self.lanes) + block) * self.tile.rows + i

    def _transform_input(
        self, inputs: Memory, between: Memory, block: Expr, i: Expr, corner: Sequence[Expr]
    ) -> None:
        code, source, rows = self.code, self.source, self.tile.rows
        row = code.number(self._input_row(i // rows, block, i % rows))

        def read(at: Sequence[Expr], lane: Expr) -> Expr:
            value = read_source(source, self.operands, self.point(corner, block, at, lane))
            return _times(value.astype(self.dtype), 1 / self.input_gain)

        def write(at: Sequence[Expr], value: Callable[[Expr], Expr]) -> None:
            with code.lanes(self.lanes) as v:
                code.store(inputs, (ravel(at, self.spans), row, v), value(v))

        self._passes(read, write, between, is_input=True)

    def _fetch(
        self,
        memories: Sequence[Memory],
        point: Callable[[Sequence[Expr], Expr, Sequence[Expr]], Point],
        first: Expr,
        blocks: int,
        turn: Expr,
        turns: int,
    ) -> None:
        """Prefetch one of `turns` shares of a band: for each patch, as much as it has outputs."""
        code, items = self.code, blocks * self.size
        if not (large := [m for m in memories if m.array.block == self.lanes and code.is_large(m)]):
            return
        each = min(ceil_div(items, turns), _MOST_PATCHES)
        with code.loop(each) as i, code.when((item := turn * each + i) < items):
            corner = self._corner(first + item % self.size)
            with code.loops(*self.sides[:-1]) as row:
                for memory in large:
                    start = Region(memory).offset(point(corner, item // self.size, (*row, 0)))
                    code.fetch_all(memory, start, self.sides[-1] * self.lanes)

    def _fetch_inputs(self, first: Expr, turn: Expr) -> None:
        """Prefetch those inputs of the next band that no earlier patch has read."""

        def point(corner: Sequence[Expr], block: Expr, at: Sequence[Expr]) -> Point:
            new = [i + t.taps - 1 for i, t in zip(at, self.plan.transforms, strict=True)]
            return locate(self.source, self.point(corner, block, new, 0))[0]

        turns = self.plan.part * self.turns
        self._fetch(self.operands, point, first, ceil_div(self.conv.depth, self.lanes), turn, turns)

    def _fetch_outputs(self, result: Memory, column: Expr, first: Expr, turn: Expr) -> None:
        def point(corner: Sequence[Expr], j: Expr, at: Sequence[Expr]) -> Point:
            return self.point(corner, column * self.tile.vectors + j, at, 0)

        self._fetch([*self.extras, result], point, first, self.tile.vectors, turn, self.turns)

    def _multiply(
        self,
        inputs: Memory,
        weights: Panel,
        sums: Memory,
        column: Expr,
        stretch: Expr,
        product: Expr,
        t: Expr,
    ) -> None:
        code, tile, depth = self.code, self.tile, self.plan.depth
        run = math.gcd(depth, self.lanes)
        runs, first = self.lanes // run, stretch * (depth // self.lanes)

        def factors(step: Sequence[Expr], i: Expr, j: int, lane: Expr, _: Expr) -> tuple[Expr, ...]:
            number, k = step
            row = self._input_row(t, first + number // runs, i)
            value = inputs(product, row, number % runs * run + k)
            return value, *weights(product, number * run + k, j * self.lanes + lane)

        def upcoming(step: Sequence[Expr]) -> Expr:
            number, k = step
            row = self._input_row(t, first + number // runs + 1, 0)
            return inputs(product, row, (number % runs * run + k) * tile.rows)

        streams = self._next_weights(column, stretch, product, t)
        total = accumulate(code, tile, (depth // run, run), factors, streams, upcoming=upcoming)
        for j in range(tile.vectors):
            with code.unrolled(tile.rows) as i, code.lanes(self.lanes) as v:
                at, value = (j, t * tile.rows + i, product, v), total(i, j, v).astype("float32")
                if self.stretches > 1:
                    value += tir.Select(stretch > 0, sums(*at), like(0, value))
                code.store(sums, at, value)

    def _next_weights(self, column: Expr, stretch: Expr, product: Expr, t: Expr) -> list[Stream]:
        """The next product's or, if the task transforms them, the taps of the next stretch."""
        band, vectors, stretches = self.plan.band, self.tile.vectors, self.stretches
        if self.plan.growth:
            panel, panels = column * self.products + product, self.columns * self.products
            return next_panel(self.weights, panel, panels, t, band)
        skipped = (stretch + 1) // stretches * (vectors - 1)
        panels, share = self.output.blocks * stretches, (product * band + t, self.products * band)
        now = ((column * vectors + j + skipped) * stretches + stretch for j in range(vectors))
        return [each for panel in now for each in next_panel(self.weights, panel, panels, *share)]

    def _element(self, sums: Memory, j: Expr, i: Expr, at: Sequence[Expr], lane: Expr) -> Expr:
        return sums(j, i, ravel(at, self.spans), lane)

    def inside(self, corner: Sequence[Expr], at: Sequence[Expr]) -> list[Expr]:
        """The conditions for a patch's output to exist, less those that always hold."""
        window = self.conv.window
        position = window.input_at(corner[1:], at)
        axes = zip(position, window.output, self.grid[1:], self.sides, strict=True)
        return [element < size for element, size, count, side in axes if count * side > size]

    def _write(
        self,
        result: Memory,
        masked: Callable[[Sequence[Expr], Expr], Expr],
        block: Expr,
        corner: Sequence[Expr],
        at: Sequence[Expr],
        value: Callable[[Expr], Expr],
    ) -> None:
        with self.code.when_all(self.inside(corner, at)), self.code.lanes(self.lanes) as v:
            point = self.point(corner, block, at, v)
            total = masked(at, _times(value(v), self.input_gain * self.weight_gain))
            self.code.write(result, point, evaluate(self.conv.epilogue, self.extras, point, total))
