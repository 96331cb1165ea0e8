"""The loops of Winograd's convolution for a quantized layer. Its sums are those of a direct one.

A task transforms the patches of a cache tile, which then stay in cache. The weights stay bytes in
memory, and are transformed a few channels at a time, just before their products.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...._tvm import Expr, tir
from ....sizes import ceil_div
from ...kernel import Kernel
from ...packing import Packing
from ...specs import Array, Conv
from ...tir.builder import Memory
from ...tir.formulas import Output
from ...tir.indexing import Lane, Point, ravel
from .. import quantized
from ..builder import CpuBuilder
from ..machine import Machine
from ..microkernel import accumulate, next_panel
from .cache_tiles import corner_of, grid_of
from .integer_transforms import unscaled
from .integer_winograd_plan import Plan, patches_of, plan_for
from .patches import along_axes
from .regions import staged

Value = Callable[[Expr], Expr]


def kernel(conv: Conv, machine: Machine) -> Kernel | None:
    plan = plan_for(conv, machine)
    return _Loops(CpuBuilder(machine), conv, plan).kernel() if plan else None


class _Loops:
    def __init__(self, code: CpuBuilder, conv: Conv, plan: Plan) -> None:
        self.code, self.plan, self.tile, self.op = code, plan, plan.tile, plan.tile.instruction
        self.conv = conv = quantized.lowered(conv, self.op)
        self.wide = code.machine.lanes("int16")
        """Input channels in a block."""
        self.blocks, self.grid = ceil_div(conv.depth, self.wide), patches_of(conv, plan.transforms)
        self.sides = tuple(t.side for t in plan.transforms)
        self.spans = tuple(t.span for t in plan.transforms)
        self.products, self.patches = math.prod(self.spans), math.prod(plan.cache_tile)
        self.tiles = ceil_div(self.patches, self.tile.rows)
        self.columns = ceil_div(conv.channels, self.tile.width)
        self.steps = plan.chunk * self.wide // self.op.terms
        """Of the instruction, in a chunk."""
        self.packing = self._packing()
        self.operands = code.arguments(conv.source.formula.operands, "x")
        self.weights = code.argument(self.packing.array, "weights")
        self.bias = quantized.starts(code, conv, self.columns, self.tile.width)
        self.output = Output(code, conv.epilogue, Array(conv.shape, "", self.tile.lanes))

    def _packing(self) -> Packing:
        """`[O, I, *taps]` as `[channel tile, I / terms, tap, term, channel]`."""
        conv, width, terms = self.conv, self.tile.width, self.op.terms
        depth = self.blocks * self.wide

        def deepened(weights: np.ndarray) -> np.ndarray:
            return np.pad(weights, [(0, 0), (0, depth - conv.depth), *[(0, 0)] * len(self.sides)])

        split = (self.columns, width, depth // terms, terms, conv.window.taps)
        finish = quantized.finishing(conv, self.op, self.columns, 1, width)
        stored = conv.types.stored_weights
        return Packing(
            self.columns * width, split, (0, 2, 4, 3, 1), stored, deepened, terms, finish
        )

    def kernel(self) -> Kernel:
        code, plan, tile, chunks = self.code, self.plan, self.tile, self.blocks // self.plan.chunk
        parts, patches = ceil_div(self.columns, plan.part), self.tiles * tile.rows
        tasks = (self.conv.shape[0], *grid_of(self.grid, plan.cache_tile), parts)
        with code.grid(tasks, int(plan.cycles)) as (image, *at, part):
            first = corner_of(code, self.grid, plan.cache_tile, at)
            corner = [i * side for i, side in zip(first, self.sides, strict=True)]
            # An odd stride keeps the elements of a patch out of each other's cache sets.
            inputs = code.scratch(
                Array((self.products, self.blocks * patches | 1, self.wide), "int16")
            )
            weights = code.scratch(
                Array((self.products, self.steps + 1, tile.width * self.op.terms), "int16")
            )
            sums = code.scratch(Array((self.products, patches | 1, tile.width), "int32"))
            with code.loop(self.blocks) as block:
                self._transform_inputs(inputs, image, corner, block)
            with code.loop(code.share(self.columns, plan.part, part)) as c:
                column = part * plan.part + c
                with code.loop(chunks) as chunk:
                    self._transform_weights(weights, column, chunk)
                    with code.loops(self.products, self.tiles) as (product, t):
                        self._multiply(inputs, weights, sums, column, chunk, product, t)
                vectors = code.share(self.output.array.blocks, tile.vectors, column)
                with code.loops(vectors, *plan.cache_tile) as (j, *patch):
                    self._transform_sums(sums, image, corner, column, j, patch)
        return code.kernel("winograd", self.output.array, self.packing, **vars(plan))

    def _changing(self) -> list[int]:
        return [axis for axis, side in enumerate(self.sides) if side > 1]

    def _transform_inputs(
        self, inputs: Memory, image: Expr, corner: Sequence[Expr], block: Expr
    ) -> None:
        code, window, cache_tile = self.code, self.conv.window, self.plan.cache_tile

        def reach(patches: Sequence[int]) -> tuple[int, ...]:
            return window.reach([n * side for n, side in zip(patches, self.sides, strict=True)])

        source = self.conv.source.padded(window.before, reach(self.grid))
        footprint = Array((1, self.wide, *reach(cache_tile)), "int16", self.wide)
        x = staged(code, source, self.operands, footprint, (image, block, *corner)).memory
        between = code.scratch(Array((*self.spans, self.wide), "int16"))
        with code.loops(*cache_tile) as patch:
            row = block * (self.tiles * self.tile.rows) + ravel(patch, cache_tile)

            def read(at: Sequence[Expr], lane: Expr) -> Expr:
                return x(0, 0, *self._within(patch, at), lane)

            def write(at: Sequence[Expr], value: Value) -> None:
                with code.lanes(self.wide) as v:
                    code.store(inputs, (ravel(at, self.spans), row, v), value(v))

            passes = [(axis, self.plan.transforms[axis].of_input) for axis in self._changing()]
            along_axes(code, passes, self.spans, read, write, between)

    def _within(self, patch: Sequence[Expr], at: Sequence[Expr]) -> list[Expr]:
        """The place in the cache tile of an element of a patch."""
        return [i * side + k for i, side, k in zip(patch, self.sides, at, strict=True)]

    def _transform_weights(self, weights: Memory, column: Expr, chunk: Expr) -> None:
        code, taps, size = self.code, self.conv.window.kernel, weights.array.shape[-1]
        lanes = math.gcd(size, self.wide)
        between = code.scratch(Array((*self.spans, lanes), "int16"))
        with code.loops(self.steps, size // lanes) as (k, j):

            def read(at: Sequence[Expr], lane: Expr) -> Expr:
                step, tap = chunk * self.steps + k, ravel(at, taps)
                return self.weights(column, step, tap, 0, j * lanes + lane).astype("int16")

            def write(at: Sequence[Expr], value: Value) -> None:
                with code.lanes(lanes) as v:
                    code.store(weights, (ravel(at, self.spans), k, j * lanes + v), value(v))

            passes = [(axis, self.plan.transforms[axis].of_weights) for axis in self._changing()]
            along_axes(code, passes, taps, read, write, between)

    def _multiply(
        self,
        inputs: Memory,
        weights: Memory,
        sums: Memory,
        column: Expr,
        chunk: Expr,
        product: Expr,
        t: Expr,
    ) -> None:
        code, plan, tile, terms = self.code, self.plan, self.tile, self.op.terms
        run, chunks = self.wide // terms, self.blocks // plan.chunk

        def factors(
            step: Sequence[Expr], i: Expr, j: int, v: Expr, term: Expr
        ) -> tuple[Expr, Expr]:
            block, k = step
            row = ((chunk * plan.chunk + block) * self.tiles + t) * tile.rows + i
            within = (j * tile.lanes + v) * terms + term
            return inputs(product, row, k * terms + term), weights(product, block * run + k, within)

        def start(i: Expr, j: int, v: Expr) -> Expr:
            so_far = sums(product, t * tile.rows + i, j * tile.lanes + v)
            return tir.if_then_else(chunk > 0, so_far, tir.const(0, "int32"))

        panel, turn = (column * chunks + chunk, self.columns * chunks), product * self.tiles + t
        for stream in next_panel(self.weights, *panel, turn, self.products * self.tiles):
            code.fetch_all(stream.memory, stream.start, stream.size)
        total = accumulate(
            code, tile, (plan.chunk, run), factors, start=start if chunks > 1 else None
        )
        for j in range(tile.vectors):
            with code.unrolled(tile.rows) as i, code.lanes(tile.lanes) as v:
                code.store(sums, (product, t * tile.rows + i, j * tile.lanes + v), total(i, j, v))

    def _transform_sums(
        self,
        sums: Memory,
        image: Expr,
        corner: Sequence[Expr],
        column: Expr,
        j: Expr,
        patch: Sequence[Expr],
    ) -> None:
        code, lanes, transforms, bias = self.code, self.tile.lanes, self.plan.transforms, self.bias
        assert bias

        def read(at: Sequence[Expr], v: Expr) -> Expr:
            total = sums(ravel(at, self.spans), ravel(patch, self.plan.cache_tile), j * lanes + v)
            return tir.reinterpret("uint32", total)

        def write(at: Sequence[Expr], value: Value) -> None:
            position = [a + b for a, b in zip(corner, self._within(patch, at), strict=True)]
            axes = zip(position, self.conv.window.output, self.sides, strict=True)
            with code.when_all([i < n for i, n, side in axes if n % side]), code.lanes(lanes) as v:
                point = Point((image, Lane(column * self.tile.vectors + j, v, lanes), *position))
                self.output.write(
                    point, unscaled(transforms, value(v)) + bias(column, j * lanes + v)
                )

        passes = [(axis, t.of_products) for axis, t in enumerate(transforms) if t.span > 1]
        along_axes(
            code,
            passes,
            self.spans,
            read,
            write,
            code.scratch(Array((*self.spans, lanes), "uint32")),
        )
