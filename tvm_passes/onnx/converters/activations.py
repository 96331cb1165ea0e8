"""Activations, in the elementwise operators that a kernel can take as its epilogue."""

from __future__ import annotations

import numpy as np
from tvm import relax

from ...relax.constants import to_relax
from ..node import Node, Value

op = relax.op
_MISH_IS_LINEAR = 20
"""From this `x` up, `tanh(softplus(x))` rounds to 1, in float64 too."""


def small_log1p(node: Node, x: relax.Expr) -> relax.Expr:
    """`log(1 + x)` for a finite `x >= 0`. The second term puts back what the sum rounds away."""
    x, one = node.let(x), node.number(1)
    total = node.let(x + one)
    return op.log(total) + (x - (total - one)) / total


def _exponential(node: Node, alpha: float, gamma: float = 1) -> relax.Expr:
    x = node.widened()
    below = op.exp(op.minimum(x, node.number(0))) - node.number(1)
    y = op.nn.relu(x) + below * node.number(alpha)
    return node.narrowed(y if gamma == 1 else y * node.number(gamma))


def elu(node: Node) -> relax.Expr:
    return _exponential(node, node.attribute("alpha", 1))


def selu(node: Node) -> relax.Expr:
    alpha = node.attribute("alpha", 1.67326319217681884765625)
    return _exponential(node, alpha, node.attribute("gamma", 1.05070102214813232421875))


def softplus(node: Node) -> relax.Expr:
    x = node.widened()
    return node.narrowed(op.nn.relu(x) + small_log1p(node, op.exp(op.negative(op.abs(x)))))


def mish(node: Node) -> relax.Expr:
    """`tanh(log(1 + e))` is `n / (n + 2)`, where `n = e (e + 2)`."""
    x, two = node.widened(), node.number(2)
    e = node.let(op.exp(op.minimum(x, node.number(_MISH_IS_LINEAR))))
    n = node.let(e * (e + two))
    return node.narrowed(x * (n / (n + two)))


def hard_sigmoid(node: Node) -> relax.Expr:
    slope, offset = node.attribute("alpha", float(np.float32(0.2))), node.attribute("beta", 0.5)
    ramp = node.widened() * node.number(slope) + node.number(offset)
    return node.narrowed(op.minimum(op.nn.relu(ramp), node.number(1)))


def hard_swish(node: Node) -> relax.Expr:
    """The clip comes before the multiply by 1/6, so that -3 gives exactly 0."""
    x = node.widened()
    clipped = op.minimum(op.nn.relu(x + node.number(3)), node.number(6))
    return node.narrowed(x * (clipped * node.number(1 / 6)))


def gelu(node: Node) -> relax.Expr:
    x = node.widened()
    if node.choice("approximate", "none", "tanh") == "none":
        return node.narrowed(op.nn.gelu(x))
    # `(1 + tanh(z)) / 2` is `sigmoid(2 z)`, and the factor is `2 sqrt(2 / pi)`.
    z = x * (x * x * node.number(0.044715) + node.number(1))
    return node.narrowed(x * op.sigmoid(z * node.number(1.5957691216057308)))


def prelu(node: Node) -> relax.Expr:
    x, slope = node.widened(), node.widened(1)
    if "float" not in node.wide:
        return op.where(op.less(x, node.number(0)), x * slope, x)
    return node.narrowed(op.nn.relu(x) - slope * op.nn.relu(op.negative(x)))


def thresholded_relu(node: Node) -> relax.Expr:
    x = node.widened()
    is_kept = op.greater(x, node.number(node.attribute("alpha", 1)))
    return node.narrowed(op.where(is_kept, x, node.number(0)))


def shrink(node: Node) -> relax.Expr:
    """Whole numbers are shrunk as floats, and then truncated."""
    wide = node.wide if "float" in node.wide else "float64"
    limit = relax.const(node.attribute("lambd", 0.5), wide)
    bias = relax.const(node.attribute("bias", 0), wide)
    x = node.let(op.astype(node.input(0), wide))
    above = op.where(op.greater(x, limit), x - bias, relax.const(0, wide))
    return node.narrowed(op.where(op.less(x, op.negative(limit)), x + bias, above))


def dropout(node: Node) -> list[Value]:
    if node.constant(2, "training_mode") and not (node.has(1) and not node.constant(1, "ratio")):
        raise node.error("cannot be imported in training mode")
    kept = np.ones((), bool if node.opset >= 10 else node.dtype(0))
    if node.is_static(0):
        return [node.values[0], np.broadcast_to(kept, node.shape(0))]
    return [node.values[0], op.broadcast_to(to_relax(kept), node.dims(0))]
