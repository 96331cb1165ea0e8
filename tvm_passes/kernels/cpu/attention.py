"""Attention that never stores the scores: a tile of queries meets the keys one block at a time.

Each lane is a query, so a softmax needs no sum across lanes, and the keys and the values are the
scalars of both products, whatever their size. A query keeps the largest score so far, and sums
whose weights are relative to it. When it grows, they are scaled down. This is the method of
Milakov and Gimelshein's online softmax, as FlashAttention uses it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..._tvm import Expr, index, tir
from ...sizes import ceil_div
from ..kernel import Kernel
from ..specs import Array, Attention, widened
from ..specs.number_types import NumberTypes
from ..tir import functions as fn
from ..tir.builder import Vector
from ..tir.formulas import Output, evaluate
from ..tir.indexing import Lane, Point, tile_start
from .builder import CpuBuilder
from .conv.cache_tiles import channel_splits, shared_cycles
from .machine import Machine
from .matrices import ROWS, Matrix, staged_matrix
from .microkernel import Tile, accumulate

_BLOCK_BYTES = 16 << 10
"""Of one block's scores, which stay in the smallest L1 beside the queries or the sums."""
_MOST_VECTORS = 4
_SOFTMAX_CYCLES = 8
"""For a vector of scores."""
_COPY_CYCLES = 4
"""For a vector of the keys or the values."""


