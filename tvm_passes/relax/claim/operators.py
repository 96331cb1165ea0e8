"""Read Relax bindings into the fusion planner's nodes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import tvm
from tvm import relax

from ...fusion import anchors
from ...fusion.float16 import narrowed_if_exact
from ...fusion.graph import Anchor, Movement, Node, Operator, Term, Unclaimed, elementwise
from ...kernels.specs import BYTES, FLOATS, Array, Formula, GlobalPool, Pad, Remap, Source, View
from ...kernels.specs.pool import adaptive_axes, pool_spec, sliding_axes
from ...kernels.specs.source import Repeat
from ...kernels.tir.formulas import OPERATORS
from ..graph import Call, Graph, window_of
from ..op_names import ADAPTIVE_POOLS, AVERAGE_POOLS, CONVS, MAX_POOLS, PAD_MODES, TRANSPOSED_CONVS
from ..quantized import WEIGHTS, IntegerLayer, per_tensor
from ..values import are_spatial, dtype, ints, is_static, shape, spatial_letters, static_shape
from .movements import MOVEMENTS, Write
from .views import joined_axis, picks_of, view_of

_KERNEL_PAD_MODES = {theirs: ours for ours, theirs in PAD_MODES.items()}
_SPELLED: dict[str, Callable[..., Term]] = {
    "astype": lambda _, x: ("cast", x),
    "clip": lambda _, x, low, high: ("at_most", ("at_least", x, low), high),
    "leakyrelu": lambda attrs, x: ("leaky_relu", x, float(attrs.alpha)),
}
"""The other keys of `OPERATORS` are Relax's own names."""
_SUMS = ("int16", "int32")
_INTEGER_TERMS = {
    "astype": ((*BYTES, *_SUMS), (*_SUMS, "float32")),
    **dict.fromkeys(("add", "subtract", "multiply"), (_SUMS, _SUMS)),
}
"""The arithmetic around an integer layer: the dtypes that each operator may take, and make."""
_REDUCTIONS = ("sum", "mean", "max", "variance")
_TESTS = ("where", "isnan", "equal", "logical_not", "astype")
_ON_BYTES = (*MAX_POOLS, "concat", "pad", "repeat", "strided_slice", "take")


