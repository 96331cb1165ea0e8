"""Convolutions and dense layers, without tensor cores.

A convolution's left matrix, with a row for each pixel and a column for each tap and channel, is
never stored: a block gathers the tile that it needs into shared memory.
"""

from __future__ import annotations

import math
from functools import partial

from ..._tvm import Expr, tir
from ...sizes import ceil_div, itemsize
from ..kernel import Kernel
from ..packing import Packing
from ..specs import Conv, Dense
from ..tir import functions as fn
from ..tir.builder import Vector
from .builder import split
from .gpu import ENOUGH_BLOCKS, Gpu
from .layers import Product, columns_last, for_one_thread

_STEP = 16
"""Terms that a block takes at a time."""
_RUN = 4
"""Neighbours in a thread's tile, which it loads from shared memory at once."""
_TILES = (
    (128, 128, 8, 8),
    (128, 64, 8, 4),
    (64, 64, 4, 4),
    (64, 32, 4, 4),
    (32, 32, 4, 4),
    (16, 32, 4, 4),
)
"""The rows and columns of a block and of a thread, from the fastest to the smallest."""


def _tile(p: Product, gpu: Gpu) -> tuple[int, int, int, int]:
    """The fastest that fits the GPU, wastes little and makes blocks enough."""
    size = itemsize(p.spec.types.summed)

    def suits(rows: int, columns: int, own_rows: int, own_columns: int) -> bool:
        blocks = ceil_div(p.rows, rows) * ceil_div(p.columns, columns)
        return (
            rows * columns // (own_rows * own_columns) <= gpu.block
            and own_rows * own_columns * size <= 256
            and _STEP * (rows + _RUN + columns) * size <= gpu.shared_bytes
            and blocks * p.groups >= ENOUGH_BLOCKS
            and p.rows * p.columns > 0.7 * blocks * rows * columns
        )

    return next((tile for tile in _TILES if suits(*tile)), _TILES[-1 if p.rows <= 16 else -2])


def _inside(*limits: tuple[Expr, int, int]) -> Expr:
    """Whether each index is under its extent, which it is for sure if its tile divides that."""
    conditions = [i < extent for i, extent, tile in limits if extent % tile]
    return not conditions or tir.all(*conditions)


