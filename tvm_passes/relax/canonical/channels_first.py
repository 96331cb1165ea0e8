"""Convolutions, pools and norms in any order of axes become channels-first."""

from __future__ import annotations

import numpy as np
import tvm
from tvm import relax

from ..graph import Graph, rule_pass
from ..op_names import ADAPTIVE_POOLS, AVERAGE_POOLS, CONVS, MAX_POOLS, TRANSPOSED_CONVS
from ..values import ints, spatial_letters
from .transposes import cancel_transposes


def channels_first() -> tvm.transform.Pass:
    layouts = rule_pass("ChannelsFirst", _conv_layout, _pool_layout, _norm_layout)
    return tvm.transform.Sequential([layouts, cancel_transposes()])


def _permuted(x: relax.Expr, have: str, want: str) -> relax.Expr:
    return x if have == want else relax.op.permute_dims(x, [have.index(axis) for axis in want])


def _conv_layout(graph: Graph, var: relax.Var) -> relax.Expr | None:
    if not (call := graph.call(var, *CONVS, *TRANSPOSED_CONVS)):
        return None
    a, transposed = call.attrs, call.name in TRANSPOSED_CONVS
    spatial = spatial_letters(len(a.strides))
    have = str(a.data_layout), str(a.kernel_layout), str(a.out_layout)
    want = "NC" + spatial, ("IO" if transposed else "OI") + spatial, "NC" + spatial
    if have == want or list(map(sorted, have)) != list(map(sorted, want)):
        return None
    x, w = (_permuted(call.args[i], have[i], want[i]) for i in range(2))
    options = {"output_padding": ints(a.output_padding)} if transposed else {}
    options |= {name: ints(getattr(a, name)) for name in ("strides", "padding", "dilation")}
    y = getattr(relax.op.nn, call.name)(x, w, groups=a.groups, out_dtype=a.out_dtype, **options)
    return _permuted(y, want[2], have[2])


def _pool_layout(graph: Graph, var: relax.Var) -> relax.Expr | None:
    if not (call := graph.call(var, *MAX_POOLS, *AVERAGE_POOLS, *ADAPTIVE_POOLS)):
        return None
    a, name = call.attrs, call.name
    have, want = (str(a.layout), str(a.out_layout)), "NC" + spatial_letters(int(name[-2]))
    if have == (want, want) or any(sorted(layout) != sorted(want) for layout in have):
        return None
    if name in ADAPTIVE_POOLS:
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
    x, spatial = relax.op.permute_dims(call.args[0], order), list(range(2, rank))
    y = relax.op.nn.instance_norm(x, *call.args[1:], 1, spatial, a.epsilon, a.center, a.scale)
    return relax.op.permute_dims(y, np.argsort(order).tolist())
