"""Storing a run of neighbouring vectors whose formula ends in bytes.

Four vectors of 32-bit numbers are one of bytes. Rounded and narrowed together, they take a third of
the shuffles and a quarter of the stores.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..._tvm import Expr
from ..specs import BYTES, Formula
from ..specs.formula import ROUNDINGS
from ..tir.builder import Memory, Vector
from ..tir.formulas import rounding
from .builder import CpuBuilder

GROUP = 4
_MOST_OPERATIONS = 20
"""A longer formula gains little, and takes long to compile when it is unrolled."""


def narrows(formula: Formula, memory: Memory) -> bool:
    is_rounded = formula.steps[-1].op in ROUNDINGS and formula.dtype in BYTES
    return is_rounded and memory.array.block > 1 and formula.operations <= _MOST_OPERATIONS


def store_run(
    code: CpuBuilder,
    formula: Formula,
    value: Callable[[Formula, Expr, Expr], Expr],
    memory: Memory,
    offset: Expr,
    count: int,
) -> None:
    """Store `count` vectors from `offset` on. `value` takes a formula, a vector and a lane."""
    lanes, done = memory.array.block, 0
    unrounded = replace(formula, steps=formula.steps[: formula.steps[-1].args[0] + 1])

    def store(first: Expr, size: int) -> None:
        floats = code.local(size * lanes, "float32")
        with code.unrolled(size) as i, code.lanes(lanes) as v:
            code.set(floats, i * lanes + v, value(unrounded, first + i, v))
        with code.lanes(size * lanes) as v:
            run = Vector(memory.buffer, size * lanes, offset + first * lanes)
            code.set(run, v, rounding(formula, formula.steps[-1], floats[v]))

    for size in (GROUP, GROUP // 2, 1):
        if groups := (count - done) // size:
            with (code.unrolled if groups < GROUP else code.loop)(groups) as group:
                store(done + group * size, size)
            done += groups * size