class Reader:
    def __init__(
        self, graph: Graph, has_integers: bool, has_views: bool = False, has_batches: bool = False
    ) -> None:
        """`has_integers` is whether the back end takes layers whose weights are whole numbers,
        `has_views` whether it reads views and has the kernels for tokens, and `has_batches` whether
        its dense layers take a batch of weights."""
        self.graph, self.has_integers = graph, has_integers
        self.has_views, self.has_batches = has_views, has_batches
        self.movements: dict[relax.Var, Write] = {}
        self._nodes: dict[relax.Expr, Node] = {}

    def node(self, expr: relax.Expr) -> Node:
        if expr not in self._nodes:
            sizes = static_shape(expr.ty)
            array = Array((), "") if sizes is None else Array(sizes, dtype(expr))
            self._nodes[expr] = Node(expr, array, constant=self.graph.constant(expr))
        return self._nodes[expr]

    def read(self, binding: relax.Binding) -> Node:
        node = self.node(var := binding.var)
        node.op, node.escapes = self.operator(var), not isinstance(var, relax.DataflowVar)
        is_in_order = isinstance(node.op, Anchor | Remap)
        inputs = binding.value.args if is_in_order else relax.analysis.free_vars(binding.value)
        if isinstance(node.op, View):
            inputs = binding.value.args[:1]
        elif isinstance(node.op, tuple | Unclaimed) and self.has_views:
            terms = node.op.args if isinstance(node.op, Unclaimed) else _leaves(node.op)
            inputs = dict.fromkeys([*inputs, *(x.origin for x in terms if isinstance(x, Node))])
        node.inputs = [*map(self.node, inputs)]
        if isinstance(node.op, Anchor) and (layer := IntegerLayer.of(self.graph, var)):
            node.inputs = [self.node(layer.input)]
        return node

    def operator(self, var: relax.Var) -> Operator | None:
        call = self.graph.calls.get(var)
        if not call:
            return None
        if self.has_integers and (layer := IntegerLayer.of(self.graph, var)):
            anchor = _READERS[layer.call.name](self, layer.call, self.node(layer.input).array)
            if not isinstance(anchor, Anchor):
                return None
            return anchors.quantized(anchor, layer.zero, layer.bias)
        if encoding := per_tensor(self.graph, var):
            return call.name, self.node(call.args[0]), encoding.scale, float(encoding.zero)
        if call.name in _SPELLED or call.name in OPERATORS:
            term = self._term(var, call)
            return term or (self._unclaimed(var, call) if self.has_views else None)
        view = view_of(self.graph, var) if self.has_views else None
        op = self._in_any_layout(var, call)
        if isinstance(op, Movement):
            return replace(op, view=view, joins=joined_axis(call), picks=picks_of(self.graph, call))
        return op or view or (self._unclaimed(var, call) if self.has_views else None)

    def _in_any_layout(self, var: relax.Var, call: Call) -> Anchor | Remap | Movement | None:
        dtypes = (*FLOATS, *BYTES) if call.name in _ON_BYTES else FLOATS
        if not is_static(var, dtypes):
            return None
        is_read = call.name in MOVEMENTS or call.name in _READERS
        inputs = self.graph.data_inputs(call) if is_read else []
        if not inputs or not all(is_static(x, dtypes) for x in inputs):
            return None
        if call.name in MOVEMENTS and (found := MOVEMENTS[call.name](call, inputs)):
            cuts, self.movements[var] = found
            return Movement([*map(self.node, inputs)], cuts)
        reader = _READERS.get(call.name)
        return reader(self, call, self.node(inputs[0]).array) if reader else None

    def _unclaimed(self, var: relax.Var, call: Call) -> Unclaimed | None:
        tensors = (var, *call.args) if call.name in (*_REDUCTIONS, *_TESTS) else ()
        if not tensors or not all(is_static(x, (*FLOATS, "bool", "int64")) for x in tensors):
            return None
        if call.name not in _REDUCTIONS:
            test, *others = call.args
            is_test = call.name != "astype" or dtype(test) == "bool"
            args = [self.node(test), *map(self._operand, others)]
            return Unclaimed(call.name, args) if is_test else None
        rank, axes = call.args[0].ty.ndim, call.attrs.axis
        axes = range(rank) if axes is None else {axis % rank for axis in ints(axes) if rank}
        is_computed = isinstance(call.args[0], relax.Var)
        return Unclaimed(call.name, axes=tuple(sorted(axes))) if is_computed else None

    def _operand(self, x: relax.Expr) -> Node | float:
        if isinstance(x, tvm.tirx.IntImm | tvm.tirx.FloatImm):
            return float(x.value)
        values = self.node(x).constant
        return float(values.item()) if values is not None and values.size == 1 else self.node(x)

    def _term(self, var: relax.Var, call: Call) -> Term | None:
        args = [*map(self._operand, call.args)]
        tensors = [x.origin for x in args if isinstance(x, Node)]
        taken, made = _INTEGER_TERMS.get(call.name, ((), ()))
        is_float = all(map(is_static, (var, *tensors)))
        is_whole = is_static(var, made) and all(is_static(x, taken) for x in tensors)
        if not tensors or not (is_float or is_whole):
            return None
        if call.name in _SPELLED:
            return _SPELLED[call.name](call.attrs, *args)
        return elementwise(call.name, *args)


def _leaves(term: Term) -> list[Node | float]:
    return [y for x in term[1:] for y in (_leaves(x) if isinstance(x, tuple) else [x])]


def _channels_first(call: Call, *attributes: str) -> bool:
    layout = "NC" + spatial_letters(call.args[0].ty.ndim - 2)
    return all(getattr(call.attrs, name) == layout for name in attributes)


def _takes(reader: Reader, call: Call, x: Array, w: Node) -> bool:
    """Whether a kernel takes a layer's dtypes. Only an `IntegerLayer` comes with whole numbers."""
    if x.dtype not in FLOATS:
        return True
    is_quantized = x.dtype == "float32" and w.constant is not None and is_static(w.origin, WEIGHTS)
    is_quantized = is_quantized and reader.has_integers
    return dtype(call) == x.dtype and (is_quantized or is_static(w.origin, [x.dtype]))


def _conv(reader: Reader, call: Call, x: Array) -> Anchor | None:
    w, is_transposed = reader.node(call.args[1]), call.name in TRANSPOSED_CONVS
    order = ("IO" if is_transposed else "OI") + spatial_letters(len(x.shape) - 2)
    if not _channels_first(call, "data_layout", "out_layout") or call.attrs.kernel_layout != order:
        return None
    if not _takes(reader, call, x, w):
        return None
    w = narrowed_if_exact(w)
    geometry = int(call.attrs.groups), window_of(call, w.array.shape[2:])
    if not is_transposed:
        return anchors.conv(x, w, *geometry)
    return None if w.constant is None else anchors.transposed_conv(x, w.constant, *geometry)


