"""A run of elementwise operators as the steps of a formula.

Operators on floats are written as they come. Between two quantized tensors they are merged: scales,
biases, a BatchNorm and a residual add become one multiply-add for each input, with factors that are
worked out in float64, and a ReLU or a clip becomes the bounds of the saturation. Only a value that
is within float32's rounding of a tie can come out differently for that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from ..kernels.specs import FLOATS, View
from ..kernels.specs.formula import Step
from .activations import leaner_form
from .graph import Anchor, Node
from .tables import Tables

_MOST_CANCELLED = 1 << 10
"""In steps of the output. A zero point that weighs more is subtracted first, which is exact."""
_LEAST_TABULATED = 16
"""Instructions. Fewer are as fast as a lookup."""
_SMALL = 1 << 22
_MOST_FACTOR = 2.0**60
"""With any int32, still far from float32's limit."""


def converts_integers(node: Node) -> bool:
    return isinstance(node.op, tuple) and node.op[0] in ("quantize", "dequantize")


def steps_of(
    root: Node, members: Sequence[Node], result: Node | None
) -> tuple[tuple[Step, ...], list[Node | np.ndarray]]:
    """The steps, and the operands that they read. `result` is what the kernel itself computes."""
    writer = _Writer(members, result)
    writer.visit(root, root.array.dtype)
    return tuple(writer.steps), writer.operands


@dataclass(frozen=True)
class _Linear:
    """`constant + sum(factor * (value - zero))`, with a factor for each `(value, zero)`."""

    factors: dict[tuple[Any, float], np.ndarray]
    constant: np.ndarray

    def times(self, factor: np.ndarray | float) -> _Linear:
        return _Linear({x: a * factor for x, a in self.factors.items()}, self.constant * factor)

    def plus(self, other: _Linear) -> _Linear:
        sums = {x: a + self.factors.get(x, 0) for x, a in other.factors.items()}
        return _Linear(self.factors | sums, self.constant + other.constant)

    @property
    def largest(self) -> float:
        """A bound on its magnitude."""
        terms = (np.abs(a) * (_largest(x) + abs(zero)) for (x, zero), a in self.factors.items())
        with np.errstate(invalid="ignore"):
            return float(np.max(sum(terms, np.abs(self.constant))))

    @property
    def is_safe(self) -> bool:
        """Whether its numbers are moderate, and vary along one axis at most."""
        arrays = self.constant, *self.factors.values()
        shape = np.broadcast_shapes(*map(np.shape, arrays))
        is_moderate = all(np.abs(each).max() < _MOST_FACTOR for each in arrays)
        return is_moderate and math.prod(shape) == max(shape, default=1)


def _largest(x: Any) -> float:
    if not isinstance(x, Node):
        return math.inf
    if isinstance(x.op, tuple) and x.op[0] == "cast" and x.op[1].array.dtype not in FLOATS:
        return _largest(x.op[1])
    if isinstance(x.op, Anchor) and (facts := getattr(x.op.spec, "quantized", None)):
        return 2.0**facts.total_bits
    return math.inf if x.array.dtype in FLOATS else float(1 << 8 * x.array.itemsize)


def _single(x: Any, factor: float = 1, zero: float = 0) -> _Linear:
    return _Linear({(x, zero): np.array(factor, np.float64)}, np.zeros(()))


