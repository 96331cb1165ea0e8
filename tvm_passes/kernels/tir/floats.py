"""Keep TVM from simplifying floats as if they were real numbers.

It takes `(x + y) - y` for `x`, `x - x` and `x * 0` for 0, `x == x` for true and `not x < y` for
`y <= x`. None holds for NaN, and the first not for rounding either. The forms here mean the same,
and match no rule of TVM's. LLVM and nvcc, which keep to IEEE 754, turn them back.
"""

from __future__ import annotations

import numpy as np

from ..._tvm import Expr, PrimFunc, dtype_of, opaque, tir
from ..._tvm.nodes import map_nodes
from .functions import let

_FLOATS = ("float32", "float64")


def hidden_zero(zero: float, dtype: str) -> Expr:
    """0.0 or -0.0, which TVM cannot fold. It takes bits that are all 0 for a null pointer."""
    bits = dtype.replace("float", "int")
    negative = tir.reinterpret(dtype, tir.const(int(np.asarray(-0.0, dtype).view(bits)), bits))
    return negative if np.signbit(zero) else _negated(negative)


def difference(a: Expr, b: Expr) -> Expr:
    return tir.Add(a, _negated(b))


def _negated(x: Expr) -> Expr:
    return tir.Mul(x, tir.const(-1, dtype_of(x)))


def with_exact_floats(func: PrimFunc) -> PrimFunc:
    comparisons = tir.EQ, tir.NE, tir.LT, tir.LE, tir.GT, tir.GE
    func = map_nodes(map_nodes(func, tir.Sub, _subtraction), tir.Cast, _through_bfloat16)
    return map_nodes(func, comparisons, _comparison)


def _through_bfloat16(cast: Expr) -> Expr:
    """TVM drops a cast to bfloat16 whose result is not stored, and the rounding with it."""
    inner = cast.value
    if not isinstance(inner, tir.Cast) or dtype_of(inner) != "bfloat16":
        return cast

    def rounded(x: Expr) -> Expr:
        bits = tir.reinterpret("int32", x)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000
        return tir.Select(tir.isnan(x), x, tir.reinterpret("float32", nearest))

    return let(inner.value.astype("float32"), rounded).astype(dtype_of(cast))


def _subtraction(node: Expr) -> Expr:
    return difference(node.a, node.b) if dtype_of(node) in _FLOATS else node


def _comparison(node: Expr) -> Expr:
    if dtype_of(node.a) not in _FLOATS:
        return node
    # TVM's own `!=` is false for NaN.
    is_inequality = isinstance(node, tir.NE)
    if is_inequality or isinstance(node, tir.EQ):
        node = tir.EQ(node.a, _negated(_negated(node.b)))
    return (tir.EQ if is_inequality else tir.NE)(opaque(tir.Cast("int32", node)), 0)
