"""Elementwise expressions: what a kernel computes as it reads, and as it writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import te

from ..._tvm import Expr, tir
from ..tir import functions as fn
from ..tir.floats import difference, hidden_zero
from .array import Array, Point, working_dtype

OPERATORS: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: a + b,
    "subtract": difference,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "maximum": fn.maximum,
    "minimum": fn.minimum,
    "power": lambda a, b: fn.let(b, lambda exponent: tir.power(a, exponent)),
    "negative": lambda x: -x,
    "square": lambda x: x * x,
    "abs": tir.abs,
    "sqrt": tir.sqrt,
    "rsqrt": lambda x: fn.like(1, x) / tir.sqrt(x),
    "log": tir.log,
    "exp": fn.exp,
    "erf": fn.erf,
    "tanh": fn.tanh,
    "sigmoid": fn.sigmoid,
    "silu": lambda x: x * fn.sigmoid(x),
    "gelu": lambda x: x * (fn.erf(x * fn.like(0.5**0.5, x)) * 0.5 + 0.5),
    "relu": lambda x: fn.at_least(x, 0),
    "at_least": fn.at_least,
    "at_most": fn.at_most,
    "leaky_relu": lambda x, slope: tir.Select(x < 0, x * slope, x),
}
"""Each takes and returns values of the working dtype."""
_COSTS = dict.fromkeys(("power", "log", "exp", "erf", "tanh", "sigmoid", "silu", "gelu"), 20)


@dataclass(frozen=True)
class Step:
    """One value of a formula.

    `op` is a key of `OPERATORS`, "cast", or a leaf: "operand" reads the operand numbered `value`,
    "constant" is `value`, and "result" is what the kernel itself computed.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    """Earlier steps."""
    value: float = 0
    sign: float = field(init=False, repr=False)
    """Specs are the keys of the kernel cache, and in Python 0.0 equals -0.0."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "sign", math.copysign(1, self.value))


@dataclass(frozen=True)
class Formula:
    """Steps in order of evaluation; the last is the value. Only a cast rounds to float16."""

    operands: tuple[Array, ...]
    steps: tuple[Step, ...]

    @staticmethod
    def reading(array: Array) -> Formula:
        """The prologue that does nothing."""
        return Formula((array,), (Step("operand", array.dtype),))

    @staticmethod
    def keeping(dtype: str) -> Formula:
        """The epilogue that does nothing."""
        return Formula((), (Step("result", dtype),))

    @property
    def dtype(self) -> str:
        return self.steps[-1].dtype

    @property
    def operations(self) -> int:
        """About how many instructions it takes."""
        return sum(_COSTS.get(step.op, 1) for step in self.steps if step.args)

    def evaluate(self, tensors: Sequence[te.Tensor], point: Point, result: Expr = None) -> Expr:
        """The value at `point`, in the working dtype. `tensors` hold the operands."""
        values: list[Expr] = []
        bindings: list[tuple[Expr, Expr]] = []
        for number, step in enumerate(self.steps):
            dtype, args = working_dtype(step.dtype), [values[arg] for arg in step.args]
            if step.op == "constant":
                values.append((tir.const if step.value else hidden_zero)(step.value, dtype))
                continue
            if step.op == "operand":
                value = self.operands[int(step.value)].read(tensors[int(step.value)], point)
            elif step.op == "result":
                value = result.astype(dtype)
            elif step.op == "cast":
                value = args[0].astype(step.dtype).astype(dtype)
            else:
                value = OPERATORS[step.op](*args)
            # An operator may mention its argument twice; a name keeps the tree linear.
            values.append(tir.Var(f"step{number}", dtype))
            bindings.append((values[-1], value))
        body = bindings.pop()[1]
        for name, value in reversed(bindings):
            body = tir.Let(name, value, body)
        return body


Term = tuple[Any, ...]
"""A step's name and then its arguments, each a term, a value of the caller's IR or a float."""


def read_formula(
    root: Any,
    terms: Mapping[Any, Term | None],
    result: Any,
    dtype: Callable[[Any], str],
    operand: Callable[[Any], tuple[Any, Array]],
) -> tuple[Formula, tuple[Any, ...]]:
    """The formula for the value `root`, and the values of its operands.

    `terms` says what the values inside it compute, and `result` is the kernel's own, if any.
    """
    steps: list[Step] = []
    operands: list[tuple[Any, Array]] = []
    numbers: dict[Any, int] = {}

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
            elif node in terms:
                numbers[node] = visit(terms[node], dtype(node))
            else:
                operands.append(operand(node))
                numbers[node] = add(Step("operand", dtype(node), value=len(operands) - 1))
        return numbers[node]

    visit(root, dtype(root))
    formula = Formula(tuple(array for _, array in operands), tuple(steps))
    return formula, tuple(value for value, _ in operands)