class _Writer:
    def __init__(self, members: Sequence[Node], result: Node | None) -> None:
        self.members, self.result = set(members), result
        self.steps: list[Step] = []
        self.operands: list[Node | np.ndarray] = []
        self._tables = Tables(self.members)
        self._numbers: dict[Node, int] = {}
        self._linear, self._as_float = cache(self._linear_form), cache(self._float_step)
        self._from_integers = any("int" in x.array.dtype for m in members for x in m.inputs)

    def add(self, op: str, dtype: str, *args: int, value: float = 0) -> int:
        self.steps.append(Step(op, dtype, args, value))
        return len(self.steps) - 1

    def read(self, x: Node | np.ndarray, dtype: str) -> int:
        self.operands.append(x)
        return self.add("operand", dtype, value=len(self.operands) - 1)

    def parameter(self, values: np.ndarray | float) -> int:
        """An operand and no constant, so that layers that differ only in it share a kernel."""
        return self.read(np.array(values, np.float32, ndmin=1), "float32")

    def term(self, x: Any) -> Any:
        """What computes `x` in this formula."""
        return x.op if isinstance(x, Node) and x in self.members else x

    def visit(self, x: Any, dtype: str) -> int:
        if isinstance(x, float):
            return self.add("constant", dtype, value=x)
        if isinstance(x, Node):
            if x not in self._numbers:
                self._numbers[x] = self._node(x)
            return self._numbers[x]
        name, *args = x
        if name == "dequantize":
            return self.add(
                "multiply", dtype, self._less(args[0], args[2]), self.parameter(args[1])
            )
        return self.add(name, dtype, *(self.visit(arg, dtype) for arg in args))

    def _node(self, x: Node) -> int:
        if x is self.result:
            result = self.add("result", x.array.dtype)
            if isinstance(x.op, Anchor) and x.op.scale is not None:
                return self.add("multiply", x.array.dtype, result, self.read(x.op.scale, "float32"))
            return result
        if self._quantizes(x):
            return self._whole(x, x.array.dtype)
        if x in self.members and isinstance(x.op, View):
            return self.visit(x.inputs[0], x.array.dtype)
        if x in self.members and (faster := leaner_form(x, self.members)):
            return self.visit(faster, x.array.dtype)
        return self.visit(x.op, x.array.dtype) if x in self.members else self.read(x, x.array.dtype)

    def _quantizes(self, x: Node) -> bool:
        return isinstance(term := self.term(x), tuple) and term[0] == "quantize"

    def _float_step(self, x: Any) -> int:
        is_whole = isinstance(x, Node) and x.array.dtype != "float32"
        return self._whole(x, "float32") if is_whole else self.visit(x, "float32")

    def _whole(self, x: Node, dtype: str) -> int:
        """An integer, as a `dtype`. One that this formula quantizes is not first made a byte."""
        if not self._quantizes(x):
            return self.add("cast", dtype, self.visit(x, x.array.dtype))
        if not (table := self._tables.of(x)) or table.cost < _LEAST_TABULATED:
            return self._rounded(dtype, x.array.dtype, *self.term(x)[1:])
        place = self._whole(table.index, "int32")
        if lowest := np.iinfo(table.index.array.dtype).min:
            place = self.add("add", "int32", place, self.add("constant", "int32", value=-lowest))
        self.operands.append(table.values.astype(np.float32))
        found = self.add("lookup", "float32", place, value=len(self.operands) - 1)
        if dtype == "float32":
            return found
        limits = np.iinfo(x.array.dtype)
        bounds = (self.add("constant", "float32", value=n) for n in (limits.min, limits.max))
        return self.add("round_small", dtype, found, *bounds)

    def _less(self, x: Any, zero: float) -> int:
        number = self._as_float(x)
        return self.add("add", "float32", number, self.parameter(-zero)) if zero else number

    def _rounded(self, dtype: str, stored: str, x: Any, scale: float, zero: float) -> int:
        """`x` quantized to the range of `stored`, as a `dtype`. NaN becomes the lowest value."""
        low, high = float(np.iinfo(stored).min), float(np.iinfo(stored).max)
        inner, least, most = x, low, high
        while isinstance(term := self.term(inner), tuple) and (bounds := _bounds(term)):
            with np.errstate(over="ignore"):
                steps = np.rint(np.array(bounds, np.float32) / np.float32(scale)) + zero
            inner, (least, most) = term[1], np.clip(steps, least, most).tolist()
        with np.errstate(all="ignore"):
            form = self._linear(inner).times(1 / scale) if self._from_integers else None
        if form and form.factors and form.is_safe:
            # Only an even number can be added before the rounding without moving a tie.
            early, low, high = zero - zero % 2, least, most
            number = self._sum(form := replace(form, constant=form.constant + early))
            op = "round_small" if form.largest < _SMALL else "round"
        else:
            number = self.add("divide", "float32", self._as_float(x), self.parameter(scale))
            op, early = "round", 0
        limits = (self.add("constant", "float32", value=n - zero + early) for n in (low, high))
        return self.add(op, dtype, number, *limits, value=zero - early)

    def _sum(self, form: _Linear) -> int:
        constant, products = form.constant, []
        for (x, zero), factor in form.factors.items():
            if np.abs(factor * zero).max() <= _MOST_CANCELLED:
                constant, zero = constant - factor * zero, 0
            products.append((self._less(x, zero), self.parameter(factor)))
        total = self.parameter(constant)
        for pair in products:
            total = self.add("add", "float32", self.add("multiply", "float32", *pair), total)
        return total

    def _linear_form(self, x: Any) -> _Linear:
        values = x.constant if isinstance(x, Node) else x if isinstance(x, float) else None
        if values is not None:
            form = _Linear({}, np.asarray(values, np.float64))
        elif not isinstance(x, Node) or x.array.dtype == "float32":
            form = self._combined(self.term(x)) or _single(x)
        else:
            return _single(x)
        return form if form.is_safe else _single(x)

    def _combined(self, term: Any) -> _Linear | None:
        name, *args = term if isinstance(term, tuple) else ("",)
        if name == "dequantize":
            return _single(*args)
        if name not in ("add", "subtract", "multiply", "divide"):
            return None
        a, b = map(self._linear, args)
        if name in ("add", "subtract"):
            return a.plus(b.times(1 if name == "add" else -1))
        if not b.factors:
            return a.times(b.constant if name == "multiply" else 1 / b.constant)
        return b.times(a.constant) if name == "multiply" and not a.factors else None


def _bounds(term: tuple[Any, ...]) -> tuple[float, float] | None:
    """If the term only clamps its first argument, to what."""
    name, *_, bound = term
    if name == "relu":
        return 0, math.inf
    if name in ("at_least", "at_most") and isinstance(bound, float) and not math.isnan(bound):
        return (bound, math.inf) if name == "at_least" else (-math.inf, bound)
    return None
