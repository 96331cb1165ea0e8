"""Read a Relax function into the planner's graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm import relax

from .._tvm.nodes import operator
from ..fold import graph as facts
from ..fold.graph import Node, Value
from ..fold.norms import norm
from ..fold.statistics import Statistics
from ..fold.weights import Weights, layout_with, norm_weights, spatial_axes
from .canonical.imported import legalized_pad
from .graph import Call, Graph, has_effects
from .op_names import ADAPTIVE_POOLS, AVERAGE_POOLS, CONVS, MAX_POOLS, RESHAPES, TRANSPOSED_CONVS
from .values import dtype, ints

_WIDENINGS = {("float16", "float32"), ("bfloat16", "float32"), ("float32", "float64")}


@dataclass(frozen=True, eq=False)
class Site:
    """Where a node is in the function."""

    var: relax.Var
    call: Call
    data: relax.Expr
    result: relax.Var | None = None
    """For a BatchNorm, the one variable that takes its result, if there is just one. This and
    `data` are outside any casts around the call."""


class Lifted:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.facts = graph, facts.Graph()
        self.sites: dict[Node, Site] = {}
        self._nodes: dict[relax.Expr, Node] = {}
        for var, value in graph.values.items():
            if var not in self._nodes and graph.constant(var) is None:
                self._nodes[var] = self._lift(var, value)
        for var in graph.outputs:
            self._output(var)

    def _output(self, expr: relax.Expr) -> None:
        value = self.graph.values.get(expr, expr)
        is_alias = isinstance(value, relax.Var) and value is not expr
        if isinstance(value, relax.Tuple):
            for field in value.fields:
                self._output(field)
        elif is_alias and isinstance(value.ty, tvm.ir.TupleType):
            self._output(value)
        else:
            self.facts.outputs.append(self.node(expr))

    def node(self, expr: relax.Expr) -> Node:
        """The node for an operand. One that no binding computes is made on first use."""
        if (node := self._nodes.get(expr)) is None:
            name = str(expr.name) if isinstance(expr, relax.Var) else ""
            if self.graph.constant(expr) is None:
                node = Node(_value(name, expr.ty), "input")
            else:
                node = Node(_value("", expr.ty), "a constant")
            self._nodes[expr] = self.facts.add(node)
        return node

    def _lift(self, var: relax.Var, value: relax.Expr) -> Node:
        if isinstance(value, relax.Var):
            return self.node(value)
        if isinstance(value, relax.TupleGetItem):
            if isinstance(parts := self.graph.values.get(value.tuple_value), relax.Tuple):
                return self.node(parts.fields[value.index])
            whole = self.node(value.tuple_value)
            if isinstance(whole, facts.BatchNorm) and value.index == 0:
                return whole
        call = self.graph.calls.get(var)
        if call and call.name == "call_tir" and (pad := legalized_pad(self.graph, var)) is not None:
            call = Call.of(pad, var.ty)
        result, reader = _value(str(var.name), var.ty), call and _READERS.get(call.name)
        node = reader(self, var, call, result) if call and reader else None
        if node is None:
            inputs = tuple(map(self.node, self.graph.inputs.get(var, ())))
            node = Node(result, operator(value) or "value", inputs)
            if has_effects(var, value):
                self.facts.outputs.append(node)
        return self.facts.add(node)

    def at(self, site: Site, node: Node) -> Node:
        self.sites[node] = site
        if site.result is not None:
            self._nodes[site.result] = node
        return node

    def variables(self, call: Call) -> tuple[Node, ...]:
        """The first argument, and any other that is not a constant."""
        others = (arg for arg in call.args[1:] if self.graph.constant(arg) is None)
        return tuple(map(self.node, (call.args[0], *others)))


def _value(name: str, ty: tvm.ir.Type) -> Value:
    if not isinstance(ty, relax.TensorType):
        return Value(name, None, "")
    shape: facts.Shape | None
    if isinstance(sizes := ty.shape, relax.ShapeExpr):
        shape = tuple(
            n.value if isinstance(n, tvm.tirx.IntImm) else str(hash(n)) for n in sizes.values
        )
    else:
        shape = None if ty.ndim < 0 else (None,) * ty.ndim
    return Value(name, shape, str(ty.dtype))


def _batch_norm(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node:
    graph, a, data = lifted.graph, call.attrs, call.args[0]
    readers = [(user, graph.values.get(user)) for user in graph.users[var]]
    firsts = [(u, r) for u, r in readers if not isinstance(r, relax.TupleGetItem) or r.index == 0]
    # A reader in a later block cannot see the variables of a dataflow block.
    in_scope = isinstance(var, relax.DataflowVar) or not isinstance(data, relax.DataflowVar)
    is_unpacked = len(firsts) == 1 and isinstance(firsts[0][1], relax.TupleGetItem)
    result = firsts[0][0] if is_unpacked and in_scope else None
    # Importers cast float16 data up to the dtype of the statistics, and the result back.
    if result is not None and (up := graph.call(data, "astype")):
        narrow, down = dtype(up.args[0]), graph.only_user(result)
        is_undone = graph.call(down, "astype") and dtype(down) == narrow
        in_scope = isinstance(result, relax.DataflowVar) and isinstance(data, relax.DataflowVar)
        in_scope = in_scope or not isinstance(up.args[0], relax.DataflowVar)
        if is_undone and in_scope and (narrow, dtype(data)) in _WIDENINGS:
            data, result = up.args[0], down
    source, epsilon = lifted.node(data), float(a.epsilon)
    parts = [graph.constant(arg) for arg in call.args[1:]]
    given = [lifted.node(arg) for arg, p in zip(call.args[1:], parts, strict=True) if p is None]
    node = facts.BatchNorm(
        Value(value.name, source.value.shape, source.value.dtype),
        "BatchNorm",
        (source, *given),
        axis=int(a.axis),
        epsilon=epsilon,
        statistics=Statistics.of(parts, epsilon, bool(a.scale), bool(a.center)),
        training=bool(a.training),
    )
    return lifted.at(Site(var, call, data, result), node)


def _conv(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    a, kernel = call.attrs, lifted.graph.constant(call.args[1])
    transposed, weights = call.name in TRANSPOSED_CONVS, None
    if kernel is not None:
        if kernel.dtype.name not in facts.FLOATS:
            return None
        layouts = str(a.kernel_layout), str(a.data_layout), str(a.out_layout)
        weights = Weights(kernel, None, *layouts, int(a.groups), transposed)
    kind, padded = "transposed conv" if transposed else "conv", transposed or any(ints(a.padding))
    node = facts.Linear(value, kind, lifted.variables(call), weights=weights, padded=padded)
    return lifted.at(Site(var, call, call.args[0]), node)


def _dense(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    (x, w), weights = call.args, None
    if w.ty.ndim != 2 or not value.shape or dtype(w) not in facts.FLOATS:
        return None
    if (kernel := lifted.graph.constant(w)) is not None:
        layout = layout_with(-1, len(value.shape))
        weights = Weights(kernel, None, "IO", layout, layout)
    node = facts.Linear(value, "dense layer", lifted.variables(call), weights=weights)
    return lifted.at(Site(var, call, x), node)


def _instance_norm(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    a, (gamma, beta) = call.attrs, map(lifted.graph.constant, call.args[1:])
    if not value.shape:
        return None
    weights = norm_weights(gamma, beta, int(a.channel_axis), len(value.shape), a.scale, a.center)
    kind = call.name.replace("_", " ")
    node = facts.Linear(value, kind, lifted.variables(call), weights=weights, biased=True)
    return lifted.at(Site(var, call, call.args[0]), node)


def _norm(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    """A layer, RMS or group norm."""
    a, parts = call.attrs, [lifted.graph.constant(arg) for arg in call.args[1:]]
    is_group, is_rms = call.name == "group_norm", call.name == "rms_norm"
    # TVM's own kernels apply gamma and beta even where `scale` and `center` say not to. Such a
    # norm has one meaning only if they are ones and zeros.
    flags = () if is_rms else zip((a.scale, a.center), parts, (1, 0), strict=True)
    if any(not used and (part is None or (part != n).any()) for used, part, n in flags):
        return _instance_norm(lifted, var, call, value) if is_group else None
    kind = "RMS norm" if is_rms else call.name.replace("_", " ")
    axes = [int(a.channel_axis)] if is_group else ints(a.axes)
    node = norm(value, kind, lifted.variables(call), parts, axes)
    return node and lifted.at(Site(var, call, call.args[0]), node)


def _arithmetic(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    if not all(isinstance(arg.ty, relax.TensorType) for arg in call.args):
        return None
    known = [lifted.graph.constant(arg) for arg in call.args]
    operands = [lifted.node(x) if c is None else c for x, c in zip(call.args, known, strict=True)]
    site = Site(var, call, call.args[0 if known[0] is None else 1])
    return lifted.at(site, facts.arithmetic(value, call.name, operands))


def _pool(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    a, is_max = call.attrs, call.name in MAX_POOLS
    if a.layout != a.out_layout:
        return None
    padded = call.name in AVERAGE_POOLS and bool(a.count_include_pad) and any(ints(a.padding))
    return facts.pool(value, lifted.node(call.args[0]), spatial_axes(a.layout), is_max, padded)


def _reduction(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    a, source = call.attrs, lifted.node(call.args[0])
    if a.axis is None:
        return None
    return lifted.facts.reduction(value, source, ints(a.axis), call.name == "max", a.keepdims)


def _resize(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    a, source = call.attrs, lifted.node(call.args[0])
    if value.dtype != source.value.dtype:
        return None
    return facts.resize(value, source, spatial_axes(a.layout), a.coordinate_transformation_mode)


def _pad(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    a, widths = call.attrs, ints(call.attrs.pad_width)
    fill = float(a.pad_value) if a.pad_mode == "constant" else None
    return facts.pad(value, lifted.node(call.args[0]), widths[::2], widths[1::2], fill)


def _concat(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    parts, axis = lifted.graph.data_inputs(call), call.attrs.axis
    if not parts or not value.shape or axis is None:
        return None
    inputs = tuple(map(lifted.node, parts))
    return facts.Concat(value, "concat", inputs, axis=int(axis) % len(value.shape))


def _slice(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    strides = lifted.graph.values.get(call.args[4], call.args[4]) if call.args[4:] else None
    if strides is not None and not isinstance(strides, relax.Tuple):
        return None
    steps = [] if strides is None else list(strides.fields)
    if not all(isinstance(step, tvm.tirx.IntImm) for step in steps):
        return None
    return facts.sliced(value, lifted.node(call.args[0]), ints(steps))


def _take(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    a, indices = call.attrs, lifted.graph.constant(call.args[1])
    if indices is None or a.axis is None or a.mode == "nan":
        return None
    return lifted.facts.gather(value, lifted.node(call.args[0]), int(a.axis), indices)


def _transpose(lifted: Lifted, var: relax.Var, call: Call, value: Value) -> Node | None:
    axes = call.attrs.axes
    return facts.transpose(value, lifted.node(call.args[0]), axes and ints(axes))


_READERS: dict[str, Callable[[Lifted, relax.Var, Call, Value], Node | None]] = {
    **dict.fromkeys(CONVS + TRANSPOSED_CONVS, _conv),
    **dict.fromkeys(facts.ARITHMETIC, _arithmetic),
    **dict.fromkeys(MAX_POOLS + AVERAGE_POOLS + ADAPTIVE_POOLS, _pool),
    **dict.fromkeys(
        RESHAPES,
        lambda lifted, _, call, v: facts.Reshape(v, "reshape", (lifted.node(call.args[0]),)),
    ),
    **dict.fromkeys(("group_norm", "layer_norm", "rms_norm"), _norm),
    "batch_norm": _batch_norm,
    "concat": _concat,
    "instance_norm": _instance_norm,
    "matmul": _dense,
    "max": _reduction,
    "mean": _reduction,
    "pad": _pad,
    "permute_dims": _transpose,
    "resize2d": _resize,
    "resize3d": _resize,
    "shape_of": lambda lifted, _, call, value: Node(value, "shape"),
    "strided_slice": _slice,
    "take": _take,
}
"""Each returns None for a call that it does not understand."""
