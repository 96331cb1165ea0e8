"""Shapes that are known only at run time, such as that of the boxes which a detector keeps.

Kernels do not check their arguments, so every size that they rely on is checked here.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import relax

from ... import limits
from ..._tvm import tir
from ..node import Dim, Node, broadcast, broadcast_index, dims_of, int64, is_same, take, unless

op = relax.op


def symbolic(node: Node, sizes: relax.Expr, known: Sequence[Dim] | None = None) -> list[Dim]:
    """A tensor of sizes as a shape. `known` has the sizes already known, and None for the rest."""
    sizes = node.let(sizes)
    dims = [tir.Var("size", "int64") for _ in range(dims_of(sizes)[0])]
    node.builder.match_cast(op.tensor_to_shape(sizes), relax.ShapeType(dims))
    return [new if old is None else old for new, old in zip(dims, known or dims, strict=True)]


def bounded(node: Node, sizes: relax.Expr) -> relax.Expr:
    sizes = node.let(sizes)
    total = op.prod(op.astype(op.maximum(sizes, int64(1)), "float64"))
    is_large = op.greater(total, relax.const(limits.ELEMENTS, "float64"))
    is_bad = op.logical_or(op.less(sizes, int64(0)), is_large)
    return unless(node, sizes, is_bad, f"has a size under 0, or over {limits.ELEMENTS:,} elements")


def size_along(node: Node, i: int, axes: object) -> relax.Expr:
    """The sizes of input `i` along an axis, or a list of them, as a tensor."""
    if node.is_static(i):
        return int64(np.array(node.shape(i))[np.asarray(axes, np.int64)])
    return node.let(take(node.sizes(i), axes))


def broadcast_sizes(node: Node, shapes: Sequence[relax.Expr]) -> relax.Expr:
    """The shape that some shapes, each a tensor, broadcast to."""
    rank = max(dims_of(shape)[0] for shape in shapes)
    result = int64([1] * rank)
    for shape in shapes:
        if not (count := dims_of(shape)[0]):
            continue
        own = node.let(op.concat([int64([1] * (rank - count)), shape]) if count < rank else shape)
        result = node.let(op.where(op.equal(result, int64(1)), own, result))
        differs = op.logical_and(op.not_equal(own, int64(1)), op.not_equal(own, result))
        result = unless(node, result, differs, "has shapes that do not broadcast")
    return bounded(node, result)


def expanded(node: Node, x: relax.Expr, dims: Sequence[Dim]) -> relax.Expr:
    """`x` broadcast to `dims`, which it is known to fit."""
    return node.compute("expand", dims, lambda at, x: x(*broadcast_index(x, at)), x)


def broadcast_inputs(node: Node) -> None:
    """Broadcast the inputs explicitly where a size may turn out to be 1, which Relax cannot do."""
    shapes = [node.dims(i) for i in range(len(node.values))]
    dims = broadcast(shapes)
    known = list(dims)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            n = shape[axis]
            if not isinstance(n, int) and not is_same(n, dims[axis]):
                known[axis] = None
    if not any(n is None for n in known):
        return
    sizes = broadcast_sizes(node, [node.sizes(i) for i in range(len(shapes))])
    dims = symbolic(node, sizes, [n if isinstance(n, int) else None for n in dims])
    for i, shape in enumerate(shapes):
        if not node.is_static(i):
            node.values[i] = expanded(node, node.input(i), dims[len(dims) - len(shape) :])
