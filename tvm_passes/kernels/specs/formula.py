"""Elementwise expressions: what a kernel computes as it reads, and as it writes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from .array import Array

_COSTS = dict.fromkeys(("power", "log", "exp", "erf", "tanh", "sigmoid", "silu", "gelu"), 20)


@dataclass(frozen=True)
class Step:
    """One value of a formula.

    `op` is a key of `tir.formulas.OPERATORS`, "cast", or a leaf: "operand" reads the operand
    numbered `value`, "constant" is `value`, and "result" is what the kernel itself computed.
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