def _multiply(p: Product, left_lanes: int) -> str:
    """While a block multiplies one step's tiles, the next step's are on their way to registers.

    Returns the tiles, in words.
    """
    code, depth = p.code, p.taps * p.spec.depth
    instruction = code.gpu.instruction(p.spec.types)
    rows, columns, own_rows, own_columns = _tile(p, code.gpu)
    down, across = rows // own_rows, columns // own_columns
    (left_type, right_type), dtype = instruction.multiplied, instruction.summed
    threads, lanes, steps = down * across, math.gcd(p.columns, _RUN), ceil_div(depth, _STEP)
    grid = (p.groups, ceil_div(p.rows, rows), ceil_div(p.columns, columns))
    pitch = rows + _RUN  # Keeps the threads that transpose the left tile off each other's banks.

    with code.launch(math.prod(grid), threads) as (block, thread):
        group, top, side = split(block, grid)
        top, side = top * rows, side * columns
        lefts = code.shared(_STEP * pitch, left_type)
        rights = code.shared(_STEP * columns, right_type)
        totals = code.filled(own_rows * own_columns, 0, dtype)

        def shares(
            height: int, width: int, lanes: int, dtype: str
        ) -> list[tuple[Expr, Expr, Vector]]:
            """This thread's vectors of a tile: the row, the vector in it, and registers."""
            places = (
                split(thread + i, (height, width // lanes))
                for i in range(0, height * width // lanes, threads)
            )
            return [(y, x, code.local(lanes, dtype)) for y, x in places]

        left_shares = shares(rows, _STEP, left_lanes, left_type)
        right_shares = shares(_STEP, columns, lanes, right_type)

        def fetch(step: Expr) -> None:
            for y, k, held in left_shares:
                code.update(held, partial(fn.like, 0))
                row, k = top + y, step * (_STEP // held.lanes) + k
                with code.when(_inside((row, p.rows, rows), (k * held.lanes, depth, _STEP))):
                    values = _left(p, left_lanes, group, row, k)
                    code.update(held, lambda _, new: new.astype(left_type), values)
            for k, x, held in right_shares:
                code.update(held, partial(fn.like, 0))
                term, column = step * _STEP + k, side + x * lanes
                is_inside = _inside((term, depth, _STEP), (column, p.columns, columns))
                with code.when(is_inside), code.lanes(lanes) as v:
                    code.set(held, v, _right(p, group, term, column + v).astype(right_type))

        def own(position: Expr, count: int, run: Expr) -> Expr:
            """Where one of a thread's runs starts. Those of neighbouring threads are adjacent."""
            return (run * count + position) * _RUN

        def runs(shared: Vector, start: Expr, position: Expr, count: int, size: int) -> Vector:
            held = code.local(size, str(shared.buffer.dtype))
            for run in range(size // _RUN):
                with code.lanes(_RUN) as v:
                    code.set(held, run * _RUN + v, shared[start + own(position, count, run) + v])
            return held

        y, x = split(thread, (down, across))
        fetch(tir.const(0, "int64"))
        with code.loop(steps) as step:
            for row, k, held in left_shares:
                with code.lanes(held.lanes) as v:
                    code.set(lefts, (k * held.lanes + v) * pitch + row, held[v])
            for k, column, held in right_shares:
                with code.lanes(lanes) as v:
                    code.set(rights, k * columns + column * lanes + v, held[v])
            code.barrier()
            if steps > 1:
                with code.when(step < steps - 1):
                    fetch(step + 1)
            with code.unrolled(_STEP) as k:
                a = runs(lefts, k * pitch, y, down, own_rows)
                b = runs(rights, k * columns, x, across, own_columns)
                with code.unrolled(own_rows) as i, code.unrolled(own_columns) as j:
                    at = i * own_columns + j
                    code.set(totals, at, totals[at] + a[i].astype(dtype) * b[j].astype(dtype))
            code.barrier()
        with code.unrolled(own_rows) as i, code.unrolled(own_columns // lanes) as j:
            row = top + own(y, down, i // _RUN) + i % _RUN
            column = side + own(x, across, j // (_RUN // lanes)) + j % (_RUN // lanes) * lanes
            is_inside = _inside((row, p.rows, rows), (column, p.columns, columns))
            with code.when(is_inside):
                values = Vector(totals.buffer, lanes, i * own_columns + j * lanes)
                p.write(group, row, column, values)
    return f"{rows}x{columns} a block, {own_rows}x{own_columns} a thread, {instruction.name}"


def _left(p: Product, lanes: int, group: Expr, row: Expr, vector: Expr) -> Vector:
    tap, k = split(vector, (p.taps, p.spec.depth // lanes))
    return p.code.read(p.source, p.inputs, lanes, lambda v: p.point(group, row, tap, k * lanes + v))


def _right(p: Product, group: Expr, term: Expr, column: Expr) -> Expr:
    if isinstance(p.spec, Dense):
        return p.weight(group, term, column)
    return p.weights(0, term, group * p.columns + column)


def layer(spec: Conv | Dense, gpu: Gpu) -> Kernel:
    if isinstance(spec, Conv):
        p = Product(for_one_thread(spec), gpu, columns_last(spec))
        lanes = math.gcd(spec.depth, _RUN) if spec.source.array.last else 1
        return p.kernel("conv", tile=_multiply(p, lanes))
    as_they_are = Packing(spec.depth, (spec.depth, spec.columns), (0, 1), spec.weights_dtype)
    p = Product(for_one_thread(spec), gpu, as_they_are if spec.constant_weights else None)
    return p.kernel("dense", tile=_multiply(p, math.gcd(spec.depth, _RUN)))