def _dense(reader: Reader, call: Call, x: Array) -> Anchor | None:
    w = reader.node(call.args[1])
    is_computed = w.constant is None and w.op is not None
    is_product = len(x.shape) > 1 < len(w.array.shape) and (is_computed or len(w.array.shape) > 2)
    if reader.has_views and is_product and is_static(w.origin, FLOATS):
        result = Array(shape(call), dtype(call))
        is_alike = x.dtype == w.array.dtype == result.dtype
        return anchors.product(x, w.array, result) if is_alike else None
    if len(w.array.shape) > 2:
        is_batch = reader.has_batches and w.array.shape[:-2] == x.shape[:-2]
        is_alike = is_static(w.origin, FLOATS) and x.dtype == w.array.dtype == dtype(call)
        return anchors.dense(x, w) if is_batch and is_alike else None
    is_taken = _takes(reader, call, x, w) and len(w.array.shape) == 2
    return anchors.dense(x, narrowed_if_exact(w)) if is_taken else None


def _pool(_: Reader, call: Call, x: Array) -> Anchor | None:
    if not _channels_first(call, "layout", "out_layout"):
        return None
    if call.name in ADAPTIVE_POOLS:
        axes = adaptive_axes(x.shape[2:], shape(call)[2:])
    else:
        axes = sliding_axes(x.shape[2:], window_of(call, ints(call.attrs.pool_size)))
    count_pads = bool(getattr(call.attrs, "count_include_pad", False))
    return Anchor(pool_spec(x, "max" if call.name in MAX_POOLS else "average", axes, count_pads))


def _global_pool(_: Reader, call: Call, x: Array) -> Anchor | None:
    if not are_spatial(call.attrs.axis, call.args[0]):
        return None
    kind, keepdims = "max" if call.name == "max" else "average", bool(call.attrs.keepdims)
    return Anchor(GlobalPool(Source.of(x), kind, keepdims, Formula.keeping(x.dtype)))


def _norm(reader: Reader, call: Call, x: Array) -> Anchor | None:
    (data, gamma, beta), a = call.args, call.attrs
    if not are_spatial(a.axes, data) or a.channel_axis % len(x.shape) != 1:
        return None
    scale, bias = reader.node(gamma) if a.scale else None, reader.node(beta) if a.center else None
    if not all(is_static(vector.origin) for vector in (scale, bias) if vector):
        return None
    group_size = x.shape[1] // a.num_groups if call.name == "group_norm" else 1
    return anchors.norm(x, scale, bias, float(a.epsilon), group_size)


def _softmax(reader: Reader, call: Call, x: Array) -> Anchor | None:
    is_taken = reader.has_views and x.shape
    return anchors.row_norm(x, "softmax", [call.attrs.axis % len(x.shape)]) if is_taken else None


def _repeat(_: Reader, call: Call, x: Array) -> Repeat | None:
    if (rank := len(x.shape)) < 3 or call.ty.ndim != rank or (axis := call.attrs.axis % rank) < 2:
        return None
    return Repeat(tuple(int(call.attrs.repeats) if a == axis else 1 for a in range(2, rank)))


def _pad(_: Reader, call: Call, x: Array) -> Pad | None:
    a, widths = call.attrs, ints(call.attrs.pad_width)
    if len(x.shape) < 3 or any(widths[:4]):
        return None
    edges = tuple(zip(widths[4::2], widths[5::2], strict=True))
    return Pad(edges, _KERNEL_PAD_MODES[str(a.pad_mode)], float(a.pad_value))


_READERS: dict[str, Callable[[Reader, Call, Array], Anchor | Remap | None]] = {
    **dict.fromkeys(CONVS + TRANSPOSED_CONVS, _conv),
    **dict.fromkeys(MAX_POOLS + AVERAGE_POOLS + ADAPTIVE_POOLS, _pool),
    **dict.fromkeys(("mean", "max"), _global_pool),
    **dict.fromkeys(("instance_norm", "group_norm"), _norm),
    "matmul": _dense,
    "pad": _pad,
    "repeat": _repeat,
    "softmax": _softmax,
}
"""Each takes a call and its first argument, and returns None if no kernel can compute it."""
