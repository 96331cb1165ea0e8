"""One spelling for each operator that has a kernel."""

from __future__ import annotations

import numpy as np
import tvm
from tvm import relax

from ..kernels.array import ceil_div
from .constants import to_relax
from .graph import Graph, rule_pass
from .imported import legalized_clip, legalized_pad, spelled_instance_norm
from .values import (
    AVERAGE_POOLS,
    CONVS,
    MAX_POOLS,
    TRANSPOSED_CONVS,
    along,
    dtype,
    ints,
    is_plane,
    is_static,
    operator,
    plane_letters,
    shape,
)

_ADAPTIVE_POOLS = ("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")


def fold_constants() -> tvm.transform.Pass:
    return rule_pass("FoldConstants", _constant)


def canonicalize() -> list[tvm.transform.Pass]:
    return [
        rule_pass("ChannelsFirst", _conv_layout, _pool_layout, _norm_layout),
        rule_pass(
            "Canonicalize",
            _adaptive_pool,
            _nearest_resize,
            _group_norm,
            _prelu,
            legalized_clip,
            legalized_pad,
            spelled_instance_norm,
        ),
    ]


def _constant(graph: Graph, var: relax.Var) -> relax.Expr | None:
    array = graph.constant(var)
    return to_relax(array) if array is not None and operator(graph.values[var]) else None


def _permuted(x: relax.Expr, have: str, want: str) -> relax.Expr:
    return x if have == want else relax.op.permute_dims(x, [have.index(axis) for axis in want])


def _conv_layout(graph: Graph, var: relax.Var) -> relax.Expr | None:
    """Any order of axes becomes channels-first, between transposes."""
    if not (call := graph.call(var, *CONVS, *TRANSPOSED_CONVS)):
        return None
    a, plane, transposed = (
        call.attrs,
        plane_letters(len(call.attrs.strides)),
        call.name in TRANSPOSED_CONVS,
    )
    have = str(a.data_layout), str(a.kernel_layout), str(a.out_layout)
    want = "NC" + plane, ("IO" if transposed else "OI") + plane, "NC" + plane
    if have == want or list(map(sorted, have)) != list(map(sorted, want)):
        return None
    x, w = (_permuted(call.args[i], have[i], want[i]) for i in range(2))
    options = {"output_padding": ints(a.output_padding)} if transposed else {}
    y = getattr(relax.op.nn, call.name)(
        x,
        w,
        strides=ints(a.strides),
        padding=ints(a.padding),
        dilation=ints(a.dilation),
        groups=a.groups,
        out_dtype=a.out_dtype,
        **options,
    )
    return _permuted(y, want[2], have[2])


def _pool_layout(graph: Graph, var: relax.Var) -> relax.Expr | None:
    if not (call := graph.call(var, *MAX_POOLS, *AVERAGE_POOLS, *_ADAPTIVE_POOLS)):
        return None
    a, name = call.attrs, call.name
    have, want = (str(a.layout), str(a.out_layout)), "NC" + plane_letters(int(name[-2]))
    if have == (want, want) or any(sorted(layout) != sorted(want) for layout in have):
        return None
    if name in _ADAPTIVE_POOLS:
        options = [a.output_size and ints(a.output_size)]
    else:
        options = [*map(ints, (a.pool_size, a.strides, a.padding, a.dilation))]
        options += [a.ceil_mode, a.count_include_pad]
    y = getattr(relax.op.nn, name)(_permuted(call.args[0], have[0], want), *options)
    return _permuted(y, want, have[1])


def _norm_layout(graph: Graph, var: relax.Var) -> relax.Expr | None:
    if not (call := graph.call(var, "instance_norm")) or (rank := var.ty.ndim) < 3:
        return None
    a = call.attrs
    order = [0, int(a.channel_axis) % rank, *sorted(axis % rank for axis in ints(a.axes))]
    if order == list(range(rank)) or sorted(order) != list(range(rank)):
        return None
    x, plane = relax.op.permute_dims(call.args[0], order), list(range(2, rank))
    y = relax.op.nn.instance_norm(x, *call.args[1:], 1, plane, a.epsilon, a.center, a.scale)
    return relax.op.permute_dims(y, np.argsort(order).tolist())


def _adaptive_pool(graph: Graph, var: relax.Var) -> relax.Expr | None:
    """Equal cells that do not overlap are an ordinary average pool."""
    call = graph.call(var, *_ADAPTIVE_POOLS)
    if not call or not is_static(call.args[0]) or not str(call.attrs.layout).isupper():
        return None
    have, want = shape(call.args[0])[2:], shape(var)[2:]
    if any(n % m for n, m in zip(have, want, strict=True)):
        return None
    size = tuple(ceil_div(n, m) for n, m in zip(have, want, strict=True))
    return getattr(relax.op.nn, AVERAGE_POOLS[len(size) - 1])(call.args[0], size, size)


_REPEATING_MODES = {
    "asymmetric": ("floor", ""),
    "half_pixel": ("round", "round_prefer_floor", "round_prefer_ceil"),
    "pytorch_half_pixel": ("round", "round_prefer_floor", "round_prefer_ceil"),
}
"""The roundings with which each coordinate mode, at a whole factor, takes cell `i // factor`."""


def _nearest_resize(graph: Graph, var: relax.Var) -> relax.Expr | None:
    call = graph.call(var, "resize2d", "resize3d")
    if not call or not is_static(call.args[0]) or not is_static(var, [str(call.args[0].ty.dtype)]):
        return None
    a, y = call.attrs, call.args[0]
    roundings = _REPEATING_MODES.get(str(a.coordinate_transformation_mode), ())
    axes = list(zip(shape(y), shape(var), strict=True))
    if a.method != "nearest_neighbor" or a.rounding_method not in roundings:
        return None
    if any(want % have for have, want in axes):
        return None
    for axis, (have, want) in enumerate(axes):
        if want > have:
            y = relax.op.repeat(y, want // have, axis)
    return y


def _group_norm(graph: Graph, var: relax.Var) -> relax.Expr | None:
    """An instance norm of each group. TVM's own takes the variance as `E[x²] - E[x]²`."""
    if not (call := graph.call(var, "group_norm")) or not is_static(var):
        return None
    (x, gamma, beta), a, rank = call.args, call.attrs, var.ty.ndim
    if a.channel_axis % rank != 1 or not is_plane(a.axes, x):
        return None
    ones = np.ones(a.num_groups, dtype(x))
    y = relax.op.reshape(x, [shape(x)[0], a.num_groups, -1])
    y = relax.op.nn.instance_norm(y, to_relax(ones), to_relax(0 * ones), 1, [2], a.epsilon)
    y = relax.op.reshape(y, shape(x))
    y = relax.op.multiply(y, relax.op.reshape(gamma, along(1, rank))) if a.scale else y
    return relax.op.add(y, relax.op.reshape(beta, along(1, rank))) if a.center else y


def _prelu(graph: Graph, var: relax.Var) -> relax.Expr | None:
    """`x * slope` below zero is `relu(x) - slope * relu(-x)`, which broadcasts as others do."""
    if not (call := graph.call(var, "prelu")) or not is_static(var):
        return None
    x, rank = call.args[0], var.ty.ndim
    slope = relax.op.reshape(call.args[1], along(int(call.attrs.axis) % rank, rank))
    below = relax.op.multiply(slope, relax.op.nn.relu(relax.op.negative(x)))
    return relax.op.subtract(relax.op.nn.relu(x), below)
