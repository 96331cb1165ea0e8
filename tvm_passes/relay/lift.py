"""Read a Relay function into the planner's graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tvm import relay

from .._tvm.v0_19 import type_if_inferred
from ..fold import graph as facts
from ..fold.affine import along
from ..fold.graph import Node, Value
from ..fold.norms import norm
from ..fold.statistics import Statistics
from ..fold.weights import Weights, layout_axes, layout_with, norm_weights, spatial_axes
from .graph import Expr, Graph, dtype, ints, operator, sizes

CONVS = ("conv1d", "conv2d", "conv3d", "conv1d_transpose", "conv2d_transpose", "conv3d_transpose")
DENSES = ("dense", "matmul")
POOLS = (
    *(f"{a}{kind}_pool{n}d" for a in ("", "adaptive_") for kind in ("avg", "max") for n in "123"),
    *("global_avg_pool2d", "global_max_pool2d"),
)
_RESHAPES = ("batch_flatten", "expand_dims", "reshape", "squeeze")
_RESIZES = ("resize1d", "resize2d", "resize3d", "upsampling", "upsampling3d")


class Lifted:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.facts = graph, facts.Graph()
        self.calls: dict[Node, relay.Call] = {}
        self._nodes: dict[Expr, Node] = {}
        for expr in graph.inputs:
            if not graph.is_fixed(expr):
                self._nodes[expr] = self._lift(expr)
        work = graph.outputs.copy()
        while work:
            if isinstance(expr := graph.origin(work.pop()), relay.Tuple):
                work += expr.fields
            else:
                self.facts.outputs.append(self.node(expr))

    def node(self, expr: Expr) -> Node:
        if expr not in self._nodes:
            self._nodes[expr] = self.facts.add(Node(_value("", expr), "a constant"))
        return self._nodes[expr]

    def variables(self, call: relay.Call) -> tuple[Node, ...]:
        """The first argument, and any other that is not a constant."""
        first, *others = call.args
        return tuple(map(self.node, (first, *(x for x in others if not self.graph.is_fixed(x)))))

    def _lift(self, expr: Expr) -> Node:
        graph, kind = self.graph, operator(expr)
        if (origin := graph.origin(expr)) is not expr:
            return self.node(origin)
        if kind == "copy":
            return self.node(expr.args[0])
        if isinstance(expr, relay.TupleGetItem):
            whole = graph.origin(expr.tuple_value)
            if isinstance(whole, relay.Tuple):
                return self.node(whole.fields[expr.index])
            if expr.index == 0 and operator(whole) in ("batch_norm", "dropout"):
                return self.node(whole if operator(whole) == "batch_norm" else whole.args[0])
        value = _value(graph.name(expr), expr)
        node = _READERS[kind](self, expr, value) if kind in _READERS else None
        if node is None:
            kind = kind or ("input" if isinstance(expr, relay.Var) else "value")
            node = Node(value, kind, tuple(map(self.node, graph.inputs[expr])))
        self.calls[node] = expr
        return self.facts.add(node)


def _value(name: str, expr: Expr) -> Value:
    """Open sizes are not named in Relay, so none is known to equal another."""
    shape = sizes(type_if_inferred(expr))
    return Value(name, shape, "" if shape is None else dtype(expr))


def batch_norm(graph: Graph, call: relay.Call, inputs: tuple[Node, ...]) -> Node:
    a, parts = call.attrs, [graph.constant(arg) for arg in list(call.args)[1:]]
    return facts.BatchNorm(
        replace(inputs[0].value, name=graph.name(call)),
        "BatchNorm",
        inputs,
        axis=int(a.axis),
        epsilon=float(a.epsilon),
        statistics=Statistics.of(parts, float(a.epsilon), bool(a.scale), bool(a.center)),
    )


def _count(layout: str, shape: facts.Shape, letter: str) -> int:
    axes = zip(layout_axes(layout), shape, strict=True)
    return math.prod(n if isinstance(n, int) else 0 for (name, _), n in axes if name == letter)


def _conv(lifted: Lifted, call: relay.Call, value: Value) -> Node | None:
    a, weights = call.attrs, None
    if dtype(call.args[1]) not in facts.FLOATS:
        return None
    is_transposed = grouped_inputs = operator(call).endswith("transpose")
    if (kernel := lifted.graph.constant(call.args[1])) is not None:
        order, data = str(a.kernel_layout), str(a.data_layout)
        out = str(a.out_layout or data)
        channels = _count(out, value.shape or (), "C")
        if not is_transposed and _count(order, kernel.shape, "O") != channels:
            # A depthwise kernel may have its groups along "O" and its multiplier along "I".
            order, grouped_inputs = order.translate(str.maketrans("OIoi", "IOio")), True
        weights = Weights(kernel, None, order, data, out, int(a.groups), grouped_inputs)
    kind, padded = "transposed " * is_transposed + "conv", is_transposed or any(ints(a.padding))
    return facts.Linear(value, kind, lifted.variables(call), weights=weights, padded=padded)


def _dense(lifted: Lifted, call: relay.Call, value: Value) -> Node | None:
    w, rank, weights = call.args[1], len(value.shape or ()), None
    if dtype(w) not in facts.FLOATS or len(w.checked_type.shape) != 2:
        return None
    if (kernel := lifted.graph.constant(w)) is not None:
        is_matmul = operator(call) == "matmul"
        order = "IO" if is_matmul and not call.attrs.transpose_b else "OI"
        data = layout_with(-2 if is_matmul and call.attrs.transpose_a else -1, rank)
        weights = Weights(kernel, None, order, data, layout_with(-1, rank))
    return facts.Linear(value, "dense layer", lifted.variables(call), weights=weights)


def _instance_norm(lifted: Lifted, call: relay.Call, value: Value) -> Node:
    a, (_, gamma, beta) = call.attrs, call.args
    parts = lifted.graph.constant(gamma), lifted.graph.constant(beta)
    weights = norm_weights(*parts, int(a.axis), len(value.shape or ()), a.scale, a.center)
    inputs = lifted.variables(call)
    return facts.Linear(value, "instance norm", inputs, weights=weights, biased=True)


def _norm(lifted: Lifted, call: relay.Call, value: Value) -> Node | None:
    """A layer or group norm."""
    a, (_, gamma, beta) = call.attrs, map(lifted.graph.constant, call.args)
    gamma = gamma if a.scale or gamma is None else np.ones_like(gamma)
    beta = beta if a.center or beta is None else np.zeros_like(beta)
    kind = operator(call).replace("_", " ")
    return norm(value, kind, lifted.variables(call), (gamma, beta), [int(a.axis)])


def _arithmetic(lifted: Lifted, call: relay.Call, value: Value) -> Node | None:
    kind, known = operator(call), [lifted.graph.constant(arg) for arg in call.args]
    if kind == "bias_add":
        if known[1] is None:
            return None
        rank = len(value.shape or ())
        kind, known[1] = "add", known[1].reshape(along(int(call.attrs.axis) % rank, rank))
    operands = [lifted.node(x) if c is None else c for x, c in zip(call.args, known, strict=True)]
    return facts.arithmetic(value, kind, operands)


def _pool(lifted: Lifted, call: relay.Call, value: Value) -> Node | None:
    a, kind = call.attrs, operator(call)
    if str(a.out_layout) not in ("", str(a.layout)):
        return None
    padded = kind.startswith("avg") and bool(a.count_include_pad) and any(ints(a.padding))
    x = lifted.node(call.args[0])
    return facts.pool(value, x, spatial_axes(str(a.layout)), "max" in kind, padded)


def _reduction(lifted: Lifted, call: relay.Call, value: Value) -> Node | None:
    a, x = call.attrs, lifted.node(call.args[0])
    if a.exclude or not a.axis:
        return None
    return lifted.facts.reduction(value, x, ints(a.axis), operator(call) == "max", a.keepdims)


def _resize(lifted: Lifted, call: relay.Call, value: Value) -> Node | None:
    a, x = call.attrs, lifted.node(call.args[0])
    if value.dtype != x.value.dtype:
        return None
    coordinates = getattr(a, "coordinate_transformation_mode", "")
    return facts.resize(value, x, spatial_axes(str(a.layout)), coordinates)


def _pad(lifted: Lifted, call: relay.Call, value: Value) -> Node | None:
    fill = None
    if operator(call) == "pad" and call.attrs.pad_mode == "constant":
        if (array := lifted.graph.constant(call.args[1])) is None:
            return None
        fill = float(array.item())
    before, after = zip(*map(ints, call.attrs.pad_width), strict=True)
    return facts.pad(value, lifted.node(call.args[0]), before, after, fill)


def _concat(lifted: Lifted, call: relay.Call, value: Value) -> Node | None:
    if not isinstance(parts := lifted.graph.origin(call.args[0]), relay.Tuple):
        return None
    axis = int(call.attrs.axis) % len(value.shape or ())
    return facts.Concat(value, "concat", tuple(map(lifted.node, parts.fields)), axis=axis)


def _slice(lifted: Lifted, call: relay.Call, value: Value) -> Node | None:
    return facts.sliced(value, lifted.node(call.args[0]), ints(call.attrs.strides or ()))


def _take(lifted: Lifted, call: relay.Call, value: Value) -> Node | None:
    a, indices = call.attrs, lifted.graph.constant(call.args[1])
    if indices is None or a.axis is None or int(a.batch_dims):
        return None
    return lifted.facts.gather(value, lifted.node(call.args[0]), int(a.axis), indices)


def _reshape(lifted: Lifted, call: relay.Call, value: Value) -> Node:
    return facts.Reshape(value, "reshape", (lifted.node(call.args[0]),))


def _transpose(lifted: Lifted, call: relay.Call, value: Value) -> Node:
    axes = call.attrs.axes
    return facts.transpose(value, lifted.node(call.args[0]), axes and ints(axes))


_READERS: dict[str, Callable[[Lifted, relay.Call, Value], Node | None]] = {
    **dict.fromkeys(CONVS, _conv),
    **dict.fromkeys((*facts.ARITHMETIC, "bias_add"), _arithmetic),
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(_RESIZES, _resize),
    **dict.fromkeys(DENSES, _dense),
    **dict.fromkeys(("group_norm", "layer_norm"), _norm),
    **dict.fromkeys(("max", "mean"), _reduction),
    **dict.fromkeys(("mirror_pad", "pad"), _pad),
    "batch_norm": lambda lifted, call, _: batch_norm(lifted.graph, call, lifted.variables(call)),
    "concatenate": _concat,
    "instance_norm": _instance_norm,
    "shape_of": lambda lifted, call, value: Node(value, "shape"),
    "strided_slice": _slice,
    "take": _take,
    "transpose": _transpose,
}
"""Each returns None for a call that it does not understand."""
