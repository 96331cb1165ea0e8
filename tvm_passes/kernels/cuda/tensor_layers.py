"""Convolutions and dense layers on the tensor cores: their operands, as `tensor_gemm` copies them.

An input that is channels-last and of the instruction's type is read where it lies, through any pads
and upsamplings. Any other is first converted, by a kernel of its own that computes the prologue.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..._tvm import Expr, index, tir
from ...sizes import ceil_div, itemsize, power_of_two
from ..instruction import Instruction
from ..kernel import Kernel
from ..packing import Packing
from ..specs import Array, Conv, Dense
from ..tir.builder import Memory
from ..tir.formulas import evaluate, locate
from ..tir.functions import like
from ..tir.indexing import Point
from . import tensor_gemm, tensor_plan
from .builder import WIDEST_BYTES, split, widest
from .gpu import Gpu
from .layers import Product
from .tensor_gemm import Piece

_LEAST_PIECE = 4
_LEAST_PIECE_IN_PLACE = 8
"""Bytes. Smaller copies cost more than padding the channels does."""
_MOST_BYTE_TERMS = 1 << 15
"""With fewer, neither the sums nor the zero point's share of them can overflow."""


def _instruction(spec: Conv | Dense, gpu: Gpu, terms: int) -> Instruction | None:
    """Operands that are stored as float16 lose nothing, whatever the precision."""
    types = spec.types
    if spec.quantized:
        multiplied = spec.source.dtype, types.stored_weights
        return gpu.tensor_cores.get((multiplied, "int32")) if terms < _MOST_BYTE_TERMS else None
    is_stored_so = spec.source.dtype == spec.weights_dtype == "float16"
    multiplied = ("float16", "float16") if is_stored_so else types.multiplied
    is_exact_fill = all(_is_float16(remap.fill) for remap in spec.source.remaps)
    return gpu.tensor_cores.get((multiplied, types.summed)) if is_exact_fill else None


def _is_float16(value: float) -> bool:
    with np.errstate(over="ignore"):
        return float(np.float16(value)) == value


def _is_in_place(spec: Conv | Dense, dtype: str) -> bool:
    formula, array = spec.source.formula, spec.source.formula.operands[0]
    has_depth_last = array.last if isinstance(spec, Conv) else array.is_plain
    is_aligned = spec.depth * itemsize(dtype) % _LEAST_PIECE_IN_PLACE == 0
    return len(formula.steps) == 1 and array.dtype == dtype and has_depth_last and is_aligned


def _padded(depth: int, dtype: str) -> int:
    """The depth of an input that is converted, in whole pieces."""
    size = itemsize(dtype)
    piece = min(max(power_of_two(2 * depth * size - 1), _LEAST_PIECE), WIDEST_BYTES)
    return ceil_div(depth * size, piece) * piece // size


def _depth_last(is_dense: bool, depth: int, weights: np.ndarray) -> np.ndarray:
    weights = weights.T if is_dense else weights
    widths = [(0, 0), (0, depth - weights.shape[1]), *[(0, 0)] * (weights.ndim - 2)]
    return np.pad(weights, widths)


def _converted(
    p: Product, shape: tuple[int, ...], depth: int, dtype: str, read: Callable[..., Expr]
) -> Memory:
    """A kernel that writes `[*shape, depth]`. `read` takes such coordinates, and the terms
    past the layer's own depth are zero."""
    code, lanes, real = p.code, widest(dtype, depth), p.spec.depth
    memory = code.scratch(Array((*shape, depth), dtype))
    with code.each(*shape, depth // lanes) as (*at, j), code.lanes(lanes) as v:
        k = j * lanes + v
        value = read(*at, k if real == depth else tir.min(k, index(real - 1)))
        value = value if real == depth else tir.Select(k < real, value, like(0, value))
        code.store(memory, (*at, k), value.astype(dtype))
    return memory


def _left(p: Product, dtype: str, depth: int, is_in_place: bool) -> Callable[..., Piece]:
    """What takes a group, a row, a tap and a term."""
    spec, source = p.spec, p.source
    if is_in_place:

        def in_place(*at: Expr) -> Piece:
            point, guards = locate(source, p.point(*at))
            return Piece(p.inputs[0](*point.index(p.inputs[0].array)), guards)

        return in_place

    read = partial(evaluate, source.formula, p.inputs)
    if isinstance(spec, Dense):
        rows = _converted(
            p, (p.groups, p.rows), depth, dtype, lambda g, i, k: read(p.point(g, i, 0, k))
        )
        return lambda group, row, _, k: Piece(rows(group, row, k))

    images, _, *spatial = source.formula_shape

    def channel(n: Expr, pixel: Expr, group: Expr, k: Expr) -> Expr:
        return read(Point((n, group * spec.depth + k, pixel), tuple(spatial)))

    pixels = _converted(p, (images, math.prod(spatial), p.groups), depth, dtype, channel)
    memory = replace(pixels, array=Array((images, *spatial, p.groups, depth), dtype))

    def converted(group: Expr, row: Expr, tap: Expr, k: Expr) -> Piece:
        point, guards = locate(source, p.point(group, row, tap, k))
        n, _, *position = point.coordinates
        return Piece(memory(n, *position, group, k), guards)

    return converted


def _right(p: Product, dtype: str, depth: int) -> Memory:
    """In the order `[group, column, tap, term]`."""
    if p.spec.constant_weights:
        return p.weights
    return _converted(p, (p.groups, p.columns), depth, dtype, lambda g, j, k: p.weight(g, k, j))


def layer(spec: Conv | Dense, gpu: Gpu) -> Kernel | None:
    is_dense = isinstance(spec, Dense)
    taps, channels = (
        (spec.window.taps, spec.channels) if isinstance(spec, Conv) else (1, spec.columns)
    )
    row = _instruction(spec, gpu, taps * spec.depth)
    if not row or not (spec.constant_weights or is_dense):
        return None
    left_type, right_type = row.multiplied
    is_in_place, size = _is_in_place(spec, left_type), itemsize(left_type)
    depth = spec.depth if is_in_place else _padded(spec.depth, left_type)
    prepare = partial(_depth_last, is_dense, depth)
    packing = Packing(channels, (channels, depth, taps), (0, 2, 1), right_type, prepare)
    p = Product(spec, gpu, packing if spec.constant_weights else None)
    lanes = widest(left_type, depth)
    sizes = tensor_plan.Sizes(p.groups, p.rows, p.columns, taps * depth * size, lanes * size)
    tiles = tensor_plan.best(sizes, row, gpu)
    inputs, weights = _left(p, left_type, depth, is_in_place), _right(p, right_type, depth)
    terms = tiles.step // size

    def left(group: Expr, i: Expr, step: Expr, piece: Expr) -> Piece:
        if taps == 1:
            return inputs(group, i, 0, step * terms + piece * lanes)
        if depth % terms == 0:
            # All the threads are then at one tap, which the GPU works out once for a warp.
            tap, k = split(step, (taps, depth // terms))
            return inputs(group, i, tap, k * terms + piece * lanes)
        tap, k = split(step * (terms // lanes) + piece, (taps, depth // lanes))
        return inputs(group, i, tap, k * lanes)

    def right(group: Expr, j: Expr, step: Expr, piece: Expr) -> Piece:
        first = (group * p.columns + j) * taps * depth
        return Piece(weights.at(first + step * terms + piece * lanes))

    tensor_gemm.multiply(p.code, tiles, row, left, right, p.write)
    return p.kernel("dense" if is_dense else "conv", tile=f"{tiles}, {row.name}")
