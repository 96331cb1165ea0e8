"""Activations that exporters spell out, and that take fewer instructions as a whole."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from .graph import Node, Term, operands

_ROUNDING = 2e-7
"""How far a constant in float32 may be from the number that it stands for."""


def _factors(x: Any, members: Collection[Node], most: int = 2) -> tuple[float, list[Any]]:
    """`x` as a number times other factors, looking `most` operators deep."""
    if isinstance(x, float):
        return x, []
    if most and x in members:
        if terms := operands(x, "multiply"):
            (a, left), (b, right) = (_factors(y, members, most - 1) for y in terms)
            return a * b, left + right
        if (terms := operands(x, "divide")) and isinstance(terms[1], float) and terms[1]:
            number, others = _factors(terms[0], members, most - 1)
            return number / terms[1], others
    return 1.0, [x]


def _one_plus(x: Any, name: str, members: Collection[Node]) -> Any:
    """The `z` for which `x` is `name(z) + 1`."""
    terms = operands(x, "add", number_last=True) if x in members else ()
    inner = operands(terms[0], name) if terms and terms[1] == 1 and terms[0] in members else ()
    return inner[0] if inner else None


def _gelu(node: Node, members: Collection[Node]) -> Term | None:
    """`x * (1 + erf(x / sqrt(2))) / 2`, with its factors in any order."""
    for depth in 1, 2:
        half, others = _factors(node, members, depth)
        for x, gate in [others, others[::-1]] if half == 0.5 and len(others) == 2 else []:
            scale, inner = _factors(_one_plus(gate, "erf", members) or 0.0, members, 1)
            if inner == [x] and math.isclose(scale, 0.5**0.5, rel_tol=_ROUNDING):
                return "gelu", x
    return None


def leaner_form(node: Node, members: Collection[Node]) -> Term | None:
    """A term with the value of `node`. It looks only into `members`, the operators of a formula."""
    if node.array.dtype != "float32":
        return None
    if z := _one_plus(node, "tanh", members):
        return "multiply", ("sigmoid", ("multiply", z, 2.0)), 2.0
    return _gelu(node, members)