@dataclass(frozen=True)
class Tiles:
    """For so many vectors of queries."""

    keys: Tile
    values: Tile
    block: int
    """How many keys."""
    cycles: float

    @staticmethod
    def best(spec: Attention, tiles: Sequence[Tile], machine: Machine) -> Tiles:
        """Among `tiles`, which are all equally wide."""
        depth, (_, keys, columns) = spec.source.shape[2], spec.values.shape
        vectors = tiles[0].vectors
        size = ceil_div(keys, ceil_div(keys, _BLOCK_BYTES // (vectors * machine.vector_bytes)))

        def scoring(tile: Tile) -> float:
            return ceil_div(keys, tile.rows) * tile.cycles(depth)

        def weighing(tile: Tile) -> float:
            return ceil_div(columns, tile.rows) * tile.cycles(size) * keys / size

        first = min((tile for tile in tiles if tile.rows <= keys), key=scoring)
        second = min(tiles, key=weighing)
        cycles = scoring(first) + weighing(second) + keys * vectors * _SOFTMAX_CYCLES
        return Tiles(first, second, ceil_div(size, first.rows) * first.rows, cycles)


def _zero_if_nan(weight: Expr) -> Expr:
    return tir.Select(weight > 0, weight, fn.like(0, weight))


class _Queries:
    """The loops for one tile of queries, which starts at the vector `first` of them."""

    def __init__(self, loops: _Loops, tiles: Tiles, batch: Expr, first: Expr) -> None:
        code, spec, dtype = loops.code, loops.spec, loops.dtype
        self.loops, self.code, self.spec, self.dtype = loops, code, spec, dtype
        self.tiles, self.batch, self.first = tiles, batch, first
        self.lanes, self.width = lanes, width = tiles.keys.lanes, tiles.keys.width
        corner, shape = (batch, first * lanes, 0), (width, spec.source.shape[2])
        self.queries = staged_matrix(code, spec.source, loops.queries, corner, shape, dtype, ROWS)
        # The last tile of keys overlaps the one before it, which may be in the block before.
        self.scores = code.scratch(Array((tiles.keys.rows + tiles.block, width), dtype))
        columns = spec.values.shape[2]
        rows = max(ceil_div(columns, n) * n for n in (lanes, tiles.values.rows))
        self.sums = code.scratch(Array((rows, width), dtype))
        with code.loop(rows * width // lanes) as i, code.lanes(lanes) as v:
            code.store(self.sums, (0, i * lanes + v), tir.const(0, dtype))
        # A finite start keeps a block that is all masked from giving `-inf - -inf`.
        self.tops = self._each(float(np.finfo(dtype).min))
        self.totals = self._each(0)

    def _each(self, value: float) -> list[Vector]:
        count = self.tiles.keys.vectors
        return [self.code.filled(self.lanes, value, self.dtype) for _ in range(count)]

    def _score_at(self, key: Expr, j: int, lane: Expr) -> tuple[Expr, Expr]:
        return self.tiles.keys.rows + key, j * self.lanes + lane

    def add_block(self, number: Expr, keys: Matrix, values: Matrix) -> None:
        code, block = self.code, self.tiles.block
        start, count = number * block, code.share(self.spec.keys.shape[1], block, number)
        before = [code.map(lambda x: x, top) for top in self.tops]
        self._score(keys, start, count)
        shrinking = [
            code.map(lambda old, new: fn.exp_of_negative(old - new), *pair)
            for pair in zip(before, self.tops, strict=True)
        ]
        for total, factor, more in zip(self.totals, shrinking, self._weights(count), strict=True):
            code.update(total, lambda a, b, c: a * b + c, factor, more)
        self._add_values(values, start, count, shrinking)

    def _score(self, keys: Matrix, start: Expr, count: Expr) -> None:
        code, spec, tile, lanes = self.code, self.spec, self.tiles.keys, self.lanes
        with code.loop((count + tile.rows - 1) // tile.rows) as t:
            key = code.number(tile_start(start // tile.rows + t, tile.rows, spec.keys.shape[1]))

            def factors(step: Sequence[Expr], i: Expr, j: int, v: Expr, _: Expr) -> tuple:
                return keys(key + i, step[0]), self.queries(j * lanes + v, step[0])

            sums = accumulate(code, tile, [spec.source.shape[2]], factors).set_aside(spec.scores)
            with sums.rows(spec.scores) as i:
                for j, top in enumerate(self.tops):
                    with code.lanes(lanes) as v:
                        point = Point((self.batch, Lane(self.first + j, v, lanes), key + i))
                        x = code.hold(evaluate(spec.scores, self.loops.bias, point, sums(i, j, v)))
                        code.store(self.scores, self._score_at(key - start + i, j, v), x)
                        code.set(top, v, tir.Select(x > top[v], x, top[v]))

    def _weights(self, count: Expr) -> list[Vector]:
        """Turn the block's scores into weights, and return their sums."""
        code, sums = self.code, self._each(0)
        with code.loop(count) as key:
            for j, (top, total) in enumerate(zip(self.tops, sums, strict=True)):
                with code.lanes(self.lanes) as v:
                    at = self._score_at(key, j, v)
                    weight = code.hold(fn.exp_of_negative(self.scores(*at) - top[v]))
                    code.set(total, v, total[v] + weight)
                    kept = _zero_if_nan(weight) if self.spec.zeroes == "nan" else weight
                    code.store(self.scores, at, kept)
        return sums

    def _add_values(
        self, values: Matrix, start: Expr, count: Expr, shrinking: Sequence[Vector]
    ) -> None:
        code, tile, lanes = self.code, self.tiles.values, self.lanes
        if self.spec.zeroes == "nan":
            shrinking = [code.map(_zero_if_nan, factor) for factor in shrinking]
        with code.loop(ceil_div(self.spec.values.shape[2], tile.rows)) as t:

            def factors(step: Sequence[Expr], i: Expr, j: int, v: Expr, _: Expr) -> tuple:
                weight = self.scores(*self._score_at(step[0], j, v))
                return values(start + step[0], t * tile.rows + i), weight

            sums = accumulate(code, tile, [count], factors)
            with code.unrolled(tile.rows) as i:
                for j, factor in enumerate(shrinking):
                    with code.lanes(lanes) as v:
                        at = t * tile.rows + i, j * lanes + v
                        code.store(self.sums, at, self.sums(*at) * factor[v] + sums(i, j, v))

    def _factor(self, total: Expr, j: int, lane: Expr) -> Expr:
        """For a query's sums. Its total is 1 or more, unless it is NaN or all keys are masked."""
        factor, zero = fn.like(1, total) / total, fn.like(0, total)
        if flags := self.loops.flags:
            point = Point((self.batch, Lane(self.first + j, lane, self.lanes), index(0)))
            return tir.Select(flags.read(point).astype("int32") > 0, zero, factor)
        if self.spec.zeroes == "masked":
            return tir.Select(total < 0.5, zero, factor)
        return tir.Select(total > 0, factor, zero) if self.spec.zeroes else factor

    def write(self) -> None:
        """Divide by the totals, and transpose, so that a vector is of one query."""
        code, spec, lanes, dtype = self.code, self.spec, self.lanes, self.dtype
        factors, queries = code.local(self.width, dtype), spec.source.shape[1]
        for j, total in enumerate(self.totals):
            with code.lanes(lanes) as v:
                code.set(factors, j * lanes + v, self._factor(total[v], j, v))
        square = code.scratch(Array((lanes, lanes), dtype))
        with code.loops(len(self.totals), ceil_div(spec.shape[1], lanes)) as (j, block):

            def finished(v: Expr) -> list[Expr]:
                at = j * lanes + v
                return [self.sums(block * lanes + i, at) * factors[at] for i in range(lanes)]

            for i, vector in enumerate(code.transposed(code.vectors(lanes, finished), dtype)):
                with code.lanes(lanes) as v:
                    code.store(square, (i, v), vector[v])
            query = code.number((self.first + j) * lanes)
            token = code.number(self.batch // spec.heads * queries + query)
            count = code.number(tir.min(queries - query, index(lanes)))
            with code.loop(count) as i, code.lanes(lanes) as v:
                point = Point((self.batch % spec.heads, Lane(block, v, lanes), token + i))
                self.loops.output.write(point, square(i, v))


class _Loops:
    """The kernel's loops. Making one declares its arguments."""

    def __init__(self, code: CpuBuilder, spec: Attention, lanes: int) -> None:
        self.code, self.spec, self.dtype = code, spec, widened(spec.source.dtype)
        self.queries = code.arguments(spec.source.formula.operands, "queries")
        self.keys = code.arguments(spec.keys.formula.operands, "keys")
        self.values = code.arguments(spec.values.formula.operands, "values")
        self.bias = code.arguments(spec.scores.operands, "bias")
        self.flags = spec.flags and code.argument(spec.flags, "flags")
        self.output = Output(code, spec.epilogue, Array(spec.shape, self.dtype, lanes))

    def keys_and_values(self, batch: Expr) -> list[Matrix]:
        return [
            staged_matrix(
                self.code, x, operands, (batch, 0, 0), (x.shape[1], x.shape[2]), self.dtype
            )
            for x, operands in ((self.spec.keys, self.keys), (self.spec.values, self.values))
        ]

    def attend(self, tiles: Tiles, batch: Expr, first: Expr, matrices: list[Matrix]) -> None:
        queries = _Queries(self, tiles, batch, first)
        with self.code.loop(ceil_div(self.spec.keys.shape[1], tiles.block)) as number:
            queries.add_block(number, *matrices)
        queries.write()


def kernel(spec: Attention, machine: Machine) -> Kernel:
    instruction = machine.instruction(NumberTypes.exact(spec.source.dtype, 1))
    every, lanes = Tile.every(machine, instruction, instruction.lanes), instruction.lanes
    (batch, queries, depth), (_, keys, columns) = spec.source.shape, spec.values.shape
    vectors = ceil_div(queries, lanes)
    widest = min(vectors, _MOST_VECTORS, max(tile.vectors for tile in every))
    options = {
        n: Tiles.best(spec, [tile for tile in every if tile.vectors == n], machine)
        for n in range(1, widest + 1)
    }
    copying = keys * (depth + columns) / lanes * _COPY_CYCLES

    def plan(size: int) -> tuple[float, int, int]:
        """The cycles, the vectors to a tile and the tiles to a task."""
        full, rest = divmod(vectors, size)
        cycles = full * options[size].cycles + (options[rest].cycles if rest else 0)
        count = ceil_div(vectors, size)
        return min(
            (shared_cycles(tasks, copying + cycles * part / count, machine), size, part)
            for part, tasks in channel_splits(count, batch, machine)
        )

    cycles, size, part = min(map(plan, options))
    code, (full, rest), count = CpuBuilder(machine), divmod(vectors, size), ceil_div(vectors, size)
    loops = _Loops(code, spec, lanes)
    with code.grid((batch, ceil_div(count, part)), int(cycles)) as (matrix, share):
        matrices = loops.keys_and_values(matrix)
        with code.loop(code.share(count, part, share)) as i:
            number = code.number(share * part + i)
            with code.when(not rest or number < full):
                loops.attend(options[size], matrix, number * size, matrices)
            if rest:
                with code.otherwise():
                    loops.attend(options[rest], matrix, index(full * size), matrices)
    tiles = options[size]
    return code.kernel(spec.name, loops.output.array, **vars(tiles) | {"cycles": cycles})
