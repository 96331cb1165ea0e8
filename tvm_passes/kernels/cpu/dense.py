"""`x @ w` for a matrix `w`: a register tile of rows by vectors of columns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..._tvm import Expr
from ...sizes import ceil_div, power_of_two
from ..kernel import Kernel
from ..packing import Packing
from ..specs import Array, Dense
from ..tir.formulas import Output, read_source
from ..tir.indexing import Point, tile_start, unravel
from .builder import CpuBuilder
from .machine import Machine
from .microkernel import Tile, accumulate


def _tile_columns(width: int, weights: np.ndarray) -> np.ndarray:
    """Each tile's columns, the last tile overlapping the one before it."""
    columns = weights.shape[1]
    starts = np.minimum(np.arange(0, columns, width), columns - width)
    return weights[:, (starts[:, None] + np.arange(width)).ravel()]


def _packing(dense: Dense, tile: Tile) -> Packing:
    """`[depth, columns]` as `[column tile, depth, column]`."""
    split = (dense.depth, ceil_div(dense.columns, tile.width), tile.width)
    prepare, terms = partial(_tile_columns, tile.width), tile.instruction.terms
    return Packing(dense.depth, split, (1, 0, 2), dense.types.stored_weights, prepare, terms)


def kernel(dense: Dense, machine: Machine) -> Kernel:
    source, dtype = dense.source, dense.types.input
    instruction = machine.instruction(dense.types, dense.depth if dense.constant_weights else 1)
    lanes, terms = min(instruction.lanes, power_of_two(dense.columns)), instruction.terms

    def grid(tile: Tile) -> tuple[int, int]:
        return ceil_div(dense.columns, tile.width), ceil_div(dense.rows, tile.rows)

    def cycles(tile: Tile) -> int:
        return int(grid(tile)[0] * grid(tile)[1] * tile.cycles(dense.depth))

    tiles = Tile.every(machine, instruction, lanes)
    tile = min((t for t in tiles if t.rows <= dense.rows and t.width <= dense.columns), key=cycles)
    packing = _packing(dense, tile) if dense.constant_weights else None
    layout = packing.array if packing else Array((dense.depth, dense.columns), source.dtype)

    code = CpuBuilder(machine)
    operands = code.arguments(source.formula.operands, "x")
    weights = code.argument(layout, "weights")
    result = Output(code, dense.epilogue, Array(dense.shape, dense.epilogue.dtype))
    x, plain = operands[0], Array(source.shape, dtype)
    if not source.only_reads or x.array != plain:
        x = code.scratch(plain)
        with code.grid(plain.shape[:-1], plain.size // lanes) as row, code.loop(dense.depth) as k:
            code.store(x, (*row, k), read_source(source, operands, Point((*row, k))).astype(dtype))

    with code.grid(grid(tile), cycles(tile)) as (c, r):
        row = code.number(tile_start(r, tile.rows, dense.rows))
        column = code.number(tile_start(c, tile.width, dense.columns))

        def factors(step: Sequence[Expr], i: Expr, j: int, v: Expr, t: Expr) -> tuple[Expr, Expr]:
            (k,), within = step, j * lanes + v
            weight = weights(c, k, within * terms + t) if packing else weights(k, column + within)
            return x.at((row + i) * dense.depth + k * terms + t), weight

        sums = accumulate(code, tile, [dense.depth // terms], factors)
        for j in range(tile.vectors):
            with sums.rows(dense.epilogue) as i, code.lanes(lanes) as lane:
                point = Point((*unravel(row + i, dense.shape[:-1]), column + j * lanes + lane))
                result.write(point, sums(i, j, lane))
    packings = [packing] if packing else []
    return code.kernel("dense", result.array, *packings, tile=tile, cycles=cycles(tile))
