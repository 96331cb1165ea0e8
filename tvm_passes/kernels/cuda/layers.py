"""A convolution or a dense layer as a product of matrices, `[rows, depth] @ [depth, columns]`.

A convolution has one product for each group, with a row for each pixel, and a dense layer one for
each matrix of its weights. Here is what all their kernels share: the arguments and the epilogue.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from ..._tvm import Expr
from ..kernel import Kernel
from ..packing import Packing
from ..specs import Array, Conv, Dense, NumberTypes
from ..tir.builder import Vector
from ..tir.formulas import Output
from ..tir.indexing import Point
from .builder import GpuBuilder, split
from .gpu import Gpu

Layer = TypeVar("Layer", Conv, Dense)


def for_one_thread(layer: Layer) -> Layer:
    """In types that a thread multiplies by itself: whole numbers less their zero point."""
    if not (facts := layer.quantized):
        return replace(layer, types=layer.types.widened)
    types = NumberTypes(("int32", "int32"), "int32", layer.types.stored_weights)
    source = layer.source.less(facts.zero, "int32")
    return replace(layer, source=source, types=types, quantized=replace(facts, zero=0))


def _with_starts(zero: int, packed: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
    """If the input keeps a zero point, `packed` has the output channels first."""
    excess = zero * packed.reshape(len(bias), -1).sum(1, np.int64)
    return [packed, (bias.ravel() - excess).astype(np.int32)]


class Product:
    """Making one declares the kernel's arguments."""

    def __init__(self, spec: Conv | Dense, gpu: Gpu, packing: Packing | None) -> None:
        """With no `packing`, the weights are a dense layer's, as they come."""
        self.spec, self.code = spec, (code := GpuBuilder(gpu))
        if isinstance(spec, Conv):
            self.source, self.groups, self.taps = spec.padded, spec.groups, spec.window.taps
            self.rows = spec.shape[0] * math.prod(spec.window.output)
            self.columns = spec.channels // spec.groups
        else:
            self.source, self.groups, self.taps = spec.source, math.prod(spec.batch), 1
            self.rows, self.columns = spec.rows // self.groups, spec.columns
        if packing and spec.quantized:
            packing = replace(packing, finish=partial(_with_starts, spec.quantized.zero))
        self._packings = [packing] if packing else []
        self.inputs = code.arguments(self.source.formula.operands, "x")
        array = packing.array if packing else Array(_weights_shape(spec), spec.weights_dtype)
        self.weights = code.argument(array, "weights")
        starts = Array((self.groups * self.columns,), "int32")
        self._starts = code.argument(starts, "starts") if spec.quantized else None
        output = Array(spec.shape, spec.epilogue.dtype, last=isinstance(spec, Conv))
        self._output = Output(code, spec.epilogue, output)

    def kernel(self, name: str, **plan: object) -> Kernel:
        return self.code.kernel(name, self._output.array, *self._packings, **plan)

    def point(self, group: Expr, row: Expr, tap: Expr, k: Expr) -> Point:
        """Where the left matrix has its `k`th term for that tap, in `source`."""
        spec = self.spec
        if isinstance(spec, Dense):
            return Point((*split(group * self.rows + row, spec.shape[:-1]), k))
        image, *position = split(row, (spec.shape[0], *spec.window.output))
        element = spec.window.input_at(position, split(tap, spec.window.kernel))
        return Point((image, group * spec.depth + k, *element))

    def weight(self, group: Expr, k: Expr, column: Expr) -> Expr:
        """Of a dense layer's weights that are not packed, or keep their order."""
        assert isinstance(self.spec, Dense)
        return self.weights.read(Point((*split(group, self.spec.batch), k, column)))

    def write(self, group: Expr, row: Expr, column: Expr, sums: Vector) -> None:
        """Finish the results of some columns, from `column` on."""
        spec, channel = self.spec, group * self.columns + column
        with self.code.lanes(sums.lanes) as v:
            if isinstance(spec, Dense):
                point = self.point(group, row, 0, column + v)
            else:
                image, pixel = split(row, (spec.shape[0], self.rows // spec.shape[0]))
                point = Point((image, channel + v, pixel), spec.window.output)
            total = sums[v] + self._starts(channel + v) if self._starts else sums[v]
            self._output.write(point, total)


def _weights_shape(spec: Conv | Dense) -> tuple[int, ...]:
    assert isinstance(spec, Dense)
    return (*spec.batch, spec.depth, spec.columns)


def columns_last(spec: Conv) -> Packing:
    """`[tap, depth, channel]`"""
    shape = spec.channels, spec.depth, spec.window.taps
    return Packing(spec.channels, shape, (2, 1, 0), spec.types.stored_weights)
