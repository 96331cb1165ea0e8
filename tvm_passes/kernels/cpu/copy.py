"""The loops that write a source out, in its own layout or in another."""

from __future__ import annotations

import math

from ..._tvm import Expr
from ...sizes import ceil_div
from ..kernel import Kernel
from ..specs import Copy, Formula, widened
from ..tir.formulas import evaluate, read_source
from ..tir.indexing import Lane, Point, ravel, tile_start
from .builder import CpuBuilder
from .machine import Machine
from .narrowing import narrows, store_run
from .tasks import TASK_ROW


def kernel(spec: Copy, machine: Machine) -> Kernel:
    """Lanes are vectorised here. Plain rows are left to LLVM, which handles their ragged ends."""
    code, source, output = CpuBuilder(machine), spec.source, spec.output
    operands = code.arguments(source.formula.operands, "x")
    result = code.argument(output, "output")
    *outer, width = output.stored_shape[: len(output.shape)] or (1,)
    work = output.size // machine.lanes(widened(output.dtype))
    with (
        code.grid((*outer, ceil_div(width, TASK_ROW)), work) as (*row, part),
        code.loop(code.share(width, TASK_ROW, part)) as i,
        code.lanes(output.block) as lane,
    ):
        point = Point.of(output, (*row, part * TASK_ROW + i, lane)[: len(output.stored_shape)])
        code.write(result, point, read_source(source, operands, point))
    return code.kernel(spec.name, output)


def to_bytes(spec: Copy, machine: Machine) -> Kernel | None:
    """A blocked tensor that is quantized. A task is a stretch of one block's pixels."""
    code, source, output = CpuBuilder(machine), spec.source, spec.output
    operands = code.arguments(source.formula.operands, "x")
    result, images, spatial = code.argument(output, "output"), output.shape[:1], output.shape[2:]
    if source.remaps or output.last or not narrows(source.formula, result):
        return None
    pixels = math.prod(spatial)
    size = min(ceil_div(pixels, machine.cores), TASK_ROW)
    parts = ceil_div(pixels, size)
    with code.grid((*images, parts, output.blocks), output.size // output.block) as (
        n,
        part,
        block,
    ):
        first = code.number(tile_start(part, size, pixels))

        def value(formula: Formula, i: Expr, lane: Expr) -> Expr:
            point = Point((n, Lane(block, lane, output.block), first + i), spatial)
            return evaluate(formula, operands, point)

        offset = ravel((n, block, first, 0), (*images, output.blocks, pixels, output.block))
        store_run(code, source.formula, value, result, offset, size)
    return code.kernel(spec.name, output)


def to_channels_last(spec: Copy, machine: Machine) -> Kernel | None:
    """Or to a view. Pixel by pixel: whole vectors of channels, and then those that are left."""
    if not spec.last and not spec.placement:
        return None
    code, source, output = CpuBuilder(machine), spec.source, spec.output
    operands = code.arguments(source.formula.operands, "x")
    result = code.argument(output, "output")
    (images, channels, *spatial), lanes = output.shape, (spec if spec.placement else source).block
    with code.grid((images, *spatial), output.size // lanes) as (image, *pixel):
        whole, rest = divmod(channels, lanes)
        for first, blocks, count in (0, whole, lanes), (whole, 1, rest):
            if blocks and count:
                with code.loop(blocks) as block, code.lanes(count) as lane:
                    point = Point((image, Lane(first + block, lane, lanes, is_whole=True), *pixel))
                    code.write(result, point, read_source(source, operands, point))
    return code.kernel(spec.name, output)


def by_squares(spec: Copy, machine: Machine) -> Kernel | None:
    """Between the plain layout and a blocked one: squares of pixels by channels, transposed."""
    source, output, spatial = spec.source, spec.output, spec.source.shape[2:]
    side, pixels = max(source.block, output.block), math.prod(spatial)
    array = source.formula.operands[0]
    if spec.name != "relayout" or array.last or min(source.block, output.block) > 1:
        return None
    if array.placement and not array.placement.has_whole_planes:
        return None
    if not 1 < side <= pixels:
        return None
    code, (images, channels) = CpuBuilder(machine), output.shape[:2]
    x, result = code.argument(array, "x"), code.argument(output, "output")
    squares = (images, ceil_div(channels, side), ceil_div(pixels, side))
    with code.grid(squares, math.prod(squares) * side * 2) as (image, block, square):
        first = code.number(tile_start(square, side, pixels))

        def point(is_blocked: bool, vector: int, lane: Expr) -> Point:
            channel, pixel = (lane, vector) if is_blocked else (vector, lane)
            return Point((image, Lane(block, channel, side), first + pixel), spatial)

        rows = code.vectors(
            side, lambda v: [x.read(point(source.block > 1, i, v)) for i in range(side)]
        )
        for i, column in enumerate(code.transposed(rows, widened(output.dtype))):
            is_real = output.block > 1 or i < (channels % side or side)
            with code.when(is_real or block * side + i < channels), code.lanes(side) as v:
                code.write(result, point(output.block > 1, i, v), column[v])
    return code.kernel(spec.name, output)
