"""Pools. A thread has one vector of outputs: channels of a pixel, or a run along a plain row.

For a run it loads, from each row of the window, the aligned vectors that hold the run's elements.
Each is wholly inside the row or wholly padding, and the elements are then picked from registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack

from ..._tvm import Expr, index, tir
from ..kernel import Kernel
from ..specs import Pool
from ..tir import functions as fn
from ..tir.builder import Vector
from ..tir.formulas import Output
from ..tir.indexing import Point, divisor
from .builder import GpuBuilder, widest
from .gpu import Gpu

_HELD_ELEMENTS = 40
_UNROLLED_TAPS = 7


class _Threads:
    def __init__(self, spec: Pool, gpu: Gpu) -> None:
        self.spec, self.code, self.array = spec, GpuBuilder(gpu), spec.source.array
        self.inputs = self.code.arguments(spec.source.formula.operands, "x")
        self.output = Output(self.code, spec.epilogue, self.array, spec.shape)
        self.dtype = spec.total_dtype(math.prod(axis.taps for axis in spec.axes))
        self.combine, self.identity = fn.reduction(spec.kind, self.array.dtype)
        self.axis = axis = spec.axes[-1]
        self.is_run = bool(axis.stride) and not (self.array.last or spec.source.remaps)
        self.lanes = widest(spec.source.largest.dtype, spec.shape[1 if self.array.last else -1])
        if not self.array.last:
            while self.lanes > 1 and (not self.is_run or self.span() > _HELD_ELEMENTS):
                self.lanes //= 2
            self.is_run &= self.span() <= _HELD_ELEMENTS

    def span(self) -> int:
        return self.axis.input_at(self.lanes - 1, self.axis.taps - 1) - self.axis.input_at(0, 0) + 1

    def kernel(self) -> Kernel:
        code, spec, lanes = self.code, self.spec, self.lanes
        images, channels, *rows, columns = spec.shape
        if self.array.last:
            with code.each(images, *rows, columns, channels // lanes) as (n, *position, c):
                self.outputs(n, c * lanes, position)
        else:
            with code.each(images, channels, *rows, columns // lanes) as (n, c, *row, run):
                self.outputs(n, c, [*row, run * lanes])
        return code.kernel(spec.name, self.output.array)

    def point(self, n: Expr, c: Expr, position: Sequence[Expr], lane: Expr) -> Point:
        if self.array.last:
            return Point((n, c + lane, *position))
        return Point((n, c, *position[:-1], position[-1] + lane))

    def outputs(self, n: Expr, c: Expr, position: Sequence[Expr]) -> None:
        code, spec = self.code, self.spec
        total, element = code.filled(self.lanes, self.identity, self.dtype), []
        with ExitStack() as stack:
            for axis, i in zip(spec.axes[: -1 if self.is_run else None], position, strict=False):
                loop = code.unrolled if axis.taps <= _UNROLLED_TAPS else code.loop
                tap = stack.enter_context(loop(axis.taps))
                conditions = axis.conditions(i, tap)
                stack.enter_context(code.when_all(conditions))
                element.append(axis.input_at(i, tap))
            if self.is_run:
                self.add_row(total, n, c, element, position[-1])
            else:
                values = self.read(n, c, element, self.lanes)
                code.update(total, lambda a, b: self.combine(a, b.astype(self.dtype)), values)
        with code.lanes(self.lanes) as v:
            point, value = self.point(n, c, position, v), total[v]
            if spec.kind == "average":
                axes = zip(spec.axes, point.coordinates[2:], strict=True)
                count = index(math.prod(divisor(axis, i, spec.count_pads) for axis, i in axes))
                value = value * (tir.const(1, self.dtype) / count.astype(self.dtype))
            self.output.write(point, value)

    def read(self, n: Expr, c: Expr, element: Sequence[Expr], lanes: int) -> Vector:
        source = self.spec.source
        return self.code.read(source, self.inputs, lanes, lambda v: self.point(n, c, element, v))

    def add_row(self, total: Vector, n: Expr, c: Expr, row: Sequence[Expr], first: Expr) -> None:
        code, axis = self.code, self.axis
        step = widest(self.array.dtype, axis.size, self.lanes * axis.stride)
        elements = [(j, axis.input_at(j, k)) for j in range(self.lanes) for k in range(axis.taps)]
        last_shift = (axis.output - self.lanes) * axis.stride
        for start in sorted({element - element % step for _, element in elements}):
            column = first * axis.stride + start
            conditions = [column >= 0] * (start < 0)
            conditions += [column < axis.size] * (last_shift + start >= axis.size)
            with code.when_all(conditions):
                values = self.read(n, c, [*row, index(column)], step)
                for j, element in elements:
                    if start <= element < start + step:
                        value = values[element - start].astype(self.dtype)
                        code.set(total, j, self.combine(total[j], value))


def kernel(spec: Pool, gpu: Gpu) -> Kernel:
    return _Threads(spec, gpu).kernel()
