"""Relay's elementwise operators as the terms of a formula."""

from __future__ import annotations

from collections.abc import Callable

from tvm import relay

from ...fusion.graph import Node, Term, Unclaimed, elementwise, operands
from ...kernels.specs import FLOATS, Array
from ...kernels.tir.formulas import OPERATORS
from ..graph import Expr, dtype, operator
from .layouts import broadcast, is_static, plain, stored_shape
from .nodes import Nodes

_SPELLED: dict[str, Callable[..., Term]] = {
    "bias_add": lambda _, x, bias: ("add", x, bias),
    "cast": lambda _, x: ("cast", x),
    "clip": lambda a, x: ("at_most", ("at_least", x, float(a.a_min)), float(a.a_max)),
    "fast_erf": lambda _, x: ("erf", x),
    "fast_exp": lambda _, x: ("exp", x),
    "fast_tanh": lambda _, x: ("tanh", x),
    "leaky_relu": lambda a, x: ("leaky_relu", x, float(a.alpha)),
    "prelu": lambda _, x, slope: ("leaky_relu", x, slope),
}
"""The other keys of `OPERATORS` are Relay's own names. `FastMath` writes the "fast" ones, where any
approximation will do."""
ELEMENTWISE = (*_SPELLED, *OPERATORS)
SELECTIONS = ("cast", "equal", "isnan", "logical_not", "where")
TESTED = (*FLOATS, "bool", "int64")
"""The dtypes on the way from an attention's scores to a test of its rows."""


def read(nodes: Nodes, call: relay.Call, is_wanted: bool) -> Node | None:
    """For one of `ELEMENTWISE`. With `is_wanted`, it is read even if we compute no input of it."""
    if not all(map(is_static, (call, *call.args))) or not (like := _layout(nodes, call, is_wanted)):
        return None
    kind, rank, args = operator(call), len(like.stored_shape), list[Node | float]()
    for x in call.args:
        shape = stored_shape(x)
        if args and kind in ("bias_add", "prelu"):
            shape = tuple(shape[0] if i == call.attrs.axis % rank else 1 for i in range(rank))
        if (operand := _operand(nodes, x, broadcast(shape, dtype(x), like))) is None:
            return None
        args.append(operand)
    term = _SPELLED[kind](call.attrs, *args) if kind in _SPELLED else elementwise(kind, *args)
    if nodes.has_views and (gate := _gate(nodes, call, term)):
        term = "multiply", *(args := [gate, 0.5])
    return Node(call, like, _tensors(args), term)


def selection(nodes: Nodes, call: relay.Call) -> Node | None:
    """One of `SELECTIONS`, which may mask an attention's scores or find rows that are masked."""
    (first, *others), kind = call.args, operator(call)
    if not all(is_static(x, TESTED) for x in (call, *call.args)):
        return None
    if kind in ("cast", "where") and dtype(first) != "bool":
        return None
    arrays = [broadcast(stored_shape(x), dtype(x), plain(call)) for x in call.args]
    assert arrays[0]
    values = (_operand(nodes, x, array) for x, array in zip(others, arrays[1:], strict=True))
    args = [nodes.of(first, arrays[0]), *values]
    op = Unclaimed("astype" if kind == "cast" else kind, args)
    return Node(call, plain(call), _tensors(args), op)


def _tensors(args: list) -> list[Node]:
    return [*dict.fromkeys(x for x in args if isinstance(x, Node))]


def _operand(nodes: Nodes, x: Expr, array: Array | None) -> Node | float | None:
    if (number := nodes.graph.constant(x)) is not None and number.size == 1:
        return float(number.item())
    return nodes.of(x, array) if array else None


def _layout(nodes: Nodes, call: relay.Call, is_wanted: bool) -> Array | None:
    """That of the inputs that we compute and that are not broadcast, if they agree."""
    ours = [nodes.computed[x].array for x in call.args if x in nodes.computed]
    likes = {x.like(x.shape, dtype(call)) for x in ours if x.stored_shape == stored_shape(call)}
    if nodes.has_views and any(like.last for like in likes):
        likes.discard(plain(call))  # Such an input is read through a view.
    if likes:
        return likes.pop() if len(likes) == 1 else None
    is_plain = nodes.has_views and (is_wanted or ours) and all(x.is_plain for x in ours)
    return plain(call) if is_plain else None


def _gate(nodes: Nodes, call: relay.Call, term: Term) -> Node | None:
    """`f(x) + 1`, if the term is `f(x) * 0.5 + 0.5`. PyTorch's frontend and `SimplifyExpr` spell
    the gate of a GELU so, and the planner knows it as `(f(x) + 1) * 0.5`, which rounds alike."""
    half, number = operands(term, "add", number_last=True) or (None, None)
    f, factor = operands(half, "multiply", number_last=True) or (None, None)
    if (number, factor) != (0.5, 0.5) or not (operands(f, "erf") or operands(f, "tanh")):
        return None
    if stored_shape(f.origin) != stored_shape(call):
        return None
    nodes.bypass(half.origin, call)
    origin = f.origin + relay.const(1, dtype(call))
    return nodes.helper(Node(origin, f.array, [f], ("add", f, 1.0)))
