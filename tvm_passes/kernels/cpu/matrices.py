"""Part of one matrix of a batch, copied into the thread's scratch with its prologue applied.

The matrix is a view of whatever computed it, such as one head of a dense layer's result. It is read
in vectors along whichever axis is contiguous there, and transposed in registers if it must be.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._tvm import Expr, index, tir
from ...sizes import ceil_div, power_of_two
from ..specs import Array, Source
from ..tir.builder import Memory
from ..tir.formulas import read_source
from ..tir.indexing import Lane, Point
from .builder import CpuBuilder

ROWS, COLUMNS = 0, 1
Matrix = Callable[[Expr, Expr], Expr]
"""Takes a row and a column, counted from the corner of the part."""


def _contiguous(source: Source, most: int, preferred: int) -> tuple[int, int]:
    """The axis to read along, and the lanes."""
    placement = source.largest.placement
    assert placement

    def lanes(axis: int) -> int:
        return placement.lanes(1 + axis, min(most, power_of_two(2 * source.shape[1 + axis] - 1)))

    axis = max((preferred, 1 - preferred), key=lanes)
    return axis, lanes(axis)


def staged_matrix(
    code: CpuBuilder,
    source: Source,
    operands: Sequence[Memory],
    corner: Sequence[Expr],
    shape: tuple[int, int],
    dtype: str,
    along: int | None = None,
) -> Matrix:
    """The part of that `shape` at `corner`, which is a matrix, a row and a column. The last two are
    multiples of a vector's lanes. What sticks out of the source has no meaning.

    `along` is the axis that must be contiguous in the copy.
    """
    (batch, *first), sizes = corner, source.shape[1:]
    axis, lanes = _contiguous(source, code.machine.lanes(dtype), along or ROWS)
    other, is_transposed = 1 - axis, along not in (None, axis)
    vectors, squares = ceil_div(shape[axis], lanes), ceil_div(shape[other], lanes)

    def read(vector: Expr, i: Expr, lane: Expr) -> Expr:
        block = tir.min(index(first[axis] // lanes + vector), index((sizes[axis] - 1) // lanes))
        across = tir.min(index(first[other] + i), index(sizes[other] - 1))
        at = [Lane(block, lane, lanes), across]
        point = Point((batch, at[axis], at[other]))
        return read_source(source, operands, point).astype(dtype)

    # A register tile at the ragged end reads a little further.
    inner, slack = other if is_transposed else axis, code.machine.registers
    height, pitch = (vectors * lanes, squares * lanes) if is_transposed else (0, vectors * lanes)
    copy = code.scratch(Array(((height or shape[other]) * pitch + slack,), dtype))
    with code.loop(vectors) as vector:
        if is_transposed:
            with code.loop(squares) as square:
                rows = code.vectors(
                    lanes, lambda v: [read(vector, square * lanes + i, v) for i in range(lanes)]
                )
                for i, column in enumerate(code.transposed(rows, dtype)):
                    with code.lanes(lanes) as v:
                        place = (vector * lanes + i) * pitch + square * lanes
                        code.store(copy, (place + v,), column[v])
        else:
            with code.loop(shape[other]) as i, code.lanes(lanes) as v:
                code.store(copy, (i * pitch + vector * lanes + v,), read(vector, i, v))
    return lambda *at: copy.at(at[1 - inner] * pitch + at[inner])
