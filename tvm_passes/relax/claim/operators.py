"""Which Relax calls have a kernel, and the spec of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from tvm import relax

from ...kernels.cpu import Spec
from ...kernels.cpu.conv.transforms import needs_direct_sums
from ...kernels.specs.array import Array
from ...kernels.specs.conv import Conv
from ...kernels.specs.dense import Dense
from ...kernels.specs.formula import Formula
from ...kernels.specs.pool import adaptive_axes, is_global, pool_spec, sliding_axes
from ...kernels.specs.reductions import GlobalPool, InstanceNorm
from ...kernels.specs.source import Pad, Remap, Repeat, Source, Spread
from ...kernels.specs.window import Window
from ..constants import to_relax
from ..graph import Call, Graph
from ..values import (
    ADAPTIVE_POOLS,
    AVERAGE_POOLS,
    CONVS,
    FLOATS,
    MAX_POOLS,
    PAD_MODES,
    TRANSPOSED_CONVS,
    dtype,
    ints,
    is_plane,
    is_static,
    plane_letters,
    shape,
)

_KERNEL_PAD_MODES = {theirs: ours for ours, theirs in PAD_MODES.items()}


@dataclass(frozen=True, eq=False)
class Operator:
    """A call that a kernel can compute from its first argument."""

    spec: Callable[[Source, Formula], Spec]
    """Takes that argument, with its prologue, and the epilogue."""
    weights: relax.Expr | np.ndarray | None = None
    vectors: Sequence[relax.Expr] = field(default_factory=tuple)
    """Arguments that the kernel takes as they are."""
    reads_remaps: bool = False


def _channels_first(call: Call, *attributes: str) -> bool:
    layout = "NC" + plane_letters(call.args[0].ty.ndim - 2)
    return all(getattr(call.attrs, name) == layout for name in attributes)


def _window(call: Call, kernel: Sequence[int]) -> Window:
    a, rank = call.attrs, len(kernel)
    pads = ints(a.padding)
    geometry = ints(a.strides), ints(a.dilation), pads[:rank], pads[rank:]
    return Window(tuple(kernel), *geometry, shape(call)[2:])


def _plain_conv(call: Call, order: str) -> bool:
    x, w = call.args
    return (
        _channels_first(call, "data_layout", "out_layout")
        and call.attrs.kernel_layout == order + plane_letters(x.ty.ndim - 2)
        and is_static(w, [dtype(x)])
        and dtype(call) == dtype(x)
    )


def _conv(graph: Graph, call: Call) -> Operator | None:
    if not _plain_conv(call, "OI"):
        return None
    w, groups = call.args[1], int(call.attrs.groups)
    known, window = graph.constant(w), _window(call, shape(w)[2:])
    traits = known is not None, known is not None and needs_direct_sums(known)
    return Operator(
        lambda x, epilogue: Conv(x, shape(call)[1], groups, window, epilogue, *traits),
        w if known is None else known,
        reads_remaps=True,
    )


def _transposed_conv(graph: Graph, call: Call) -> Operator | None:
    """An ordinary convolution, with mirrored weights, of the input with zeros between its cells."""
    if not _plain_conv(call, "IO") or (w := graph.constant(call.args[1])) is None:
        return None
    groups, kernel, given = int(call.attrs.groups), w.shape[2:], _window(call, w.shape[2:])
    w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2).reshape(shape(call)[1], -1, *kernel)
    ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
    before = tuple(
        span - 1 - pad for span, pad in zip(given.reach(ones), given.before, strict=True)
    )
    window = Window(kernel, ones, given.dilations, before, zeros, given.output)

    def spec(x: Source, epilogue: Formula) -> Conv:
        x = x if given.strides == ones else x.then(Spread(given.strides))
        return Conv(x, shape(call)[1], groups, window, epilogue, direct_sums=needs_direct_sums(w))

    return Operator(spec, np.flip(w, tuple(range(2, w.ndim))), reads_remaps=True)


def _dense(graph: Graph, call: Call) -> Operator | None:
    x, w = call.args
    if not is_static(w, [dtype(x)]) or w.ty.ndim != 2 or dtype(call) != dtype(x):
        return None
    known = graph.constant(w)
    return Operator(
        lambda x, epilogue: Dense(x, shape(w)[1], epilogue, known is not None),
        w if known is None else known,
    )


def _pool(graph: Graph, call: Call) -> Operator | None:
    if not _channels_first(call, "layout", "out_layout"):
        return None
    kind, plane = "max" if call.name in MAX_POOLS else "average", shape(call.args[0])[2:]
    if call.name in ADAPTIVE_POOLS:
        axes = adaptive_axes(plane, shape(call)[2:])
    else:
        axes = sliding_axes(plane, _window(call, ints(call.attrs.pool_size)))
    count_pads = bool(getattr(call.attrs, "count_include_pad", False))
    return Operator(
        lambda x, epilogue: pool_spec(x, kind, axes, epilogue, count_pads),
        reads_remaps=not is_global(axes),
    )


def _global_pool(graph: Graph, call: Call) -> Operator | None:
    if not is_plane(call.attrs.axis, call.args[0]):
        return None
    kind, keepdims = "max" if call.name == "max" else "average", bool(call.attrs.keepdims)
    return Operator(lambda x, epilogue: GlobalPool(x, kind, keepdims, epilogue))


def _norm(graph: Graph, call: Call) -> Operator | None:
    (x, *vectors), a = call.args, call.attrs
    if not is_plane(a.axes, x) or a.channel_axis % x.ty.ndim != 1:
        return None
    for i, (given, neutral) in enumerate([(a.scale, 1), (a.center, 0)]):
        if not given:
            vectors[i] = to_relax(np.full(shape(x)[1], neutral, dtype(x)))
    if not all(is_static(vector) for vector in vectors):
        return None
    scale, bias = (Array(shape(vector), dtype(vector)) for vector in vectors)
    span = shape(x)[1] // a.num_groups if call.name == "group_norm" else 1
    return Operator(
        lambda x, epilogue: InstanceNorm(x, scale, bias, float(a.epsilon), epilogue, span),
        vectors=vectors,
    )


READERS: dict[str, Callable[[Graph, Call], Operator | None]] = {
    **dict.fromkeys(CONVS, _conv),
    **dict.fromkeys(TRANSPOSED_CONVS, _transposed_conv),
    **dict.fromkeys(MAX_POOLS + AVERAGE_POOLS + ADAPTIVE_POOLS, _pool),
    "matmul": _dense,
    "mean": _global_pool,
    "max": _global_pool,
    "instance_norm": _norm,
    "group_norm": _norm,
}


def read_operator(graph: Graph, var: relax.Var) -> Operator | None:
    if not (call := graph.call(var, *READERS)):
        return None
    name = call.name
    dtypes = (*FLOATS, "int8", "uint8") if name in MAX_POOLS else FLOATS
    if not is_static(var, dtypes) or not is_static(call.args[0], dtypes):
        return None
    return READERS[name](graph, call)


def read_remap(graph: Graph, var: relax.Var) -> Remap | None:
    """The pad or upsampling of the plane that `var` is."""
    call = graph.call(var, "pad", "repeat")
    if not call or not is_static(var) or not is_static(call.args[0]) or var.ty.ndim < 3:
        return None
    if call.name == "repeat":
        axis = int(call.attrs.axis) % var.ty.ndim
        factors = tuple(int(call.attrs.repeats) if a == axis else 1 for a in range(2, var.ty.ndim))
        return Repeat(factors) if axis >= 2 else None
    widths = ints(call.attrs.pad_width)
    if any(widths[:4]):
        return None
    pairs = tuple(zip(widths[4::2], widths[5::2], strict=True))
    return Pad(pairs, _KERNEL_PAD_MODES[str(call.attrs.pad_mode)], float(call.attrs.pad_value))
