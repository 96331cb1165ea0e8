"""Convolutions and pools, with their attributes checked and `auto_pad` made explicit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax, te

from .... import limits
from ...._tvm import Expr, tir
from ....fold.affine import along
from ....kernels.specs import Window
from ....kernels.specs.attributes import Attributes
from ....kernels.specs.pool import sliding_axes
from ....kernels.te.elements import reduce_axes
from ....kernels.te.windows import pool_indices
from ....kernels.tir.indexing import clamped, ravel
from ....relax.op_names import AVERAGE_POOLS, CONVS, MAX_POOLS, TRANSPOSED_CONVS
from ...node import Node, Value
from ..guards import within
from ..indexing import scattered

op = relax.op


def _spatial(node: Node) -> tuple[int, ...]:
    if not 3 <= (rank := len(node.shape(0))) <= 5:
        raise node.error(f"needs an input of rank 3, 4 or 5, not {rank}")
    return node.shape(0)[2:]


def _attributes(node: Node) -> Attributes:
    return Attributes(str(node), node.attribute)


def _kernel(node: Node, depth: int) -> tuple[int, ...]:
    """The kernel's spatial dimensions. Checks that the weights take `depth` input channels."""
    x, w = node.shape(0), node.shape(1)
    if len(_spatial(node)) != len(w) - 2 or depth != x[1]:
        groups = node.attribute("group", 1)
        raise node.error(f"has weights {w} in {groups} groups, which do not fit its input {x}")
    if tuple(node.attribute("kernel_shape") or w[2:]) != w[2:]:
        raise node.error(f"has kernel_shape {list(node.attribute('kernel_shape'))}, weights {w}")
    return w[2:]


def _with_bias(node: Node, y: relax.Expr, channels: int) -> relax.Expr:
    if not node.has(2):
        return y
    if node.shape(2) != (channels,):
        raise node.error(f"has {channels} channels, but a bias of shape {node.shape(2)}")
    return op.add(y, op.reshape(node.input(2), along(1, len(node.shape(0)))))


def conv(node: Node) -> relax.Expr:
    groups = node.attribute("group", 1)
    spatial, kernel = _spatial(node), _kernel(node, math.prod(node.shape(1)[1:2]) * groups)
    w = _attributes(node).window(spatial, kernel)
    y = getattr(op.nn, CONVS[len(w.kernel) - 1])(
        node.input(0), node.input(1), w.strides, w.before + w.after, w.dilations, groups
    )
    return _with_bias(node, node.emit(y), node.shape(1)[0])


def conv_transpose(node: Node) -> relax.Expr:
    kernel, groups = _kernel(node, math.prod(node.shape(1)[:1])), node.attribute("group", 1)
    a, spatial, rank = _attributes(node), np.array(_spatial(node)), len(kernel)
    strides, dilations = (a.sizes(name, rank, 1) for name in ("strides", "dilations"))
    extra = a.sizes("output_padding", rank, 0)
    full = (spatial - 1) * strides + (np.array(kernel) - 1) * dilations + 1 + extra
    wanted = node.attribute("output_shape")
    if wanted is None and a.auto_pad.startswith("SAME"):
        wanted = spatial * strides
    pads = a.pads(None if wanted is None else (full - wanted[-rank:]).tolist(), rank)
    # Output padding is less padding at the end. A pad may come out negative, which adds elements.
    pads = (*pads[:rank], *(pad - n for pad, n in zip(pads[rank:], extra, strict=True)))
    if min(full - extra - pads[:rank] - pads[rank:]) < 1:
        raise node.error(f"has pads that leave nothing of its output {full.tolist()}")
    y = getattr(op.nn, TRANSPOSED_CONVS[rank - 1])(
        node.input(0), node.input(1), strides, pads, dilation=dilations, groups=groups
    )
    return _with_bias(node, node.emit(y), node.shape(1)[1] * groups)


def _pool_window(node: Node) -> Window:
    a, spatial = _attributes(node), _spatial(node)
    return a.window(spatial, a.sizes("kernel_shape", len(spatial), 1))


def _pool(node: Node, operators: Sequence[str], w: Window) -> relax.Expr:
    pool = getattr(op.nn, operators[len(w.kernel) - 1])
    window = w.kernel, w.strides, w.before + w.after, w.dilations
    flags = {name: bool(node.attribute(name)) for name in ("ceil_mode", "count_include_pad")}
    return node.emit(pool(node.input(0), *window, **flags))


def average_pool(node: Node) -> relax.Expr:
    return _pool(node, AVERAGE_POOLS, _pool_window(node))


