"""The microkernel: the loop of multiply-adds of all convolutions and dense layers, and its cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product

from ..._tvm import Expr, dtype_of, llvm_intrinsic, tir
from ...sizes import ceil_div, itemsize
from ..instruction import Instruction
from ..specs import Formula
from ..tir.builder import Memory, Vector
from ..tir.indexing import ravel
from .builder import LINE, CpuBuilder, whole
from .machine import Machine

_BURST = 8
"""Vectors of a stream that are fetched at a time. More would stall the loads."""
_MOST_HIDDEN = 1 << 24
"""The largest number that `hidden` takes: it passes through float32."""
_L1_BYTES = 24 << 10
_L2_BYTES_PER_CYCLE = 24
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

    def __str__(self) -> str:
        shape = f"{self.rows} rows x {self.vectors} vectors x {self.lanes} lanes"
        return f"{shape}, {self.instruction.name}"

    @staticmethod
    def every(machine: Machine, instruction: Instruction, lanes: int) -> list[Tile]:
        cost = Tile.scalar_cost if machine.scalars == "memory" else 1.5
        return [Tile(*each, lanes, instruction, cost) for each in machine.register_tiles()]

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, terms: float) -> float:
        """For sums of `terms` products each, with clearing and storing them.

        A step is bound by its instructions, by its loads, of which a core starts two a cycle, or by
        the wait for the step before. The share for the loop and its loads settles ties.
        """
        rows, vectors, op = self.rows, self.vectors, self.instruction
        steps, weight_bytes = terms / op.terms, self.width * op.terms * itemsize(op.multiplied[1])
        step = max(rows * vectors * op.cycles, (rows + vectors) / 2, op.latency + 0.5)
        if steps * weight_bytes > _L1_BYTES:
            step = max(step, weight_bytes / _L2_BYTES_PER_CYCLE)
        return steps * (step + (1 + rows * self.scalar_cost + vectors) / 8) + rows * vectors + 10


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


class Sums:
    """A tile's values, from zero. Each of its columns of vectors is a buffer of its own."""

    def __init__(self, code: CpuBuilder, tile: Tile) -> None:
        self.code, self.tile, dtype = code, tile, tile.instruction.summed
        self._columns = [code.local(tile.rows * tile.lanes, dtype) for _ in range(tile.vectors)]
        for column in self._columns:
            with code.unrolled(tile.rows) as row, code.lanes(tile.lanes) as lane:
                code.set(column, row * tile.lanes + lane, tir.const(0, dtype))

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

    def add_step(self, row: Expr, factors: Callable[[int, Expr, Expr], tuple[Expr, Expr]]) -> None:
        """One instruction for each vector of a row. `factors` takes a vector, a lane and a term.

        A tile that is narrower than the intrinsic gets the same arithmetic in plain code.
        """
        code, tile, op = self.code, self.tile, self.tile.instruction
        if not op.intrinsic or tile.lanes != op.lanes:
            with code.lanes(tile.lanes) as lane:
                for j, term in product(range(tile.vectors), range(op.terms)):
                    self.add(row, j, lane, *factors(j, lane, term))
            return

        left, right = op.multiplied

        def add_vector(j: int) -> None:
            # The first lane's terms run on into the other lanes' weights.
            x = code.vector(op.terms, lambda t: factors(j, 0, t)[0].astype(left))
            w = code.vector(op.lanes * op.terms, lambda t: factors(j, 0, t)[1].astype(right))
            # One lane's terms are one word, which the CPU broadcasts as it loads.
            word = tir.reinterpret(f"int{8 * op.terms * itemsize(left)}", whole(x))
            operands = tir.reinterpret(f"{left}x{w.lanes}", tir.Broadcast(word, op.lanes)), whole(w)
            sums = whole(vector := self.vector(row, j))
            call = partial(llvm_intrinsic, dtype_of(sums), op.intrinsic)
            total = call(sums, *operands) if op.accumulates else sums + call(*operands)
            code.assign(vector.buffer, sums.indices, total)

        for j in range(tile.vectors):
            add_vector(j)

    def rows(self, epilogue: Formula) -> AbstractContextManager[Expr]:
        """A loop that is unrolled, and so reads the registers, if the epilogue is short."""
        is_short = epilogue.operations <= _UNROLLED_OPERATIONS
        return (self.code.unrolled if is_short else self.code.loop)(self.tile.rows)


def accumulate(
    code: CpuBuilder,
    tile: Tile,
    steps: Sequence[Expr],
    factors: Callable[[Sequence[Expr], Expr, int, Expr, Expr], tuple[Expr, Expr]],
    streams: Sequence[Stream] = (),
    each_pass: Callable[[Sequence[Expr]], None] = lambda _: None,
) -> Sums:
    """Sum the products of `factors(step, row, vector, lane, term)`, an input and a weight, over
    nested loops with the extents `steps`. Each step takes the instruction's number of terms.

    `each_pass` is called before the innermost loop, with the indices of the others.
    """
    sums = Sums(code, tile)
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
            step.append(loops.enter_context(code.loop(extent)))
        _fetched(code, streams, step, steps)
        with code.unrolled(tile.rows) as i:
            sums.add_step(i, partial(factors, step, i))
    return sums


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
