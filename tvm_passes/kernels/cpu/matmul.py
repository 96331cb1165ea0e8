"""A batch of matrix products of two computed tensors, on the microkernel.

A task copies some rows of the first matrix and then, in turn, each panel of the second's columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._tvm import Expr
from ...sizes import ceil_div, itemsize, power_of_two
from ..kernel import Kernel
from ..specs import Array, MatMul, NumberTypes
from ..tir.formulas import Output
from ..tir.indexing import Lane, Point, tile_start
from .builder import CpuBuilder
from .conv.cache_tiles import channel_splits, shared_cycles, split_sizes
from .machine import Machine
from .matrices import COLUMNS, staged_matrix
from .microkernel import Tile, accumulate
from .tasks import MIN_LANES

_COPY_CYCLES = 4
"""For a vector that is copied to the scratch."""


class _Plan(NamedTuple):
    tile: Tile
    rows: int
    """In a task."""
    panels: int
    cycles: float


def _plans(spec: MatMul, machine: Machine, types: NumberTypes) -> Iterator[_Plan]:
    (batch, rows, depth), columns = spec.source.shape, spec.second.shape[2]
    instruction, unit = machine.instruction(types), machine.lanes(types.input)
    lanes = min(instruction.lanes, max(power_of_two(2 * columns - 1), MIN_LANES))
    heights = [min(n * unit, rows) for n in split_sizes(ceil_div(rows, unit))]
    fitting = [n for n in heights if n * depth * itemsize(types.input) <= machine.l2_bytes // 2]
    for tile in Tile.every(machine, instruction, lanes):
        panels = ceil_div(columns, tile.width)
        if tile.rows > rows or tile.width >= columns + lanes:
            continue
        for height in (fitting or heights[-1:])[: 2 * machine.cores]:
            if tile.rows > height:
                continue
            count = batch * ceil_div(rows, height)
            panel = ceil_div(height, tile.rows) * tile.cycles(depth)
            panel += depth * tile.vectors * _COPY_CYCLES
            for part, tasks in channel_splits(panels, count, machine):
                task = height * depth / unit * _COPY_CYCLES + part * panel
                yield _Plan(tile, height, part, shared_cycles(tasks, task, machine))


def kernel(spec: MatMul, machine: Machine) -> Kernel:
    (batch, rows, depth), columns = spec.source.shape, spec.second.shape[2]
    types = NumberTypes.exact(spec.source.dtype, depth)
    tile, height, part, cycles = min(_plans(spec, machine, types), key=lambda plan: plan.cycles)
    code, lanes, panels = CpuBuilder(machine), tile.lanes, ceil_div(columns, tile.width)
    first = code.arguments(spec.source.formula.operands, "a")
    second = code.arguments(spec.second.formula.operands, "b")
    output = Output(code, spec.epilogue, Array(spec.shape, types.input, lanes))
    blocks = ceil_div(columns, lanes)
    grid = batch, ceil_div(rows, height), ceil_div(panels, part)
    with code.grid(grid, int(cycles)) as (matrix, chunk, share):
        top = chunk * height
        a = staged_matrix(code, spec.source, first, (matrix, top, 0), (height, depth), types.input)
        count = code.share(rows, height, chunk)
        with code.loop(code.share(panels, part, share)) as i:
            block = code.number((share * part + i) * tile.vectors)
            corner, shape = (matrix, 0, block * lanes), (depth, tile.width)
            b = staged_matrix(code, spec.second, second, corner, shape, types.input, COLUMNS)
            with code.loop((count + tile.rows - 1) // tile.rows) as t:
                row = code.number(tile_start(t, tile.rows, height))

                def factors(step: Sequence[Expr], r: Expr, j: int, v: Expr, _: Expr) -> tuple:
                    return a(row + r, step[0]), b(step[0], j * lanes + v)

                sums = accumulate(code, tile, [depth], factors).set_aside(spec.epilogue)
                token = code.number(matrix // spec.heads * rows + top + row)
                for j in range(tile.vectors):
                    is_real = [block + j < blocks] * (j >= (blocks % tile.vectors or tile.vectors))
                    with code.when_all(is_real), sums.rows(spec.epilogue) as r:
                        is_inside = [row + r < count] * (rows % height > 0)
                        with code.when_all(is_inside), code.lanes(lanes) as v:
                            at = matrix % spec.heads, Lane(block + j, v, lanes), token + r
                            output.write(Point(at), sums(r, j, v))
    return code.kernel(spec.name, output.array, tile=tile, rows=height, cycles=cycles)
