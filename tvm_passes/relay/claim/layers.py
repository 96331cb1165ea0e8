"""Relay's convolutions, dense layers and products as anchors, or why one is left to Relay."""

from __future__ import annotations

import math
from dataclasses import replace

import tvm
from tvm import relay

from ...fusion import anchors
from ...fusion.graph import Anchor, Node
from ...kernels.backends import Backend
from ...kernels.specs import FLOATS, Array, Window
from ..graph import Graph, dtype, ints, operator, padding
from .layouts import is_static, laid_out, spatial_letters, stored_shape
from .operators import register

_TYPE_RELATIONS = {
    **{f"conv{n}d": f"Conv{n}D" for n in "123"},
    **{f"conv{n}d_transpose": f"Conv{n}DTranspose" for n in "123"},
    "dense": "Dense",
    "matmul": "Matmul",
    "batch_matmul": "BatchMatmul",
}
_HELD = "tvm_passes.held."
LAYERS = (*_TYPE_RELATIONS, *(_HELD + kind for kind in _TYPE_RELATIONS))


def held(call: relay.Call, args: list[relay.Expr]) -> relay.Call:
    """The same layer, under a name for which Relay's passes have no rules."""
    return relay.Call(tvm.ir.Op.get(_HELD + kind_of(call)), args, call.attrs, None, call.span)


def kind_of(call: relay.Call) -> str:
    return operator(call).removeprefix(_HELD)


def is_dense(call: relay.Call) -> bool:
    """Or a product of matrices."""
    return not kind_of(call).startswith("conv")


def is_batched(call: relay.Call) -> bool:
    return kind_of(call) == "batch_matmul"


def is_transposed(call: relay.Call) -> bool:
    return kind_of(call).endswith("transpose")


def obstacle(call: relay.Call) -> str:
    """Why no kernel of ours computes the layer, given constant weights. Empty if one does."""
    (x, w), a = call.args, call.attrs
    if len(dtypes := {dtype(each) for each in (x, w, call)}) > 1 or dtype(x) not in FLOATS:
        return f"we have no kernel for {' with '.join(sorted(dtypes))}"
    if not all(map(is_static, (x, w, call))):
        return "a shape is symbolic or empty"
    if is_batched(call):
        return ""
    if is_dense(call):
        is_product = len(stored_shape(w)) == 2 and not getattr(a, "transpose_a", False)
        return "" if is_product else "we have no kernel for a transposed input or batched weights"
    letters, data, kernel = spatial_letters(len(a.strides)), a.data_layout, a.kernel_layout
    layouts = f"we have no kernel for {data} with {kernel} weights"
    if data not in (f"NC{letters}", f"N{letters}C") or sorted(kernel) != sorted(f"OI{letters}"):
        return layouts
    if a.out_layout not in ("", data):
        return f"{layouts} and an {a.out_layout} result"
    if not is_transposed(call):
        return ""
    if len(letters) != 2 and data[1] == "C" and kernel != f"IO{letters}":
        return f"Relay's type for {kernel} weights disagrees with its own kernel"
    return "" if _has_its_size(call) else "Relay's type for the result disagrees with the window"


def _spatial(expr: relay.Expr, layout: str) -> tuple[int, ...]:
    shape = stored_shape(expr)
    return tuple(shape[layout.index(axis)] for axis in spatial_letters(len(shape) - 2))


def _window(call: relay.Call) -> Window:
    a, kernel = call.attrs, _spatial(call.args[1], call.attrs.kernel_layout)
    pads = padding(call, rank := len(kernel))
    geometry = ints(a.strides), ints(a.dilation), pads[:rank], pads[rank:]
    return Window(kernel, *geometry, _spatial(call, a.data_layout))


def _has_its_size(call: relay.Call) -> bool:
    """With no `kernel_size`, the type of a `conv3d_transpose` swaps two axes of the window."""
    a, window = call.attrs, _window(call)
    reach = window.reach(_spatial(call.args[0], a.data_layout))
    axes = zip(reach, window.before, window.after, ints(a.output_padding), strict=False)
    return window.output == tuple(n - before - after + more for n, before, after, more in axes)


def arrays(call: relay.Call, backend: Backend) -> tuple[Array, Array]:
    """How Relay stores the input and the result of a convolution that has no `obstacle`."""
    x, y = (laid_out(each, str(call.attrs.data_layout), backend) for each in (call.args[0], call))
    assert x
    assert y
    return x, y


def as_input(x: Array, backend: Backend) -> Array:
    """A convolution reads the few channels of a channels-last image one by one."""
    return replace(x, block=1) if x.last and x.block < backend.block(x.dtype) else x


def dense_weights(graph: Graph, call: relay.Call) -> Node:
    """As `[depth, columns]`, for an `nn.dense` or an `nn.matmul` that has no `obstacle`."""
    order = [1, 0] if getattr(call.attrs, "transpose_b", True) else [0, 1]
    shape = stored_shape(call.args[0])[-1], stored_shape(call)[-1]
    return _weights(graph, call.args[1], order, shape)


def conv_anchor(graph: Graph, call: relay.Call, x: Array) -> Anchor:
    """For a convolution that has no `obstacle`."""
    a, w = call.attrs, call.args[1]
    window, groups = _window(call), int(a.groups)
    axes = ("IO" if is_transposed(call) else "OI") + spatial_letters(len(window.kernel))
    channels = stored_shape(call)[a.data_layout.index("C")]
    # A depthwise kernel may have its groups along "O" and its multiplier along "I".
    rows = x.shape[1] if is_transposed(call) else channels
    shape = (rows, math.prod(stored_shape(w)) // window.taps // rows, *window.kernel)
    weights = _weights(graph, w, [a.kernel_layout.index(axis) for axis in axes], shape)
    if not is_transposed(call):
        return anchors.conv(x, weights, groups, window)
    assert weights.constant is not None
    return anchors.transposed_conv(x, weights.constant, groups, window)


def _weights(graph: Graph, w: relay.Expr, order: list[int], shape: tuple[int, ...]) -> Node:
    values, ordered = graph.constant(w), relay.reshape(relay.transpose(w, order), shape)
    constant = None if values is None else values.transpose(order).reshape(shape)
    return Node(ordered, Array(shape, dtype(w)), constant=constant)


for _kind, _relation in _TYPE_RELATIONS.items():
    # With Relay's own strategy, a layer that we fail to claim after all is still built.
    _own = tvm.ir.Op.get(f"nn.{_kind}")
    register(
        _HELD + _kind, 2, (_relation,), _own.get_attr("FTVMStrategy"), _own.get_attr("TOpPattern")
    )
