"""The loops that pick channels. Each block of the result has a loop of its own over the pixels,
in which a few vectors are loaded and shuffled into one."""

from __future__ import annotations

import math

from ..._tvm import index
from ...sizes import ceil_div
from ..kernel import Kernel
from ..specs import Array, Shuffle, widened
from ..tir.builder import Vector
from ..tir.formulas import Output, read_source
from ..tir.indexing import Lane, Point
from .builder import CpuBuilder
from .machine import Machine

_TASK_PIXELS = 64
"""So few that a block of the input is still in L1 for the next block of the result."""


def kernel(spec: Shuffle, machine: Machine) -> Kernel:
    code, dtype, spatial = CpuBuilder(machine), widened(spec.source.dtype), spec.shape[2:]
    lanes, pixels = max(machine.lanes(dtype), *(x.block for x in spec.sources)), math.prod(spatial)
    operands = [code.arguments(x.formula.operands, f"x{i}_") for i, x in enumerate(spec.sources)]
    output = Output(code, spec.epilogue, Array(spec.shape, dtype, lanes))
    size = min(ceil_div(pixels, machine.cores), _TASK_PIXELS)
    grid = spec.shape[0], ceil_div(pixels, size)
    with code.grid(grid, 2 * output.array.size // lanes) as (image, part):
        count = code.share(pixels, size, part)
        for block in range(output.array.blocks):
            picked = spec.channels[block * lanes :][:lanes]
            with code.loop(count) as i:
                pixel, loaded = part * size + i, dict[tuple[int, int], Vector]()
                for n, b in dict.fromkeys((n, channel // lanes) for n, channel in picked):
                    loaded[n, b] = vector = code.local(lanes, dtype)
                    with code.lanes(lanes) as v:
                        point = Point((image, Lane(index(b), v, lanes), pixel), spatial)
                        code.set(vector, v, read_source(spec.sources[n], operands[n], point))
                places = [(loaded[n, channel // lanes], channel % lanes) for n, channel in picked]
                result = code.gathered(places + places[-1:] * (lanes - len(places)), 0, dtype)
                with code.lanes(lanes) as v:
                    point = Point((image, Lane(index(block), v, lanes), pixel), spatial)
                    output.write(point, result[v])
    return code.kernel(spec.name, output.array)
