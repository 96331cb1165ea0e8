"""Cancel the transposes between the layers of a channels-last model.

A value's twin is the same value channels-first. A transpose to channels-last has one: its argument.
An operator on a value with a twin can compute its own twin instead, and so on until a transpose
back needs nothing but the twin. The transposes that are then unused are dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tvm
from tvm import relax

from ...kernels.tir.formulas import OPERATORS
from ..constants import to_relax
from ..graph import Call, Graph, function_pass, map_blocks, resized
from ..op_names import RESHAPES
from ..values import dtype, ints, shape, spatial_letters, static_shape

Twin = Callable[[relax.Expr], relax.Expr]
"""Gives any operand channels-first."""


def cancel_transposes() -> tvm.transform.Pass:
    def rewrite(graph: Graph, _: relax.BlockBuilder) -> relax.Function | None:
        has_transposes = any(_order(graph, var) for var in graph.calls)
        return map_blocks(graph.function, _Twins(graph).rewrite) if has_transposes else None

    return function_pass("CancelTransposes", rewrite)


def _first(items: Sequence[Any]) -> list[Any]:
    """One item for each axis, from channels-last order to channels-first."""
    return [items[0], items[-1], *items[1:-1]]


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _axes(call: Call, axes: Iterable[Any]) -> list[int]:
    """Where the twin has these axes of the first argument."""
    return [_to_last(call.args[0].ty.ndim)[axis] for axis in ints(axes)]


def _order(graph: Graph, var: relax.Var) -> list[int] | None:
    """The axes of the transpose that `var` is."""
    if not (call := graph.call(var, "permute_dims")) or len(static_shape(var.ty) or ()) < 3:
        return None
    rank = var.ty.ndim
    return [axis % rank for axis in ints(call.attrs.axes or range(rank)[::-1])]


def _elementwise(graph: Graph, call: Call, twin: Twin) -> relax.Expr:
    args = [twin(x) if isinstance(x.ty, relax.TensorType) else x for x in call.args]
    return relax.Call(call.op, args, call.attrs)


def _per_tensor(graph: Graph, call: Call, twin: Twin) -> relax.Expr | None:
    x, *parameters = call.args
    is_scalar = all(getattr(each.ty, "ndim", 0) == 0 for each in parameters)
    return relax.Call(call.op, [twin(x), *parameters], call.attrs) if is_scalar else None


def _along_one_axis(graph: Graph, call: Call, twin: Twin) -> relax.Expr | None:
    (x, *others), a = call.args, call.attrs
    if a.axis is None or call.ty.ndim != x.ty.ndim:
        return None
    (axis,) = _axes(call, [a.axis])
    if call.name == "take":
        return relax.op.take(twin(x), *others, axis, a.mode)
    if call.name == "repeat":
        return relax.op.repeat(twin(x), a.repeats, axis)
    return getattr(relax.op.nn, call.name)(twin(x), *others, axis)


def _concat(graph: Graph, call: Call, twin: Twin) -> relax.Expr | None:
    if call.attrs.axis is None:
        return None
    axis = _to_last(call.ty.ndim)[int(call.attrs.axis)]
    return relax.op.concat([*map(twin, _operands(graph, call))], axis)


def _pad(graph: Graph, call: Call, twin: Twin) -> relax.Expr:
    a, widths = call.attrs, ints(call.attrs.pad_width)
    pairs = _first([*zip(widths[::2], widths[1::2], strict=True)])
    flat = [n for pair in pairs for n in pair]
    return relax.op.nn.pad(twin(call.args[0]), flat, a.pad_mode, a.pad_value)


def _slice(graph: Graph, call: Call, twin: Twin) -> relax.Expr | None:
    x, *parts = call.args
    if not all(isinstance(part, relax.Tuple) for part in parts):
        return None
    axes, *bounds = (list(part.fields) for part in parts)
    return relax.op.strided_slice(
        twin(x), _axes(call, axes), *bounds, assume_inbound=call.attrs.assume_inbound
    )


def _reduction(graph: Graph, call: Call, twin: Twin) -> relax.Expr | None:
    """Without `keepdims`, the batch and the channels must stay, to be first and last still."""
    if call.attrs.axis is None:
        return None
    axes, keepdims = _axes(call, call.attrs.axis), bool(call.attrs.keepdims)
    if not keepdims and min(axes, default=0) < 2:
        return None
    return getattr(relax.op, call.name)(twin(call.args[0]), axes, keepdims)


def _reshape(graph: Graph, call: Call, twin: Twin) -> relax.Expr | None:
    have, want = shape(call.args[0]), shape(call)
    if len(want) < 2 or (have[0], have[-1]) != (want[0], want[-1]):
        return None
    return relax.op.reshape(twin(call.args[0]), _first(want))


def _resize(graph: Graph, call: Call, twin: Twin) -> relax.Expr | None:
    letters = spatial_letters(call.ty.ndim - 2)
    is_last = call.attrs.layout == f"N{letters}C"
    return resized(call, twin(call.args[0]), f"NC{letters}") if is_last else None


_ELEMENTWISE = (
    *(*OPERATORS, "astype", "clip", "leakyrelu", "gelu_tanh", "softplus", "floor", "round"),
    *("where", "equal", "less", "less_equal", "greater", "greater_equal"),
)
_QUANTIZING = ("quantize", "dequantize")
_REDUCTIONS = ("max", "mean", "min", "sum", "variance")
_RULES: dict[str, Callable[[Graph, Call, Twin], relax.Expr | None]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(("log_softmax", "prelu", "repeat", "softmax", "take"), _along_one_axis),
    **dict.fromkeys(_QUANTIZING, _per_tensor),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("resize2d", "resize3d"), _resize),
    "concat": _concat,
    "pad": _pad,
    "strided_slice": _slice,
}
"""Each returns the twin of a call, or None to decline."""


def _operands(graph: Graph, call: Call) -> list[relax.Expr]:
    """The arguments that a rule takes channels-first."""
    if call.name in _ELEMENTWISE:
        return [x for x in call.args if isinstance(x.ty, relax.TensorType)]
    return graph.data_inputs(call)


class _Twins:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.wanted: set[relax.Expr] = set()
        """The values whose twin would save a transpose further on."""
        for var, call in reversed(graph.calls.items()):
            if order := _order(graph, var):
                if order == _first(range(len(order))):
                    self.wanted.add(call.args[0])
            elif call.name in _RULES and self._is_wanted(var, call):
                self.wanted.update(_operands(graph, call))

    def _is_wanted(self, var: relax.Var, call: Call) -> bool:
        """A global pool's twin is always wanted, since it has a kernel for channels-first."""
        if call.name in ("mean", "max") and call.attrs.axis and call.args[0].ty.ndim > 2:
            spatial = list(range(2, call.args[0].ty.ndim))
            if sorted(_axes(call, call.attrs.axis)) == spatial:
                self.wanted.add(var)
        return var in self.wanted

    def rewrite(self, block: relax.BindingBlock) -> Iterator[relax.Binding]:
        twins: dict[relax.Expr, relax.Expr] = {}
        for binding in block.bindings:
            var, value = binding.var, binding.value
            if order := _order(self.graph, var):
                x, last = value.args[0], _to_last(len(order))
                if x in twins:
                    x, order = twins[x], [last[axis] for axis in order]
                if order == last:
                    twins[var] = x
                value = x if order == sorted(order) else relax.op.permute_dims(x, order)
                yield relax.VarBinding(var, value)
            elif (value := self._twin(var, twins)) is not None:
                kind = relax.DataflowVar if isinstance(block, relax.DataflowBlock) else relax.Var
                twin = kind(var.name, relax.TensorType(_first(shape(var)), dtype(var)))
                yield relax.VarBinding(twin, value)
                if var.ty.ndim > 2:
                    twins[var] = twin
                    twin = relax.op.permute_dims(twin, _to_last(var.ty.ndim))
                yield relax.VarBinding(var, twin)
            else:
                yield binding

    def _twin(self, var: relax.Var, twins: dict[relax.Expr, relax.Expr]) -> relax.Expr | None:
        graph = self.graph
        if not (call := graph.call(var, *_RULES)) or static_shape(var.ty) is None:
            return None
        operands = _operands(graph, call)
        if not (paired := [x for x in operands if x in twins]):
            return None
        rank = paired[0].ty.ndim
        if any(static_shape(x.ty) is None or x.ty.ndim > rank for x in operands):
            return None
        # An activation after the last layer costs no transpose, and can join that layer.
        is_free = call.name in (*_ELEMENTWISE, *_QUANTIZING) and all(
            x in twins or graph.constant(x) is not None for x in operands
        )
        if var not in self.wanted and not (is_free and self._feeds_only_elementwise(paired)):
            return None

        def twin(x: relax.Expr) -> relax.Expr:
            if x.ty.ndim == 0 or (x in twins and x.ty.ndim == rank):
                return twins.get(x, x)
            sizes, order = (1,) * (rank - x.ty.ndim) + shape(x), _first(range(rank))
            if (array := graph.constant(x)) is not None:
                return to_relax(array.reshape(sizes).transpose(order))
            return relax.op.permute_dims(relax.op.reshape(x, sizes), order)

        return _RULES[call.name](graph, call, twin)

    def _feeds_only_elementwise(self, values: list[relax.Expr]) -> bool:
        users = (user for x in values for user in self.graph.users[x])
        names = *_ELEMENTWISE, *_QUANTIZING
        return all(user is not None and self.graph.call(user, *names) for user in users)
