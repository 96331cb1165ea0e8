"""The loop of multiply-adds that convolutions and dense layers share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from ..._tvm import Expr, tir
from ..specs.array import ceil_div, ravel
from ..specs.formula import Formula
from ..tir.builder import Memory, Vector
from .builder import LINE, VectorCode
from .machine import Machine

_BURST = 8
"""Vectors of a stream that are fetched at a time. More would stall the loads."""
_MOST_HIDDEN = 1 << 24
"""float32 holds every whole number up to it."""
_L1_BYTES = 24 << 10
_L2_BYTES_PER_CYCLE = 24
_CACHED_BYTES = 64 << 10
"""Smaller weights are not worth fetching ahead."""
_UNROLLED_OPERATIONS = 8
"""An epilogue of more is long enough to hide its loop."""


@dataclass(frozen=True)
class Tile:
    """Sums that are held in registers."""

    rows: int
    vectors: int
    lanes: int
    scalar_cost: float = 0.5
    """Of loading a row's scalar, beside a vector of weights. x86 does it as it multiplies."""

    @staticmethod
    def every(machine: Machine, lanes: int) -> list[Tile]:
        cost = Tile.scalar_cost if machine.scalars == "memory" else 1.5
        return [Tile(rows, vectors, lanes, cost) for rows, vectors in machine.register_tiles()]

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, steps: float) -> float:
        """For so many multiply-adds on each register, with clearing and storing the sums.

        A core starts two multiply-adds and two loads a cycle, and waits four cycles for a result.
        The term for the loop and its loads settles ties.
        """
        rows, vectors, weight_bytes = self.rows, self.vectors, 4 * self.width
        step = max(rows * vectors / 2, (rows + vectors) / 2, 4.5)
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

    def __init__(self, code: VectorCode, tile: Tile, dtype: str) -> None:
        self.code, self.tile, self.dtype = code, tile, dtype
        self._columns = [code.local(tile.rows * tile.lanes, dtype) for _ in range(tile.vectors)]
        for column in self._columns:
            with code.unrolled(tile.rows) as row, code.lanes(tile.lanes) as lane:
                code.set(column, row * tile.lanes + lane, tir.const(0, dtype))

    def __call__(self, row: Expr, vector: int, lane: Expr) -> Expr:
        return self._columns[vector][row * self.tile.lanes + lane]

    def vector(self, row: int, vector: int) -> Vector:
        return Vector(self._columns[vector].buffer, self.tile.lanes, row * self.tile.lanes)

    def add(self, row: Expr, vector: int, lane: Expr, a: Expr, b: Expr) -> None:
        total = self(row, vector, lane) + a.astype(self.dtype) * b.astype(self.dtype)
        self.code.set(self._columns[vector], row * self.tile.lanes + lane, total)

    def rows(self, epilogue: Formula) -> AbstractContextManager[Expr]:
        """A loop that is unrolled, and so reads the registers, if the epilogue is short."""
        is_short = epilogue.operations <= _UNROLLED_OPERATIONS
        return (self.code.unrolled if is_short else self.code.loop)(self.tile.rows)


def accumulate(
    code: VectorCode,
    tile: Tile,
    dtype: str,
    steps: Sequence[Expr],
    factors: Callable[[Sequence[Expr], Expr, int, Expr], tuple[Expr, Expr]],
    streams: Sequence[Stream] = (),
    each_pass: Callable[[Sequence[Expr]], None] = lambda _: None,
) -> Sums:
    """Sum `factors(step, row, vector, lane)` over nested loops with the extents `steps`.

    `each_pass` is called before the innermost loop, with the indices of the others.
    """
    sums = Sums(code, tile, dtype)
    last = max((i for i, n in enumerate(steps) if not isinstance(n, int) or n > 1), default=0)
    step: list[Expr] = []
    with ExitStack() as loops:
        for depth, extent in enumerate(steps):
            streams = _fetched(code, streams, step, steps) if depth <= last else streams
            if depth == last:
                each_pass(step)
                if (
                    not code.machine.fused
                    and isinstance(extent, int)
                    and 1 < extent <= _MOST_HIDDEN
                ):
                    # LLVM would unroll the loop, and spill the products of all its steps.
                    extent = hidden(extent)
            step.append(loops.enter_context(code.loop(extent)))
        _fetched(code, streams, step, steps)
        with code.unrolled(tile.rows) as i, code.lanes(tile.lanes) as lane:
            for j in range(tile.vectors):
                sums.add(i, j, lane, *factors(step, i, j, lane))
    return sums


def _fetched(
    code: VectorCode, streams: Sequence[Stream], step: Sequence[Expr], steps: Sequence[Expr]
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
    fenced = tir.call_llvm_pure_intrin("float32", "llvm.arithmetic.fence", length).astype("int32")
    return tir.min(tir.max(fenced, 1), _MOST_HIDDEN).astype("int64")
