"""Relax's elementwise operators, read into a kernel's `Formula`."""

from __future__ import annotations

import math
from collections.abc import Callable

import tvm
from tvm import relax

from ...kernels.specs.formula import OPERATORS, Term
from ..graph import Graph
from ..values import is_static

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
