"""Convolutions and matrix products of bytes, with sums in int32."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from tvm import relax

from ....fold.affine import along
from ...node import Node, Value, as_expr
from . import products, windows

op = relax.op


def _centred(node: Node, i: int, axis: int | None) -> Value:
    """Input `i` less its zero point, in int32. A vector of zero points lies along `axis`."""
    x, zero, rank = node.values[i], node.values[i + 2] if node.has(i + 2) else None, node.rank(i)
    if zero is None:
        return x.astype(np.int32) if isinstance(x, np.ndarray) else node.let(node.cast(i, "int32"))
    sizes = shape = node.shape(i + 2)
    if math.prod(sizes) == 1:
        shape = ()
    elif len(sizes) == 1 and axis is not None and sizes[0] == node.dims(i)[axis]:
        shape = tuple(along(axis % rank, rank))
    elif axis is None or axis >= 0 or len(sizes) != rank or rank == 1:
        raise node.error(f"has a zero point of shape {sizes}, for a tensor of {node.dims(i)}")
    if not isinstance(zero, np.ndarray):
        return node.let(node.cast(i, "int32") - op.astype(op.reshape(zero, shape), "int32"))
    zero = zero.astype(np.int32).reshape(shape)
    if isinstance(x, np.ndarray):
        return x - zero
    return node.let(node.cast(i, "int32") - as_expr(zero))


def conv(node: Node) -> relax.Expr:
    return windows.conv(replace(node, values=[_centred(node, 0, None), _centred(node, 1, 0)]))


def matmul(node: Node) -> relax.Expr:
    """A vector of zero points has one for each row of the first input, or column of the second."""
    rows = -min(node.rank(0), 2)
    return products.matmul(replace(node, values=[_centred(node, 0, rows), _centred(node, 1, -1)]))
