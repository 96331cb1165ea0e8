"""Elementwise expressions: what a kernel computes as it reads, and as it writes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from .array import Array

ROUNDINGS = ("round", "round_small")
"""The second is for a number whose magnitude is known to be under 2**22."""
_COSTS = dict.fromkeys(("power", "log", "exp", "erf", "tanh", "sigmoid", "silu", "gelu"), 20)


def cost_of(op: str) -> int:
    """About how many instructions it takes."""
    return _COSTS.get(op, 1)


@dataclass(frozen=True)
class Step:
    """One value of a formula.

    `op` is a key of `tir.formulas.OPERATORS`, "cast", "where", or a leaf: "operand" reads the
    operand numbered `value`, "constant" is `value`, and "result" is the kernel's own.
    One of the `ROUNDINGS` rounds a float32, clips it to two constants, and adds `value`.
    "lookup" reads the operand numbered `value`, a table, at an index.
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
    def tensors(self) -> list[Array]:
        """The operands that are no tables."""
        return [self.operands[int(step.value)] for step in self.steps if step.op == "operand"]

    def less(self, zero: int, dtype: str) -> Formula:
        """This formula of whole numbers, less `zero`, in a `dtype` that holds the difference."""
        if not zero and dtype == self.dtype:
            return self
        *steps, last = self.steps
        if last.op in ROUNDINGS:
            return replace(
                self, steps=(*steps, replace(last, dtype=dtype, value=last.value - zero))
            )
        end, wide = len(self.steps), dtype if dtype in ("float32", "int32") else "int16"
        steps += last, Step("cast", wide, (end - 1,))
        if zero:
            steps += Step("constant", wide, value=-zero), Step("add", wide, (end, end + 1))
        return replace(self, steps=(*steps, Step("cast", dtype, (len(steps) - 1,))))

    def cast(self, dtype: str) -> Formula:
        return replace(self, steps=(*self.steps, Step("cast", dtype, (len(self.steps) - 1,))))

    @property
    def operations(self) -> int:
        """About how many instructions it takes."""
        return sum(cost_of(step.op) for step in self.steps if step.args)
