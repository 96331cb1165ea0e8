"""The loops of a product on the tensor cores, for float16 and for bytes alike.

Both matrices have their depth contiguous. A block copies a step of each to a stage of shared
memory, asynchronously and several steps ahead. Each warp loads its share of that and multiplies it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._tvm import Expr, dtype_of, index, tir
from ...sizes import ceil_div
from ..instruction import Instruction
from ..specs import Array
from ..tir.builder import Vector
from . import ptx
from .builder import GpuBuilder, split
from .tensor_plan import SLICE, Tiles

_CHUNK, _BANKS = 16, 128
"""Bytes: a row of one of `load_matrices`'s matrices, and what shared memory reads at once."""


class Piece(NamedTuple):
    """What one copy moves."""

    first: Expr
    """The load of its first element."""
    guards: Sequence[tuple[Expr, float]] = ()
    """Each is a condition, and the value of every element if that fails. The outermost is first."""


Matrix = Callable[[Expr, Expr, Expr, Expr], Piece]
"""Takes a group, a row (of the right matrix: a column), a step, and a piece within the step."""
Write = Callable[[Expr, Expr, Expr, Vector], None]
"""Takes a group, a row, a column, and the sums from that column on."""


def multiply(
    code: GpuBuilder, tiles: Tiles, row: Instruction, left: Matrix, right: Matrix, write: Write
) -> None:
    s = tiles.sizes
    if tiles.splits == 1:
        return _Block(code, tiles, row).run(left, right, lambda _, *rest: write(*rest))
    parts = code.scratch(Array((tiles.splits, s.groups, s.rows, s.columns), row.summed))

    def keep(part: Expr, group: Expr, i: Expr, column: Expr, sums: Vector) -> None:
        with code.lanes(sums.lanes) as v:
            code.store(parts, (part, group, i, column + v), sums[v])

    _Block(code, tiles, row).run(left, right, keep)
    # In a fixed order, unlike atomic adds, so that every call gives the same bits.
    lanes = math.gcd(s.columns, 4)
    with code.each(s.groups, s.rows, s.columns // lanes) as (group, i, j):
        total = code.filled(lanes, 0, row.summed)
        with code.unrolled(tiles.splits) as part, code.lanes(lanes) as v:
            code.set(total, v, total[v] + parts(part, group, i, j * lanes + v))
        write(group, i, j * lanes, total)


def _at_most(i: Expr, most: int, reach: int) -> Expr:
    """`i`, which is under `reach`, clamped."""
    return tir.min(i, index(most)) if reach - 1 > most else i


class _Block:
    """Where a tile sticks out, it repeats the last row or the last vector of columns, and writes
    the same results twice. So the epilogue has no branch, and its loads can all be in flight."""

    def __init__(self, code: GpuBuilder, tiles: Tiles, instruction: Instruction) -> None:
        self.code, self.tiles, self.instruction = code, tiles, instruction
        self.high = tiles.rows // tiles.down // instruction.rows
        self.wide = tiles.columns // tiles.across // instruction.lanes
        """A warp's tile, in the instruction's."""
        self.run_length = 2 * min(self.wide, 4)
        """Neighbouring columns whose sums end up in one thread."""
        self.lanes = math.gcd(self.run_length, tiles.sizes.columns)

    def run(self, left: Matrix, right: Matrix, write: Callable[..., None]) -> None:
        code, t = self.code, self.tiles
        with code.launch(math.prod(t.grid), t.threads) as (block, self.thread):
            self.part, self.group, top, side = split(block, t.grid)
            self.top, self.side = top * t.rows, side * t.columns
            self.y, self.x, self.lane = split(self.thread, (t.down, t.across, 32))
            self.shared = ptx.shared_memory(code, t.stages * t.stage_bytes)
            self.sums = code.filled(4 * self.high * self.wide, 0, self.instruction.summed)
            self._pipeline(left, right)
            self._write(write)

    def _pipeline(self, left: Matrix, right: Matrix) -> None:
        code, t = self.code, self.tiles
        # A stage is filled again while the next is multiplied.
        ahead = t.stages - (t.steps > t.stages)

        def stage(step: Expr) -> Expr:
            number = split(step, (ceil_div(t.steps, t.stages), t.stages))[1]
            return code.hold(self.shared + number.astype("int32") * t.stage_bytes)

        def fetch(step: Expr) -> None:
            start, step = stage(step), self.part * t.steps + step
            self._copy(left, self._row, t.rows, start, step)
            self._copy(right, self._permuted_column, t.columns, start + t.rows * t.step, step)

        with code.loop(ahead) as step:
            fetch(step)
            ptx.end_group(code)
        with code.loop(t.steps) as step:
            ptx.wait(code, ahead - 1)
            code.barrier()
            operands = self._load(start := stage(step), 0)
            if ahead < t.steps:
                with code.when(step < t.steps - ahead):
                    fetch(step + ahead)
            ptx.end_group(code)
            for k in range(SLICE, t.step, SLICE):
                operands, ready = self._load(start, k), operands
                self._multiply(*ready)
            self._multiply(*operands)

    def _row(self, i: Expr) -> Expr:
        t = self.tiles
        return _at_most(self.top + i, t.sizes.rows - 1, t.grid[2] * t.rows)

    def _column(self, first: Expr) -> Expr:
        """For the first column of a vector."""
        t = self.tiles
        reach = t.grid[3] * t.columns - self.lanes + 1
        return _at_most(self.side + first, t.sizes.columns - self.lanes, reach)

    def _permuted_column(self, i: Expr) -> Expr:
        """The column that a stage holds in row `i`. An instruction leaves a thread two neighbouring
        sums. In this order, those of several instructions are neighbours too, and make a vector."""
        run = self.run_length
        sizes = self.tiles.columns // (4 * run), run // 2, 4, 2
        outer, instruction, thread, pair = split(i, sizes)
        vector, lane = split(2 * instruction + pair, (run // self.lanes, self.lanes))
        return self._column((outer * 4 + thread) * run + vector * self.lanes) + lane

    def _offset(self, row: Expr, byte: Expr) -> Expr:
        """Within a tile. Each row has its chunks in another order, so that those of a matrix's
        eight rows lie in different banks. The order repeats every eight rows."""
        step, (row, byte) = self.tiles.step, (index(x).astype("int32") for x in (row, byte))
        return row * step + (byte ^ ((row * step // _BANKS * _CHUNK) & (step - _CHUNK)))

    def _copy(
        self, matrix: Matrix, origin: Callable[[Expr], Expr], rows: int, start: Expr, step: Expr
    ) -> None:
        """Neighbouring threads take neighbouring pieces. Past the depth, a stage is zero."""
        code, t, size = self.code, self.tiles, self.tiles.sizes.piece
        pieces = t.step // size
        together = t.threads // pieces
        first, piece = split(self.thread, (together, pieces))
        is_ragged = t.splits * t.steps * t.step > t.sizes.depth
        end = [(step * pieces + piece < t.sizes.depth // size, 0.0)] * is_ragged
        with code.when(rows >= together or first < rows):
            for row in range(0, rows, together):
                found = matrix(self.group, origin(first + row), step, piece)
                address = start + self._offset(first + row, piece * size)
                self._copy_piece(address, found.first, [*end, *found.guards])

    def _copy_piece(self, address: Expr, first: Expr, guards: Sequence[tuple[Expr, float]]) -> None:
        code, size = self.code, self.tiles.sizes.piece
        words = [_word(fill, dtype_of(first)) for _, fill in guards]
        if not any(words):
            is_inside = not guards or tir.all(*(condition for condition, _ in guards))
            return ptx.copy(code, address, first, size, is_inside)
        with code.when(guards[0][0]):
            self._copy_piece(address, first, guards[1:])
        with code.otherwise():
            ptx.fill(code, address, words[0], size)

    def _load(self, start: Expr, k: int) -> tuple[Vector, Vector]:
        """The operands of the warp's instructions, for the slice that begins at byte `k`."""
        t, (upper, lower, row) = self.tiles, split(self.lane, (2, 2, 8))
        left = self._offset(self.y * (t.rows // t.down) + 8 * lower + row, k + _CHUNK * upper)
        right = self._offset(self.x * (t.columns // t.across) + 8 * upper + row, k + _CHUNK * lower)

        def loaded(count: int, address: Expr) -> Vector:
            words = self.code.local(4 * count, "uint32")
            for i in range(count):
                registers = [words[4 * i + j] for j in range(4)]
                ptx.load_matrices(self.code, registers, address + 16 * i * t.step)
            return words

        return (
            loaded(self.high, start + left),
            loaded(self.wide // 2, start + t.rows * t.step + right),
        )

    def _multiply(self, a: Vector, b: Vector) -> None:
        with self.code.unrolled(self.high) as i, self.code.unrolled(self.wide) as j:
            rows = (2 * ((2 * i + lower) * self.wide + j) for lower in (0, 1))
            sums = [self.sums[first + pair] for first in rows for pair in (0, 1)]
            operands = [a[4 * i + n] for n in range(4)], [b[2 * j], b[2 * j + 1]]
            ptx.multiply_add(self.code, self.instruction, sums, *operands)

    def _write(self, write: Callable[..., None]) -> None:
        code, t, run, lanes = self.code, self.tiles, self.run_length, self.lanes
        row, thread = split(self.lane, (8, 4))
        with (
            code.unrolled(2 * self.wide // run) as outer,
            code.unrolled(2 * self.high) as i,
            code.unrolled(run // lanes) as vector,
        ):
            down = self._row(self.y * (t.rows // t.down) + 8 * i + row)
            across = self.x * (t.columns // t.across) + (outer * 4 + thread) * run + vector * lanes
            sums = Vector(self.sums.buffer, lanes, 2 * self.wide * i + outer * run + vector * lanes)
            write(self.part, self.group, down, self._column(across), sums)


def _word(value: float, dtype: str) -> int:
    """Four bytes of that value."""
    return int(np.full(4, value).astype(dtype).view(np.uint32)[0])
