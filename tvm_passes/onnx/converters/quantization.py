"""Linear quantization: `x = (q - zero) * scale`."""

from __future__ import annotations

import numpy as np
from tvm import relax

from ..._tvm import Expr, tir
from ...fold.affine import along
from ...kernels.tir import functions as fn
from ...relax.values import NARROW_FLOATS, cast
from ..node import Node, Value, int64, take
from .casts import readable

op = relax.op
_QUANTIZED = ("int8", "uint8", "int16", "uint16")


def _spread(node: Node, i: int) -> relax.Expr:
    """A scale or a zero point, in a shape that broadcasts to the first input's."""
    (x, _), sizes, block = readable(node, i), node.shape(i), node.attribute("block_size", 0)
    if not block and sizes in ((), (1,)):
        return op.reshape(x, ())
    axis = node.axis(node.attribute("axis", 1)) if node.rank(0) != 1 else 0
    node.settle({} if block else {axis: sizes[0]})
    wanted = list(node.shape(0) if block else node.dims(0)[axis : axis + 1])
    if block > 0:
        wanted[axis] = -(-wanted[axis] // block)
    if block < 0 or not isinstance(wanted[0], int) or list(sizes) != wanted:
        raise node.error(f"needs a scale and a zero point of shape {tuple(wanted)}, not {sizes}")
    if block:
        return take(x, np.arange(node.shape(0)[axis]) // block, axis)
    return op.reshape(x, along(axis, node.rank(0)))


def _quantized(node: Node, ratio: relax.Expr, zero: relax.Expr, to: str) -> relax.Expr:
    """Ties go to the even number, and NaN to the lowest."""
    least, most = int(np.iinfo(to).min), int(np.iinfo(to).max)

    def clipped(q: Expr) -> Expr:
        return tir.Select(q > least, fn.at_most(q, most), fn.like(least, q))

    def saturated(ratio: Expr, zero: Expr) -> Expr:
        q = tir.nearbyint(ratio) + zero.astype("float32")
        return fn.let(q, clipped).astype("int32").astype(to)

    return node.map("quantize", saturated, ratio, zero)


def quantize(node: Node) -> relax.Expr:
    to = node.dtype(2) if node.has(2) else node.dtype_attribute("output_dtype", "uint8")
    if to not in _QUANTIZED:
        raise node.error(f"can make {to} only of a constant")
    precision = node.dtype_attribute("precision", node.dtype(1))

    def rounded(x: relax.Expr) -> relax.Expr:
        return op.astype(op.astype(x, precision), "float32") if precision in NARROW_FLOATS else x

    scale, x = (rounded(op.astype(x, "float32")) for x in (_spread(node, 1), readable(node, 0)[0]))
    ratio = rounded(node.map("ratio", lambda x, scale: x / scale, x, scale))
    return _quantized(node, ratio, _spread(node, 2) if node.has(2) else int64(0), to)


def dequantize(node: Node) -> relax.Expr:
    given = [_spread(node, i) for i in (1, 2) if node.has(i)]
    x, own = readable(node, 0)
    exact = "int32" if "int" in own else own

    def scaled(q: Expr, scale: Expr, *zero: Expr) -> Expr:
        q = q.astype(exact) - zero[0].astype(exact) if zero else q
        return q.astype("float32") * scale

    y = node.map("dequantize", scaled, x, *given)
    return cast(y, "float32", node.dtype_attribute("output_dtype", node.dtype(1)))


def dynamic_quantize(node: Node) -> list[Value]:
    x, nought, one = node.input(0), node.number(0), node.number(1)
    least = node.let(op.minimum(op.min(x), nought))
    span = node.let(op.maximum(op.max(x), nought) - least)
    scale = node.let(op.where(op.equal(span, nought), one, span / node.number(255)))
    zero = _quantized(node, op.negative(least) / scale, int64(0), "uint8")
    return [_quantized(node, x / scale, zero, "uint8"), scale, zero]
