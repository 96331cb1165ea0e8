"""The quantized inputs and outputs of a node in operator form. Each is three inputs of the node."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from tvm import relax

from ....kernels.specs import BYTES
from ...node import Node, Value, as_expr
from .. import quantization


def given(node: Node, *values: Value) -> Node:
    """`node` with other inputs, for the converter of the operator that it computes in floats."""
    return replace(node, values=list(values))


def optional(node: Node, i: int) -> Value:
    return node.values[i] if node.has(i) else None


def _checked(node: Node, dtype: str, axis: int | None) -> Node:
    if dtype not in BYTES:
        raise node.error(f"needs tensors of int8 or uint8, not {dtype}")
    if "float" not in node.dtype(1):
        raise node.error(f"has a scale of type {node.dtype(1)}")
    quantization.check_parameters(node, dtype)
    if axis is None and math.prod(node.shape(1)) != 1:
        raise node.error(f"needs one scale for a whole tensor, not {node.shape(1)}")
    return node


def real(node: Node, i: int, axis: int | None = None) -> relax.Expr:
    """Input `i` in float32, by the scale and the zero point that follow it. With `axis` they may
    have a value for each element along that."""
    return dequantized(given(node, *(optional(node, i + k) for k in range(3))), axis)


def dequantized(node: Node, axis: int | None) -> relax.Expr:
    _checked(node, node.dtype(0), axis)
    if node.dtype(1) != "float32":
        node = given(node, node.values[0], node.cast(1, "float32"), node.values[2])
    return _dequantized(node, axis)


def _dequantized(node: Node, axis: int | None) -> relax.Expr:
    stored = quantization.stored_weights(node, axis)
    return node.let(quantization.dequantize(node, axis) if stored is None else stored)


def bias(node: Node, i: int, scales: tuple[int, int], factor: float = 1) -> relax.Expr | None:
    """Input `i`, an int32 in steps of the product of two scales and `factor`."""
    if not node.has(i):
        return None
    if node.dtype(i) != "int32" or not node.rank(i):
        raise node.error(f"needs a bias of int32 with an axis, not {node.dtype(i)}{node.shape(i)}")
    a, b = (node.values[k] for k in scales)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        scale: Value = (a.ravel() * b.ravel() * factor).astype(np.float32)
    else:
        a, b = (relax.op.reshape(node.cast(k, "float32"), [-1]) for k in scales)
        scale = node.let(a * b * as_expr(np.array(factor, np.float32)))
    return _dequantized(given(node, node.values[i], scale), -1)


def quantized(node: Node, y: Value, i: int, like: int) -> relax.Expr:
    """`y` by the scale and the zero point from input `i` on. With no zero point it gets the type of
    input `like`."""
    scale = node.values[i] if node.dtype(i) == "float32" else node.let(node.cast(i, "float32"))
    zero = node.values[i + 1] if node.has(i + 1) else np.zeros(node.shape(i), node.dtype(like))
    inner = given(node, node.let(as_expr(y)), scale, zero)
    return quantization.quantize(_checked(inner, inner.dtype(2), None))
