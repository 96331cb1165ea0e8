"""The elementwise operators after a kernel, which it computes as it writes."""

from __future__ import annotations

import heapq
from collections.abc import Callable

from ..kernels.specs.array import FLOATS
from ..kernels.specs.formula import OPERATORS, Term
from .graph import Expr, Graph, dtype, operator, sizes

_MAX_GROUP = 32

_SPELLED: dict[str, Callable[..., Term]] = {
    "cast": lambda _, x: ("cast", x),
    "clip": lambda a, x: ("at_most", ("at_least", x, float(a.a_min)), float(a.a_max)),
    "leaky_relu": lambda a, x: ("leaky_relu", x, float(a.alpha)),
}
"""The other keys of `OPERATORS` are Relay's own names."""


def is_static(expr: Expr, dtypes: tuple[str, ...] = FLOATS) -> bool:
    shape = sizes(expr.checked_type)
    return shape is not None and all(shape) and dtype(expr) in dtypes


def term(graph: Graph, call: Expr) -> Term | None:
    kind = operator(call)
    if kind not in _SPELLED and kind not in OPERATORS:
        return None
    if not all(map(is_static, (call, *call.args))):
        return None
    known = (None if sizes(x.checked_type) else graph.constant(x) for x in call.args)
    args = [x if c is None else float(c) for x, c in zip(call.args, known, strict=True)]
    return _SPELLED[kind](call.attrs, *args) if kind in _SPELLED else (kind, *args)


def epilogue(
    graph: Graph, anchor: Expr, can_read: Callable[[Expr], bool], taken: set[Expr]
) -> list[Expr]:
    """The longest run after `anchor` of which only the last value is read elsewhere."""
    members: list[Expr] = [anchor]
    waiting: list[tuple[int, Expr]] = []
    length = 1
    while len(members) <= _MAX_GROUP:
        for user in graph.users[members[-1]]:
            if user is None:
                return members[1:length]
            if (entry := (graph.position[user], user)) not in waiting:
                heapq.heappush(waiting, entry)
        if not waiting:
            break
        user = heapq.heappop(waiting)[1]
        if user in taken or not term(graph, user):
            break
        if sizes(user.checked_type) != sizes(anchor.checked_type):
            break
        if not all(arg in members or can_read(arg) for arg in user.args):
            break
        members.append(user)
        length = length if waiting else len(members)
    return members[1:length]
