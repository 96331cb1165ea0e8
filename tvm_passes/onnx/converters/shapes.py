"""Operators that make a shape, or give elements a new one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax, te

from ... import limits
from ..._tvm import Expr, tir
from ...relax.constants import to_relax
from ...relax.values import cast
from ..node import Dim, Node, Value, as_expr, broadcast, const, dims_of, int64, is_same, unless
from .dynamic import bounded, broadcast_sizes, expanded, size_along, symbolic
from .guards import within

op = relax.op


def shape(node: Node) -> Value:
    part = slice(node.attribute("start"), node.attribute("end"))
    if all(isinstance(n, int) for n in node.dims(0)[part]):
        return np.array(node.dims(0)[part], np.int64)
    return size_along(node, 0, range(node.rank(0))[part])


def size(node: Node) -> relax.Expr:
    return op.prod(node.sizes(0))


def _length(node: Node, i: int, what: str) -> int:
    if node.rank(i) != 1 or not node.is_static(i):
        raise node.error(f"needs its {what} to be a vector of a fixed length")
    return node.shape(i)[0]


def constant_of_shape(node: Node) -> relax.Expr:
    value = node.attribute("value")
    fill = np.zeros((), np.float32) if value is None else value.numpy().reshape(())
    _length(node, 0, "shape")
    return expanded(node, to_relax(fill), symbolic(node, bounded(node, node.input(0))))


def arange(node: Node) -> relax.Expr:
    start, limit, step = (node.let(op.reshape(node.widened(i), ())) for i in range(3))
    step = unless(node, step, op.equal(step, node.number(0)), "has a step of 0")
    if "float" in node.wide:
        count = op.ceil(op.astype((limit - start) / step, "float64"))
        least, most = const(-1, np.float64), const(limits.ELEMENTS + 1, np.float64)
        count = node.let(op.minimum(op.maximum(count, least), most))
        count = unless(node, op.astype(count, "int64"), op.isnan(count), "has a bound that is NaN")
    else:
        first, last, stride = (cast(x, node.wide, "int64") for x in (start, limit, step))
        count = op.negative(op.floor_divide(first - last, stride))
    dims = symbolic(node, bounded(node, op.reshape(op.maximum(count, int64(0)), [1])))
    y = node.compute(
        "range", dims, lambda at, a, d: a() + at[0].astype(node.wide) * d(), start, step
    )
    return node.narrowed(y)


def eye_like(node: Node) -> relax.Expr:
    if node.rank(0) != 2:
        raise node.error("needs an input of rank 2")
    k, to = node.attribute("k", 0), node.dtype_attribute("dtype", node.dtype(0))
    is_one = node.compute("eye", node.dims(0), lambda at: at[1] - at[0] == k)
    return op.where(is_one, const(1, to), const(0, to))


def reshape(node: Node) -> relax.Expr:
    rank, copies_zeros = _length(node, 1, "shape"), not node.attribute("allowzero")
    known: list[Dim] = [None] * rank
    if node.is_constant(1):
        known = node.integers(1, "shape")
        if copies_zeros:
            known = [node.dims(0)[node.axis(i)] if n == 0 else n for i, n in enumerate(known)]
        if node.is_static(0):
            return op.reshape(node.input(0), relax.ShapeExpr(_resolved(node, known)))
        known = [None if is_same(n, -1) else n for n in known]
    have, want, problem = node.sizes(0), node.input(1), "changes the number of elements"
    if not rank:
        is_other = op.not_equal(op.prod(have), int64(1))
        return op.reshape(unless(node, node.input(0), is_other, problem), ())
    if copies_zeros and node.rank(0):
        copied = op.take(have, int64(range(rank)), 0, "clip")
        want = node.let(op.where(op.equal(want, int64(0)), copied, want))
    total = node.let(op.prod(have)) if node.rank(0) else int64(1)
    rest = op.maximum(op.abs(op.prod(want)), int64(1))
    want = bounded(node, op.where(op.equal(want, int64(-1)), op.divide(total, rest), want))
    want = unless(node, want, op.not_equal(op.prod(want), total), problem)
    return op.reshape(node.input(0), relax.ShapeExpr(symbolic(node, want, known)))


def _resolved(node: Node, sizes: list[int]) -> list[int]:
    """A shape for the first input's elements, with its -1 worked out."""
    total, given = math.prod(node.shape(0)), math.prod(n for n in sizes if n != -1)
    new = [total // max(given, 1) if n == -1 else n for n in sizes]
    if sizes.count(-1) > 1 or min(new, default=0) < 0 or math.prod(new) != total:
        raise node.error(f"cannot give a tensor of shape {node.shape(0)} the shape {sizes}")
    return new


def flatten(node: Node) -> relax.Expr:
    dims, axis = node.dims(0), node.attribute("axis", 1)
    axis = axis if axis == len(dims) else node.axis(axis)
    sizes = math.prod(dims[:axis]), math.prod(dims[axis:])
    return op.reshape(node.input(0), relax.ShapeExpr(sizes))


def _marked_axes(node: Node, rank: int) -> relax.Expr:
    """A vector that is 1 at each axis that the second input lists, and 0 at the others."""
    axes = op.astype(within(node, 1, -rank, rank - 1, "axes"), "int64")
    column = op.reshape(op.floor_mod(axes, int64(rank)), [_length(node, 1, "axes"), 1])
    marks = node.let(op.sum(op.astype(op.equal(column, int64(range(rank))), "int64"), 0))
    return unless(node, marks, op.greater(marks, int64(1)), "names an axis twice")


def squeeze(node: Node) -> relax.Expr:
    dims, x = node.dims(0), node.input(0)
    if not node.is_constant(1):
        gone, sizes = _marked_axes(node, len(dims)), node.sizes(0)
        is_long = op.not_equal(gone * (sizes - int64(1)), int64(0))
        x = unless(node, x, is_long, "drops an axis whose size is not 1")
        if not (rank := len(dims) - node.shape(1)[0]):
            return op.reshape(x, ())
        # Output axis `k` is the first input axis at which the count of kept axes reaches `k + 1`.
        kept = op.cumsum(int64(1) - gone, 0)
        earlier = op.astype(op.less_equal(kept, int64(np.arange(rank)[:, None])), "int64")
        sizes = op.take(sizes, op.sum(earlier, 1), 0, "clip")
        return op.reshape(x, relax.ShapeExpr(symbolic(node, sizes)))
    axes = node.axes(node.integers(1, "axes"))
    if not axes and not node.has(1):
        axes = [axis for axis, n in enumerate(node.shape(0)) if n == 1]
    if any(isinstance(dims[axis], int) and dims[axis] != 1 for axis in axes):
        raise node.error("drops an axis whose size is not 1")
    x = node.matched(x, [1 if axis in axes else n for axis, n in enumerate(dims)])
    return op.squeeze(x, axes) if axes else x


def unsqueeze(node: Node) -> relax.Expr:
    if node.is_constant(1):
        given = node.integers(1, "axes")
        axes = sorted(node.axes(given, node.rank(0) + len(given)))
        return op.expand_dims(node.input(0), axes) if axes else node.input(0)
    rank = node.rank(0) + _length(node, 1, "axes")
    new = _marked_axes(node, rank)
    sizes = node.sizes(0) if node.rank(0) else int64([1])
    old = op.take(sizes, op.cumsum(int64(1) - new, 0, exclusive=True), 0, "clip")
    sizes = op.where(op.equal(new, int64(1)), int64(1), old)
    return op.reshape(node.input(0), relax.ShapeExpr(symbolic(node, sizes)))


def expand(node: Node) -> relax.Expr:
    rank, dims = _length(node, 1, "shape"), node.dims(0)
    wanted: list[Dim] = [None] * rank
    if node.is_constant(1):
        # Some exporters write PyTorch's -1 for a size that is kept, and TVM's converter accepts it.
        wanted = [1 if n == -1 else n for n in node.integers(1, "shape")]
        node.values[1] = np.array(wanted, np.int64)
        if node.is_static(0):
            return op.broadcast_to(node.input(0), np.broadcast_shapes(dims, wanted))
    known = [n if isinstance(n, int) else None for n in broadcast([dims, wanted])]
    sizes = broadcast_sizes(node, [node.sizes(0), node.input(1)])
    return expanded(node, node.input(0), symbolic(node, sizes, known))


def tile(node: Node) -> relax.Expr:
    if _length(node, 1, "repeats") != node.rank(0):
        raise node.error("needs a number of repeats for each axis")
    repeats = within(node, 1, 0, limits.ELEMENTS, "repeats")
    if node.is_constant(1):
        dims = [n * k for n, k in zip(node.dims(0), node.integers(1, "repeats"), strict=True)]
    else:
        dims = symbolic(node, bounded(node, repeats * node.sizes(0)))

    def element(at: Sequence[Expr], x: te.Tensor) -> Expr:
        return x(*(tir.truncmod(i, tir.max(n, 1)) for i, n in zip(at, x.shape, strict=True)))

    return node.compute("tile", dims, element, node.input(0))


def concatenated(node: Node, parts: Sequence[Value], axis: int) -> Value:
    """`parts` joined along `axis`. Their other sizes are checked, if need be at run time."""
    shapes = [*map(dims_of, parts)]
    if len({*map(len, shapes)}) != 1:
        raise node.error("needs parts of one rank")
    axis = node.axis(axis, len(shapes[0]))
    common = [min(each, key=lambda n: not isinstance(n, int)) for each in zip(*shapes, strict=True)]
    kept = []
    for part, dims in zip(parts, shapes, strict=True):
        common[axis] = dims[axis]
        checked = node.matched(as_expr(part), common)
        if not is_same(dims[axis], 0):
            kept.append(checked)
    if len(known := [part for part in parts if isinstance(part, np.ndarray)]) == len(parts):
        return np.concatenate(known, axis)
    return op.concat(kept, axis) if len(kept) > 1 else kept[0] if kept else parts[0]


def concat(node: Node) -> Value:
    return concatenated(node, node.values, node.attribute("axis"))


def _block_size(node: Node) -> int:
    if node.rank(0) != 4 or (side := node.attribute("blocksize")) < 1:
        raise node.error("needs an input of rank 4, and a block size above 0")
    return int(side)


def _in_blocks(node: Node, split: Sequence[Dim], order: Sequence[int], to: Sequence[Dim]) -> Value:
    """Reshape, transpose, reshape. The run fails if the block does not divide a dynamic size."""
    if node.is_static(0) and math.prod(split) != math.prod(node.shape(0)):
        raise node.error(f"has a block size that does not divide its input {node.shape(0)}")
    return op.reshape(op.permute_dims(op.reshape(node.input(0), split), order), to)


def depth_to_space(node: Node) -> Value:
    side, (n, c, h, w) = _block_size(node), node.dims(0)
    c, to = c // side**2, [n, c // side**2, h * side, w * side]
    if node.choice("mode", "DCR", "CRD") == "DCR":
        return _in_blocks(node, [n, side, side, c, h, w], [0, 3, 4, 1, 5, 2], to)
    return _in_blocks(node, [n, c, side, side, h, w], [0, 1, 4, 2, 5, 3], to)


def space_to_depth(node: Node) -> Value:
    side, (n, c, h, w) = _block_size(node), node.dims(0)
    h, w, is_dcr = h // side, w // side, node.choice("mode", "DCR", "CRD") == "DCR"
    order = [0, 3, 5, 1, 2, 4] if is_dcr else [0, 1, 3, 5, 2, 4]
    return _in_blocks(node, [n, c, h, side, w, side], order, [n, c * side**2, h, w])
