"""Relax's own norms and attention, spelled out as the importers spell them.

The fusion planner finds its kernels in that form. Any that it does not take stay right.
"""

from __future__ import annotations

import numpy as np
from tvm import relax

from ...kernels.specs import widened
from ..constants import to_relax
from ..graph import Graph
from ..values import cast, dtype, ints, is_static, shape

op = relax.op


def spelled_norm(graph: Graph, var: relax.Var) -> relax.Expr | None:
    call = graph.call(var, "layer_norm", "rms_norm")
    if not call or not all(is_static(x, [dtype(var)]) for x in call.args) or not is_static(var):
        return None
    (x, *vectors), a = call.args, call.attrs
    axes = [axis % var.ty.ndim for axis in ints(a.axes)]
    if not axes or axes != sorted(set(axes)):
        return None
    wide = widened(dtype(var))
    x = cast(x, dtype(var), wide)
    if call.name == "layer_norm":
        x = op.subtract(x, op.mean(x, axes, keepdims=True))
    variance = op.mean(op.square(x), axes, keepdims=True)
    y = op.multiply(x, op.rsqrt(op.add(variance, relax.const(float(a.epsilon), wide))))
    sizes = [n if axis in axes else 1 for axis, n in enumerate(shape(var))]
    flags = getattr(a, "scale", True), getattr(a, "center", True)
    for vector, apply, is_used in zip(vectors, (op.multiply, op.add), flags, strict=False):
        if is_used and (known := graph.constant(vector)) is not None:
            y = apply(y, to_relax(known.reshape(sizes).astype(wide)))
        elif is_used:
            y = apply(y, cast(op.reshape(vector, sizes), dtype(var), wide))
    return cast(y, wide, dtype(var))


def spelled_attention(graph: Graph, var: relax.Var) -> relax.Expr | None:
    """Its tensors are `[batch, tokens, heads, features]`."""
    call = graph.call(var, "attention", "attention_bias")
    if not call or not all(is_static(x, [dtype(var)]) for x in call.args) or not is_static(var):
        return None
    (q, k, v, *bias), a = call.args, call.attrs
    (_, queries, heads, depth), (_, keys, shared, _) = shape(q), shape(k)
    if a.window_size is not None or heads != shared or shape(v)[2] != heads:
        return None
    scores = op.matmul(op.permute_dims(q, [0, 2, 1, 3]), op.permute_dims(k, [0, 2, 3, 1]))
    scale = depth**-0.5 if a.scale is None else float(a.scale.value)
    scores = op.multiply(scores, relax.const(scale, dtype(var)))
    scores = op.add(scores, *bias) if bias else scores
    if a.causal_mask is not None:
        if a.causal_mask not in ("TopLeft", "BottomRight") or queries > keys:
            return None
        is_seen = np.tri(queries, keys, (keys - queries) * (a.causal_mask == "BottomRight"), bool)
        scores = op.where(to_relax(is_seen), scores, relax.const(-np.inf, dtype(var)))
    y = op.matmul(op.nn.softmax(scores), op.permute_dims(v, [0, 2, 1, 3]))
    return op.permute_dims(y, [0, 2, 1, 3])
