"""Convolutions whose groups are too narrow for a product of matrices.

A thread has a vector of channels at a run of neighbouring pixels. For each row of the window it
loads that row's weights once, and each input that the run's windows share once.
"""

from __future__ import annotations

import math
from functools import partial

from ..._tvm import Expr, dtype_of
from ...sizes import ceil_div
from ..kernel import Kernel
from ..specs import Conv
from ..tir.builder import Vector
from ..tir.indexing import Point, ravel, tile_start
from .builder import split, widest
from .gpu import Gpu
from .layers import Product, columns_last, for_one_thread

_NARROW = 8
"""A group with fewer output channels would leave most of a tile empty."""
_MOST_LANES = 8
_UNROLLED_COLUMNS, _UNROLLED_TAPS = 7, 9
"""Of a window. A wider one is taken tap by tap, and a larger one row by row."""
_BUSY_THREADS = 512
"""For each multiprocessor. With fewer, a longer run saves loads but leaves it waiting for them."""


def _run_length(spec: Conv, lanes: int, gpu: Gpu) -> int:
    vectors, columns = math.prod(spec.shape) // lanes, spec.shape[-1]
    runs = (4, 2) if spec.window.kernel[-1] <= _UNROLLED_COLUMNS else ()
    is_busy = {run: vectors // run >= _BUSY_THREADS * gpu.multiprocessors for run in runs}
    return next((run for run in runs if run <= columns and is_busy[run]), 1)


def conv(spec: Conv, gpu: Gpu) -> Kernel | None:
    if spec.groups == 1 or (own := spec.channels // spec.groups) >= _NARROW:
        return None
    lanes = min(widest(spec.source.largest.dtype, spec.channels), _MOST_LANES)
    spec = for_one_thread(spec)
    p, window, dtype = Product(spec, gpu, columns_last(spec)), spec.window, spec.types.summed
    code, run, (images, _, *rows, columns) = p.code, _run_length(spec, lanes, gpu), spec.shape
    width = window.kernel[-1] if window.kernel[-1] <= _UNROLLED_COLUMNS else 1
    readers: dict[int, list[tuple[int, int]]] = {}
    """For each input along a row: the pixels of the run that read it, and with which taps."""
    for pixel in range(run):
        for tap in range(width):
            offset = pixel * window.strides[-1] + tap * window.dilations[-1]
            readers.setdefault(offset, []).append((pixel, tap))
    each_row = code.unrolled if window.taps * spec.depth <= _UNROLLED_TAPS else code.loop

    with code.each(images, *rows, ceil_div(columns, run), spec.channels // lanes) as (n, *at, c):
        position = [*at[:-1], tile_start(at[-1], run, columns)]
        totals = [code.filled(lanes, 0, dtype) for _ in range(run)]
        with each_row(window.taps // width) as row, each_row(spec.depth) as k:
            *element, first = window.input_at(position, split(row * width, window.kernel))

            def weight(tap: int, v: Expr) -> Expr:
                return p.weights(row * width + tap, k, c * lanes + v).astype(dtype)

            def point(offset: int, v: Expr) -> Point:
                return Point((n, (c * lanes + v) // own * spec.depth + k, *element, first + offset))

            weights: list[Vector] = [code.vector(lanes, partial(weight, t)) for t in range(width)]
            for offset, uses in sorted(readers.items()):
                x = code.read(p.source, p.inputs, lanes, partial(point, offset))
                for pixel, tap in uses:
                    code.update(totals[pixel], _multiply_add, x, weights[tap])
        for pixel, total in enumerate(totals):
            p.write(0, ravel((n, *position), (images, *window.output)) + pixel, c * lanes, total)
    return p.kernel("depthwise", run=run)


def _multiply_add(total: Expr, x: Expr, weight: Expr) -> Expr:
    return total + x.astype(dtype_of(total)) * weight
