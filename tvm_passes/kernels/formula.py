"""Elementwise expressions: what a kernel computes as it reads, and as it writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te

from .._tvm import Expr, tir
from . import functions as fn
from .array import Array, Point, working_dtype

OPERATORS: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "maximum": fn.maximum,
    "minimum": fn.minimum,
    "power": tir.power,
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


@dataclass(frozen=True)
class Formula:
    """Steps in order of evaluation; the last is the value. Only a cast rounds to float16."""

    operands: tuple[Array, ...]
    steps: tuple[Step, ...]

    @staticmethod
    def reading(array: Array) -> Formula:
        """The prologue that does nothing."""
        return Formula((array,), (Step("operand", array.dtype),))

    @property
    def dtype(self) -> str:
        return self.steps[-1].dtype

    def placeholders(self, name: str) -> list[te.Tensor]:
        return [array.placeholder(f"{name}{i}") for i, array in enumerate(self.operands)]

    def evaluate(self, tensors: Sequence[te.Tensor], point: Point, result: Expr = None) -> Expr:
        """The value at `point`, in the working dtype. `tensors` hold the operands."""
        values: list[Expr] = []
        bindings: list[tuple[Expr, Expr]] = []
        for number, step in enumerate(self.steps):
            dtype, args = working_dtype(step.dtype), [values[arg] for arg in step.args]
            if step.op == "constant":
                values.append(tir.const(step.value, dtype))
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

    def finish(self, tensors: Sequence[te.Tensor], point: Point, result: Expr = None) -> Expr:
        """The value at `point`, rounded for storing."""
        return self.evaluate(tensors, point, result).astype(self.dtype)
