"""Operators along some axes of a tensor: softmax, and the reductions that spell out a norm.

`SimplifyInference` has taken `nn.layer_norm` apart by then, and the planner finds it again.
"""

from __future__ import annotations

from tvm import relay

from ...fusion import anchors
from ...fusion.graph import Anchor, Node, Unclaimed
from ...kernels.specs import Formula, GlobalPool, Source
from ..graph import dtype, ints, operator
from .layouts import is_static, logical_axis, plain, stored_shape
from .nodes import Nodes

SOFTMAXES = ("softmax", "fast_softmax")
REDUCTIONS = ("max", "mean", "sum", "variance")
ROW_OPERATORS = (*SOFTMAXES, *REDUCTIONS)


def reduced_axes(call: relay.Call) -> tuple[int, ...]:
    """In Relay's order. Empty if the call names none, which its operators do not agree on."""
    a, rank = call.attrs, len(stored_shape(call.args[0]))
    if a.axis is None or not len(a.axis):
        return tuple(range(rank)) if a.axis is None and not a.exclude else ()
    named = {axis % rank for axis in ints(a.axis)}
    return tuple(axis for axis in range(rank) if (axis in named) != bool(a.exclude))


def _source(nodes: Nodes, call: relay.Call, may_be_last: bool) -> Node:
    image = nodes.image(x := call.args[0])
    return image if image and may_be_last else nodes.of(x, plain(x))


def softmax(nodes: Nodes, call: relay.Call) -> Node | None:
    if not stored_shape(call):
        return None
    x = _source(nodes, call, may_be_last=True)
    axis = logical_axis(x.array, int(call.attrs.axis))
    return Node(call, x.array, [x], anchors.row_norm(x.array, "softmax", [axis]))


def reduction(nodes: Nodes, call: relay.Call) -> Node | None:
    if not is_static(call.args[0], (dtype(call),)) or not (stored_axes := reduced_axes(call)):
        return None
    kind, keepdims = operator(call), bool(call.attrs.keepdims)
    if kind in ("mean", "max") and is_static(call) and (image := nodes.image(call.args[0])):
        axes = {logical_axis(array := image.array, axis) for axis in stored_axes}
        if axes == set(range(2, len(array.shape))):
            pool = "max" if kind == "max" else "average"
            spec = GlobalPool(Source.of(array), pool, keepdims, Formula.keeping(array.dtype))
            return Node(call, nodes.like(call, array.last and keepdims), [image], Anchor(spec))
    if kind == "variance":
        if not _is_about_the_mean(call):
            return None
        nodes.bypass(call.args[1], call)
    x = _source(nodes, call, may_be_last=keepdims)
    op = Unclaimed(kind, axes=tuple(sorted(logical_axis(x.array, axis) for axis in stored_axes)))
    return Node(call, nodes.like(call, x.array.last), [x], op)


def _is_about_the_mean(variance: relay.Call) -> bool:
    """Relay's variance takes the mean as an argument, which may be any tensor."""
    x, mean = variance.args
    if operator(mean) != "mean" or not mean.args[0].same_as(x) or variance.attrs.unbiased:
        return False
    return bool(mean.attrs.keepdims) and reduced_axes(mean) == reduced_axes(variance)
