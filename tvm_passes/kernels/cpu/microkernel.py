"""The microkernel: the loop of multiply-adds of all convolutions and dense layers, and its cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from ..._tvm import Expr, index, llvm_intrinsic, prefetch, tir
from ...sizes import ceil_div, itemsize
from ..instruction import Instruction
from ..specs import Formula, widened
from ..specs.number_types import FLOAT16_TERMS
from ..tir.builder import Memory, Vector
from ..tir.indexing import ravel
from .builder import LINE, CpuBuilder
from .machine import Machine
from .multiply_add import FORMS, as_operands

_BURST = 8
"""Vectors of a stream that are fetched at a time. More would stall the loads."""
_MOST_HIDDEN = 1 << 24
"""The largest number that `hidden` takes: it passes through float32."""
_CARRY_CYCLES = 4
"""To add a vector of float16 sums to their float32 totals."""
_L1_BYTES = 24 << 10
_L2_BYTES_PER_CYCLE = 24
"""Or half a vector, if that is more."""
_CACHED_BYTES = 64 << 10
"""Smaller weights are not worth fetching ahead."""
_UNROLLED_OPERATIONS = 8
"""An epilogue with more operations is long enough to hide the cost of a loop over the rows."""


@dataclass(frozen=True)
class Tile:
    """A register tile: sums that are held in registers, and the instruction that adds to them."""

    rows: int
    vectors: int
    lanes: int
    instruction: Instruction
    scalar_cost: float = 0.5
    """The cost of loading a row's scalar, if a vector of weights costs 1. x86 broadcasts it."""
    in_order: bool = False

    def __str__(self) -> str:
        shape = f"{self.rows} rows x {self.vectors} vectors x {self.lanes} lanes"
        return f"{shape}, {self.instruction.name}"

    @staticmethod
    def every(machine: Machine, instruction: Instruction, lanes: int, run: int = 1) -> list[Tile]:
        """`run` is the extent of the innermost loop, whose inputs lie side by side."""
        waits = machine.waits_for_lines and run * itemsize(instruction.multiplied[0]) >= LINE
        cost = Tile.scalar_cost if machine.scalars == "memory" and not waits else 1.5
        if machine.in_order:
            cost = 1 / run if _is_one_load(instruction, run) else 0.5
        shapes = machine.register_tiles(instruction)
        return [Tile(*each, lanes, instruction, cost, machine.in_order) for each in shapes]

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, terms: float) -> float:
        """For sums of `terms` products each, with clearing and storing them.

        A step is bound by its instructions, by its loads, of which a core starts two a cycle, or by
        the wait for the step before. The share for the loop and its loads settles ties.

        A Cortex-A53 loads half a vector in the time of one multiply-add, and does nothing else
        meanwhile. So there the loads, and the wait for weights from L2, are added.
        """
        rows, vectors, op = self.rows, self.vectors, self.instruction
        steps, weight_bytes = terms / op.terms, self.width * op.terms * itemsize(op.multiplied[1])
        step = max(rows * vectors * op.cycles, (rows + vectors) / 2, op.latency + 0.5)
        speed = max(_L2_BYTES_PER_CYCLE, self.lanes * itemsize(op.summed) // 2)
        from_l2 = weight_bytes / speed if steps * weight_bytes > _L1_BYTES else 0
        if self.in_order:
            loads = vectors + rows * self.scalar_cost
            step = max(rows * vectors * op.cycles, op.latency) + loads + from_l2
        else:
            step = max(step, from_l2) + (1 + rows * self.scalar_cost + vectors) / 8
        carries = math.ceil(terms / FLOAT16_TERMS) if op.summed == "float16" else 0
        each_sum = 1 + carries * _CARRY_CYCLES
        return steps * step + rows * vectors * each_sum + 10


def _is_one_load(op: Instruction, run: Expr) -> bool:
    """Whether the inputs of so many steps fill a vector, whose lanes the instruction can take."""
    return not op.intrinsic and isinstance(run, int) and run == op.lanes


@dataclass(frozen=True, eq=False)
class Stream:
    """Elements that will be needed after this tile, and are fetched while it is computed."""

    memory: Memory
    start: Expr
    size: int


def next_panel(weights: Memory, panel: Expr, panels: int, tile: Expr, tiles: int) -> list[Stream]:
    """Of `tiles` tiles that use the same panel of the weights, each fetches a share of the next."""
    size = weights.array.size // panels
    share = ceil_div(size, tiles)
    is_needed = weights.array.bytes > _CACHED_BYTES
    return [Stream(weights, (panel + 1) * size + tile * share, share)] * is_needed


Factors = Callable[[Expr, int, Expr, Expr], tuple[Expr, ...]]
"""Takes a row, a vector, a lane and a term. Gives the input, and the weight or what it is made."""


class Sums:
    """A tile's values. Each of its columns of vectors is a buffer of its own."""

    def __init__(
        self, code: CpuBuilder, tile: Tile, start: Callable[[Expr, int, Expr], Expr] | None = None
    ) -> None:
        """They begin at `start(row, vector, lane)`, or at zero."""
        self.code, self.tile, dtype = code, tile, tile.instruction.summed
        self._columns = [code.local(tile.rows * tile.lanes, dtype) for _ in range(tile.vectors)]
        for j, column in enumerate(self._columns):
            with code.unrolled(tile.rows) as row, code.lanes(tile.lanes) as lane:
                value = start(row, j, lane) if start else tir.const(0, dtype)
                code.set(column, row * tile.lanes + lane, value)

    def __call__(self, row: Expr, vector: int, lane: Expr) -> Expr:
        return self._columns[vector][row * self.tile.lanes + lane]

    def vector(self, row: Expr, vector: int) -> Vector:
        return Vector(self._columns[vector].buffer, self.tile.lanes, row * self.tile.lanes)

    def add(self, row: Expr, vector: int, lane: Expr, a: Expr, b: Expr) -> None:
        """Add one product to one lane, in plain code."""
        op = self.tile.instruction
        a, b = (x.astype(t).astype(op.summed) for x, t in zip((a, b), op.multiplied, strict=True))
        total = self(row, vector, lane) + a * b
        self.code.set(self._columns[vector], row * self.tile.lanes + lane, total)

    def add_step(self, factors: Factors, is_dense: bool = False) -> None:
        """One instruction for each vector of the tile. `is_dense` says that each row's terms lie
        right after those of the row before."""
        code, tile, op = self.code, self.tile, self.tile.instruction
        if not op.intrinsic:
            with code.unrolled(tile.rows) as row, code.lanes(tile.lanes) as lane:
                for j, term in product(range(tile.vectors), range(op.terms)):
                    self.add(row, j, lane, *factors(row, j, lane, term))
            return

        def weights_of(j: int) -> list[Vector]:
            # The first lane's terms run on into the other lanes' weights.
            size = op.lanes * op.terms
            return code.vectors(size, lambda t: as_operands(op, *factors(0, j, 0, t)[1:]))

        def input_of(row: int, rows: int) -> Vector:
            size, dtype = rows * op.terms, op.multiplied[0]
            return code.vector(size, lambda t: factors(row, 0, 0, t)[0].astype(dtype))

        weights = [*map(weights_of, range(tile.vectors))]
        # NEON multiplies by one lane of a register, so that a load can serve several rows.
        is_shared = is_dense and code.machine.scalars == "vectors" and tile.rows % op.lanes == 0
        shared = [input_of(row, op.lanes) for row in range(0, tile.rows * is_shared, op.lanes)]
        for first in range(0, tile.rows, op.rows):
            rows = range(first, first + op.rows)
            inputs = [
                Vector(shared[row // op.lanes].buffer, op.terms, row % op.lanes * op.terms)
                if shared
                else input_of(row, 1)
                for row in rows
            ]
            for j, operands in enumerate(weights):
                FORMS[op.form](code, op, [self.vector(row, j) for row in rows], inputs, operands)

    def add_steps(self, factors: Callable[[Expr], Factors], count: int) -> None:
        """So many steps, whose inputs lie side by side: one load for each row serves them all."""
        code, tile = self.code, self.tile
        rows, columns = range(tile.rows), range(tile.vectors)
        inputs = code.vectors(count, lambda k: [factors(k)(row, 0, 0, 0)[0] for row in rows])
        for k, j, row in product(range(count), columns, rows):
            with code.lanes(tile.lanes) as v:
                self.add(row, j, v, inputs[row][k], factors(k)(row, j, v, 0)[1])

    def transpose(self) -> None:
        """To or from the order of an instruction that keeps squares of two rows by two lanes."""
        code, tile, op = self.code, self.tile, self.tile.instruction
        if op.form != "matrix" or not op.intrinsic:
            return
        for j, row in product(range(tile.vectors), range(0, tile.rows, 2)):
            pair = self.vector(row, j), self.vector(row + 1, j)
            places = ([(each, lane + k) for each in pair for k in (0, 1)] for lane in (0, 2))
            halves = [code.gathered(each, 0, op.summed) for each in places]
            for vector, half in zip(pair, halves, strict=True):
                code.update(vector, lambda _, new: new, half)

    def widened(self, are_zeros: bool = False) -> Sums:
        """These sums in float32, if they are float16. With `are_zeros`, new ones of that shape."""
        op = self.tile.instruction
        if (dtype := widened(op.summed)) == op.summed:
            return self
        tile = replace(self.tile, instruction=replace(op, summed=dtype))
        return Sums(self.code, tile, None if are_zeros else lambda *at: self(*at).astype(dtype))

    def carry(self, parts: Sums) -> None:
        """Add float16 `parts` to these sums, and clear them."""
        code, tile = self.code, self.tile
        for j in range(tile.vectors):
            with code.unrolled(tile.rows) as row:
                part = parts.vector(row, j)
                code.update(self.vector(row, j), lambda a, b: a + b.astype("float32"), part)
                code.update(part, lambda _: tir.const(0, "float16"))

    def set_aside(self, epilogue: Formula) -> Sums:
        """A copy, if `rows` would loop over it. Sums that a loop indexes lie in memory, where LLVM
        may also leave them while they are being made."""
        is_short = epilogue.operations <= _UNROLLED_OPERATIONS
        return self if is_short else Sums(self.code, self.tile, self)

    def rows(self, epilogue: Formula) -> AbstractContextManager[Expr]:
        """A loop that is unrolled, and so reads the registers, if the epilogue is short."""
        is_short = epilogue.operations <= _UNROLLED_OPERATIONS
        return (self.code.unrolled if is_short else self.code.loop)(self.tile.rows)


def accumulate(
    code: CpuBuilder,
    tile: Tile,
    steps: Sequence[Expr],
    factors: Callable[[Sequence[Expr], Expr, int, Expr, Expr], tuple[Expr, ...]],
    streams: Sequence[Stream] = (),
    each_pass: Callable[[Sequence[Expr]], None] = lambda _: None,
    start: Callable[[Expr, int, Expr], Expr] | None = None,
    is_dense: bool = False,
    most_steps: Sequence[int] = (),
    upcoming: Callable[[Sequence[Expr]], Expr] | None = None,
) -> Sums:
    """Sum the products of `factors(step, row, vector, lane, term)`, an input and a weight, over
    nested loops with the extents `steps`. Each step takes the instruction's number of terms.

    `each_pass` is called before the innermost loop, with the indices of the others. `most_steps`
    are bounds for the extents, unless all are constants. `upcoming(step)` is an input that a later
    pass needs. It is fetched into L1 if the machine `waits_for_lines`.
    """
    sums = Sums(code, tile, start)
    sums.transpose()
    most = most_steps or steps
    carried = _carried_loop(most) if tile.instruction.summed == "float16" else None
    totals = sums if carried is None else sums.widened(are_zeros=True)
    last = max((i for i, n in enumerate(steps) if not isinstance(n, int) or n > 1), default=0)
    step: list[Expr] = []
    with ExitStack() as loops:
        for depth, extent in enumerate(steps):
            streams = _fetched(code, streams, step, steps) if depth <= last else streams
            if depth == last:
                each_pass(step)
                can_hide = isinstance(extent, int) and 1 < extent <= _MOST_HIDDEN
                if can_hide and not code.machine.fused:
                    # LLVM would unroll the loop, and spill the products of all its steps.
                    extent = hidden(extent)
            if tile.in_order and depth == len(steps) - 1 and _is_one_load(tile.instruction, extent):
                _fetched(code, streams, step, steps[:-1])
                sums.add_steps(lambda k: partial(factors, [*step, k]), extent)
                return totals
            if depth == carried:
                step.append(loops.enter_context(_in_parts(totals, sums, extent, most[depth:])))
            else:
                step.append(loops.enter_context(code.loop(extent)))
        _fetched(code, streams, step, steps)
        if upcoming and code.machine.waits_for_lines:
            code.emit(prefetch(upcoming(step), to_write=False))
        sums.add_step(partial(factors, step), is_dense)
    sums.transpose()
    return totals


def _carried_loop(steps: Sequence[int]) -> int | None:
    """The innermost loop whose products are too many to be summed in float16."""
    return max((i for i in range(len(steps)) if math.prod(steps[i:]) > FLOAT16_TERMS), default=None)


@contextmanager
def _in_parts(totals: Sums, sums: Sums, extent: Expr, most: Sequence[int]) -> Iterator[Expr]:
    """A loop that carries `sums` into `totals` before they get too long. `most` are the bounds of
    its extent, and of those of the loops in it."""
    code, parts = sums.code, ceil_div(most[0], FLOAT16_TERMS // math.prod(most[1:]))
    size = ceil_div(most[0], parts)
    with code.loop(parts) as part:
        if isinstance(extent, int):
            count = code.share(extent, size, part)
        else:
            count = code.number(tir.min(extent - part * size, index(size)))
        with code.loop(count) as i:
            yield part * size + i
        totals.carry(sums)


def _fetched(
    code: CpuBuilder, streams: Sequence[Stream], step: Sequence[Expr], steps: Sequence[Expr]
) -> list[Stream]:
    """Fetch the streams that the loops so far cut finely enough, and return the others."""
    known = [(0, 1), *((i, n) for i, n in zip(step, steps, strict=False) if isinstance(n, int))]
    at, extents = zip(*known, strict=True)
    others = []
    for stream in streams:
        share = ceil_div(stream.size, math.prod(extents))
        most = max(_BURST * code.machine.vector_bytes, LINE) // stream.memory.array.itemsize
        if share > most and len(step) < len(steps):
            others.append(stream)
        else:
            start = stream.start + ravel(at, extents) * share
            code.fetch_all(stream.memory, start, min(share, most))
    return others


def hidden(number: int) -> Expr:
    """A positive number behind a fence, so that LLVM cannot optimise for it."""
    length = tir.const(float(number), "float32")
    fenced = llvm_intrinsic("float32", "llvm.arithmetic.fence", length).astype("int32")
    return tir.min(tir.max(fenced, 1), _MOST_HIDDEN).astype("int64")
