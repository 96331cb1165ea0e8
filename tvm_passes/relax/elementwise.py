"""Relax's elementwise operators, read into a kernel's `Formula`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from ..kernels.array import Array
from ..kernels.formula import OPERATORS, Formula, Step
from .graph import Graph
from .values import dtype, is_static

Term = tuple[Any, ...]
"""A step's name and then its arguments, each a term, a Relax value or a number."""

_SPELLED: dict[str, Callable[..., Term]] = {
    "astype": lambda _, x: ("cast", x),
    "clip": lambda _, x, low, high: ("at_most", ("at_least", x, low), high),
    "leakyrelu": lambda attrs, x: ("leaky_relu", x, float(attrs.alpha)),
}
"""The other keys of `OPERATORS` are Relax's own names."""


def _number(graph: Graph, arg: relax.Expr) -> float | None:
    if isinstance(arg, tvm.tirx.IntImm | tvm.tirx.FloatImm):
        return float(arg.value)
    array = graph.constant(arg)
    return float(array.item()) if array is not None and array.size == 1 else None


def term(graph: Graph, var: relax.Var) -> Term | None:
    """What `var` computes, if a kernel can do it element by element."""
    if not (call := graph.call(var, *_SPELLED, *OPERATORS)) or not is_static(var):
        return None
    name = call.name
    args = [arg if (number := _number(graph, arg)) is None else number for arg in call.args]
    tensors = [arg for arg in args if not isinstance(arg, float)]
    if not tensors or not all(is_static(arg) for arg in tensors):
        return None
    if name in _SPELLED:
        return _SPELLED[name](call.attrs, *args)
    if name in ("maximum", "minimum") and isinstance(args[1], float) and not math.isnan(args[1]):
        return ("at_least" if name == "maximum" else "at_most", *args)
    if name == "power" and isinstance(args[1], float) and args[1] in (2, 3):
        return ("square", args[0]) if args[1] == 2 else ("multiply", ("square", args[0]), args[0])
    return (name, *args)


@dataclass(frozen=True, eq=False)
class Bound:
    """A formula and the values of its operands."""

    formula: Formula
    args: tuple[relax.Expr, ...]


def read_formula(
    graph: Graph,
    root: relax.Expr,
    members: Collection[relax.Var],
    result: relax.Var | None,
    operand: Callable[[relax.Expr], tuple[relax.Expr, Array]],
) -> Bound:
    """The formula for `root` over the elementwise `members`. `result` is the kernel's own value."""
    steps: list[Step] = []
    operands: list[tuple[relax.Expr, Array]] = []
    numbers: dict[relax.Expr, int] = {}

    def add(step: Step) -> int:
        steps.append(step)
        return len(steps) - 1

    def visit(node: Any, within: str) -> int:
        if isinstance(node, float):
            return add(Step("constant", within, value=node))
        if isinstance(node, tuple):
            return add(Step(node[0], within, tuple(visit(arg, within) for arg in node[1:])))
        if node not in numbers:
            if result is not None and node.same_as(result):
                numbers[node] = add(Step("result", dtype(node)))
            elif node in members:
                numbers[node] = visit(term(graph, node), dtype(node))
            else:
                operands.append(operand(node))
                numbers[node] = add(Step("operand", dtype(node), value=len(operands) - 1))
        return numbers[node]

    visit(root, dtype(root))
    formula = Formula(tuple(array for _, array in operands), tuple(steps))
    return Bound(formula, tuple(value for value, _ in operands))
