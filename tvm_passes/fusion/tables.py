"""A function of one quantized tensor, as a table of its 256 values.

A quantizer spells SiLU as a sigmoid and a product, with a rounding after each. A kernel looks up
all of that in the time of a few multiplies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..kernels.specs import BYTES
from ..kernels.specs.formula import cost_of
from .graph import Node

_erf = np.vectorize(math.erf)
_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "power")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "negative", "square", "abs")},
    **{name: getattr(np, name) for name in ("sqrt", "log", "exp", "tanh")},
    "at_least": lambda x, bound: x if math.isnan(bound) else np.maximum(x, bound),
    "at_most": lambda x, bound: x if math.isnan(bound) else np.minimum(x, bound),
    "dequantize": lambda q, scale, zero: (q - zero) * scale,
    "erf": _erf,
    "gelu": lambda x: x * (1 + _erf(x * 0.5**0.5)) / 2,
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "quantize": lambda x, scale, zero: np.rint(np.float32(x / scale)) + zero,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
}
_ROUNDING_COST = 3
"""Of a quantize or a dequantize."""


@dataclass(frozen=True, eq=False)
class Table:
    index: Node
    """The quantized tensor."""
    values: np.ndarray
    """From its lowest byte to its highest."""
    cost: int
    """About how many instructions the operators take that it stands for."""


class Tables:
    """For the operators of one formula."""

    def __init__(self, members: Collection[Node]) -> None:
        self._members = members
        self._known: dict[Node, Table | None] = {}

    def of(self, node: Node) -> Table | None:
        """None unless the node depends on just one quantized tensor, which may be itself."""
        if node not in self._known:
            dtype = node.array.dtype
            is_computed = node in self._members and dtype in (*BYTES, "float32")
            table = self._of_term(node.op) if is_computed else None
            if dtype in BYTES:
                low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
                table = table or Table(node, np.arange(low, high + 1.0), 0)
                table = replace(table, values=np.nan_to_num(table.values, nan=low).clip(low, high))
            self._known[node] = table
        return self._known[node]

    def _of_term(self, term: Any) -> Table | None:
        name, *args = term
        given = [*map(self._argument, args)]
        tables = [x for x in given if isinstance(x, Table)]
        if name not in _IN_NUMPY or None in given or len({x.index for x in tables}) != 1:
            return None
        with np.errstate(all="ignore"):
            values = _IN_NUMPY[name](*(x.values if isinstance(x, Table) else x for x in given))
            rounded = values.astype(np.float32).astype(np.float64)
        own = _ROUNDING_COST if name.endswith("quantize") else cost_of(name)
        return Table(tables[0].index, rounded, own + sum(x.cost for x in tables))

    def _argument(self, x: Any) -> Table | float | None:
        if isinstance(x, float):
            return x
        return self.of(x) if isinstance(x, Node) else self._of_term(x)