def max_pool(node: Node) -> list[Value]:
    y = _pool(node, MAX_POOLS, window := _pool_window(node))
    if not node.has_output(1):
        return [y]
    axes, transposed = sliding_axes(_spatial(node), window), bool(node.attribute("storage_order"))
    indices = node.builder.call_te(
        lambda x, y: pool_indices(x, y, axes, transposed),
        *(node.input(0), y),
        primfunc_name_hint="max_pool_indices",
    )
    return [y, node.emit(indices)]


def _spatial_axes(node: Node) -> list[int]:
    if (rank := node.rank(0)) < 3:
        raise node.error(f"needs an input of rank 3 or more, not {rank}")
    return list(range(2, rank))


def global_average_pool(node: Node) -> relax.Expr:
    return op.mean(node.input(0), _spatial_axes(node), keepdims=True)


def global_max_pool(node: Node) -> relax.Expr:
    return op.max(node.input(0), _spatial_axes(node), keepdims=True)


def _lp(node: Node, total: Callable[[relax.Expr], relax.Expr]) -> relax.Expr:
    x, p = node.widened(), node.attribute("p", 2)
    if p < 1:
        raise node.error(f"needs a p of 1 or more, not {p}")
    if p == 2:
        return node.narrowed(op.sqrt(total(x * x)))
    powers = total(op.abs(x) if p == 1 else op.power(op.abs(x), node.number(p)))
    return node.narrowed(powers if p == 1 else op.power(powers, node.number(1 / p)))


def global_lp_pool(node: Node) -> relax.Expr:
    return _lp(node, lambda x: op.sum(x, _spatial_axes(node), keepdims=True))


def lp_pool(node: Node) -> relax.Expr:
    """A sum is an average that counts every tap, so the pads reach as far as the last window."""
    w, spatial = _pool_window(node), _spatial(node)
    axes = zip(w.reach(w.output), w.before, spatial, strict=True)
    pads = (*w.before, *(max(reach - before - n, 0) for reach, before, n in axes))
    pool = getattr(op.nn, AVERAGE_POOLS[len(spatial) - 1])
    settings = w.kernel, w.strides, pads, w.dilations
    return _lp(node, lambda x: pool(x, *settings, count_include_pad=True) * node.number(w.taps))


def max_unpool(node: Node) -> relax.Expr:
    """An index counts through the whole output, as those of a max pool do through its input."""
    a, spatial = _attributes(node), node.shape(0)[2:]
    kernel, strides = (a.sizes(name, len(spatial), 1) for name in ("kernel_shape", "strides"))
    pads = np.reshape(a.pads(None, len(spatial)), (2, -1)).sum(0)
    own = (*node.shape(0)[:2], *((np.array(spatial) - 1) * strides + kernel - pads).tolist())
    shape = tuple(node.integers(2, "output_shape")) or own
    if len(shape) != len(own) or min(shape) < 1 or node.shape(1) != node.shape(0):
        raise node.error(f"needs an index for each value, and an output shape unlike {shape}")
    limits.check_shape(f"the output of {node}", shape)
    places = within(node, 1, 0, math.prod(shape) - 1, "indices")
    zeros = op.zeros([math.prod(shape), 1], node.dtype(0))
    return op.reshape(scattered(node, zeros, places, node.input(0)), shape)


def col2im(node: Node) -> relax.Expr:
    """Each pixel adds up the taps that fall on it."""
    spatial, kernel = tuple(node.integers(1, "image_shape")), tuple(node.integers(2, "block_shape"))
    if not spatial or len(spatial) != len(kernel) or min(spatial + kernel) < 1 or node.rank(0) != 3:
        raise node.error("needs an input of rank 3, and two shapes of one length")
    w, (images, rows, columns) = _attributes(node).window(spatial, kernel), node.shape(0)
    if rows % w.taps or columns != math.prod(w.output):
        raise node.error(f"needs {math.prod(w.output)} columns of {w.taps} values to a channel")

    def element(at: Sequence[Expr], x: te.Tensor) -> Expr:
        taps, position, lands = reduce_axes(*kernel), [], []
        for i, tap, stride, dilation, before, count in zip(
            at[2:], taps, w.strides, w.dilations, w.before, w.output, strict=True
        ):
            start = i + before - tap * dilation
            position.append(clamped(start // stride, count - 1))
            lands.append(position[-1] * stride == start)
        value = x(at[0], at[1] * w.taps + ravel(taps, kernel), ravel(position, w.output))
        return te.sum(tir.Select(tir.all(*lands), value, tir.const(0, x.dtype)), taps)

    x = op.astype(node.input(0), "int32") if node.dtype(0) == "bool" else node.widened()
    return node.narrowed(node.compute("col2im", (images, rows // w.taps, *spatial), element, x))
