"""`x @ w` for a matrix `w`: a register tile of rows by vectors of columns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..._tvm import Expr
from ..kernel import Kernel
from ..packing import Packing
from ..specs.array import Array, Point, ceil_div, product_dtype, tile_start, unravel, working_dtype
from ..specs.dense import Dense
from .builder import VectorCode
from .machine import Machine
from .microkernel import Tile, accumulate


def _tile_columns(width: int, weights: np.ndarray) -> np.ndarray:
    """Each tile's columns, the last tile overlapping the one before it."""
    columns = weights.shape[1]
    starts = np.minimum(np.arange(0, columns, width), columns - width)
    return weights[:, (starts[:, None] + np.arange(width)).ravel()]


def _packing(dense: Dense, width: int) -> Packing:
    """`[depth, columns]` as `[column tile, depth, column]`."""
    split = (dense.depth, ceil_div(dense.columns, width), width)
    dtype = working_dtype(dense.source.dtype)
    return Packing(dense.depth, split, (1, 0, 2), dtype, partial(_tile_columns, width))


def kernel(dense: Dense, machine: Machine) -> Kernel:
    source, dtype = dense.source, working_dtype(dense.source.dtype)
    lanes = min(machine.lanes(dtype), 1 << dense.columns.bit_length() - 1)

    def grid(tile: Tile) -> tuple[int, int]:
        return ceil_div(dense.columns, tile.width), ceil_div(dense.rows, tile.rows)

    def cycles(tile: Tile) -> int:
        return int(grid(tile)[0] * grid(tile)[1] * tile.cycles(dense.depth))

    tiles = Tile.every(machine, lanes)
    tile = min((t for t in tiles if t.rows <= dense.rows and t.width <= dense.columns), key=cycles)
    packing = _packing(dense, tile.width) if dense.constant_weights else None
    layout = packing.array if packing else Array((dense.depth, dense.columns), source.dtype)

    code = VectorCode(machine)
    operands = code.arguments(source.formula.operands, "x")
    weights = code.argument(layout, "weights")
    extras = code.arguments(dense.epilogue.operands, "y")
    result = code.argument(Array(dense.shape, dense.epilogue.dtype), "output")
    x = operands[0]
    if source.stored != (plain := Array(source.shape, dtype)):
        x = code.scratch(plain)
        with code.grid(plain.shape[:-1], plain.size // lanes) as row, code.loop(dense.depth) as k:
            code.store(x, (*row, k), source.read(operands, Point((*row, k))))

    with code.grid(grid(tile), cycles(tile)) as (c, r):
        row = code.number(tile_start(r, tile.rows, dense.rows))
        column = code.number(tile_start(c, tile.width, dense.columns))

        def factors(step: Sequence[Expr], i: Expr, j: Expr, lane: Expr) -> tuple[Expr, Expr]:
            (k,), within = step, j * lanes + lane
            weight = weights(c, k, within) if packing else weights(k, column + within)
            return x.at((row + i) * dense.depth + k), weight

        sums = accumulate(code, tile, product_dtype(dtype, dense.depth), [dense.depth], factors)
        for j in range(tile.vectors):
            with sums.rows(dense.epilogue) as i, code.lanes(lanes) as lane:
                point = Point((*unravel(row + i, dense.shape[:-1]), column + j * lanes + lane))
                code.write(result, point, dense.epilogue.evaluate(extras, point, sums(i, j, lane)))
    return code.kernel("dense", result.array, *filter(None, [packing]))
