"""`x @ w` for a matrix `w`: a register tile of rows by vectors of columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..._tvm import Expr
from ...sizes import ceil_div, power_of_two
from ..instruction import Instruction
from ..kernel import Kernel
from ..packing import Packing
from ..specs import Array, Dense
from ..tir.formulas import Output, read_source
from ..tir.indexing import Point, clamped, tile_start, unravel
from . import quantized
from .builder import CpuBuilder
from .machine import Machine
from .microkernel import Tile, accumulate


def _tile_columns(width: int, weights: np.ndarray) -> np.ndarray:
    """Each tile's columns, the last tile overlapping the one before it."""
    columns = weights.shape[-1]
    starts = np.minimum(np.arange(0, columns, width), columns - width)
    return weights[..., (starts[:, None] + np.arange(width)).ravel()]


def _layout(tile: Tile) -> str:
    return f"{tile.width} columns"


def _packing(dense: Dense, tile: Tile) -> Packing:
    """`[depth, columns]` as `[column tile, depth, column]`."""
    op, tiles = tile.instruction, ceil_div(dense.columns, tile.width)
    split = (ceil_div(dense.depth, op.terms) * op.terms, tiles, tile.width)
    prepare = partial(_tile_columns, tile.width)
    packing = Packing(split[0], split, (1, 0, 2), dense.types.stored_weights, prepare, op.terms)
    if finish := quantized.finishing(dense, op, tiles, 1, tile.width):
        return replace(packing, finish=lambda packed, bias: finish(packed, prepare(bias)))
    return packing


def kernel(dense: Dense, machine: Machine) -> Kernel:
    def step_cycles(op: Instruction) -> float:
        return (
            op.cycles / op.terms
            if op.lanes <= dense.columns and op.rows <= dense.rows
            else math.inf
        )

    instruction = quantized.instruction_for(dense, machine, step_cycles)
    dense = quantized.lowered(dense, instruction)
    source, dtype = dense.source, dense.types.input
    lanes, terms = min(instruction.lanes, power_of_two(dense.columns)), instruction.terms
    depth = ceil_div(dense.depth, terms) * terms

    def grid(tile: Tile) -> tuple[int, int]:
        return ceil_div(dense.columns, tile.width), ceil_div(dense.rows, tile.rows)

    def cycles(tile: Tile) -> int:
        return int(
            math.prod(grid(tile)) * tile.cycles(dense.depth) * machine.penalty(_layout(tile))
        )

    tiles = Tile.every(machine, instruction, lanes)
    tile = min((t for t in tiles if t.rows <= dense.rows and t.width <= dense.columns), key=cycles)
    packing = _packing(dense, tile) if dense.constant_weights else None
    layout = packing.array if packing else Array((dense.depth, dense.columns), source.dtype)

    code = CpuBuilder(machine)
    operands = code.arguments(source.formula.operands, "x")
    weights = code.argument(layout, "weights")
    starts = quantized.starts(code, dense, grid(tile)[0], tile.width)
    result = Output(code, dense.epilogue, Array(dense.shape, dense.epilogue.dtype))
    x, plain = operands[0], Array((*source.shape[:-1], depth), dtype)
    if not source.only_reads or x.array != plain:
        x = code.scratch(plain)
        with code.grid(plain.shape[:-1], plain.size // lanes) as row, code.loop(depth) as k:
            point = Point((*row, clamped(k, dense.depth - 1) if depth > dense.depth else k))
            code.store(x, (*row, k), read_source(source, operands, point).astype(dtype))

    with code.grid(grid(tile), cycles(tile)) as (c, r):
        row = code.number(tile_start(r, tile.rows, dense.rows))
        column = code.number(tile_start(c, tile.width, dense.columns))

        def factors(step: Sequence[Expr], i: Expr, j: int, v: Expr, t: Expr) -> tuple[Expr, Expr]:
            (k,), within = step, j * lanes + v
            weight = weights(c, k, within * terms + t) if packing else weights(k, column + within)
            return x.at((row + i) * depth + k * terms + t), weight

        start = (lambda _, j, v: starts(c, j * lanes + v)) if starts else None
        sums = accumulate(code, tile, [depth // terms], factors, start=start).set_aside(
            dense.epilogue
        )
        for j in range(tile.vectors):
            with sums.rows(dense.epilogue) as i, code.lanes(lanes) as lane:
                point = Point((*unravel(row + i, dense.shape[:-1]), column + j * lanes + lane))
                result.write(point, sums(i, j, lane))
    packings = [packing] if packing else []
    return code.kernel(
        "dense", result.array, *packings, tile=tile, cycles=cycles(tile), layout=_layout(tile)
    )
