"""A thread for each vector of the output."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..._tvm import Expr
from ..kernel import Kernel
from ..specs import Array, Copy
from ..tir.indexing import Point
from .builder import GpuBuilder, widest
from .gpu import Gpu


@contextmanager
def each_vector(
    code: GpuBuilder, array: Array, is_remapped: bool = False
) -> Iterator[tuple[int, Callable[[Expr], Point]]]:
    """One kernel, which gives its lanes and the point of each."""
    if len(array.shape) < 3:
        lanes = widest(array.dtype, *array.shape[-1:]) if array.shape else 1
        *rows, columns = array.shape or (1,)
        with code.each(*rows, columns // lanes) as (*row, i):
            yield lanes, lambda v: Point((*row, i * lanes + v)[: len(array.shape)])
        return
    (images, channels), spatial = array.shape[:2], array.shape[2:]
    if array.last:
        lanes = widest(array.dtype, channels)
        with code.each(images, math.prod(spatial), channels // lanes) as (n, pixel, c):
            yield lanes, lambda v: Point((n, c * lanes + v, pixel), spatial)
    else:
        lanes = 1 if is_remapped else widest(array.dtype, math.prod(spatial))
        with code.each(images, channels, math.prod(spatial) // lanes) as (n, c, pixel):
            yield lanes, lambda v: Point((n, c, pixel * lanes + v), spatial)


def kernel(spec: Copy, gpu: Gpu) -> Kernel:
    code, source = GpuBuilder(gpu), spec.source
    inputs = code.arguments(source.formula.operands, "x")
    result = code.argument(spec.output, "output")
    with each_vector(code, spec.output, bool(source.remaps)) as (lanes, at):
        values = code.read(source, inputs, lanes, at)
        with code.lanes(lanes) as v:
            code.write(result, at(v), values[v])
    return code.kernel(spec.name, spec.output)
