"""Elementwise arithmetic that TVM gets wrong at its edges: zeros, infinities and overflow."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np
from tvm import relax

from ..._tvm import Expr, dtype_of, tir
from ...kernels.tir import functions as fn
from ...relax.constants import to_relax
from ..node import Node, unless
from .guards import holds

op = relax.op
Converter = Callable[[Node], relax.Expr]
_EXACT_IN_FLOAT64 = 2.0**53


def variadic(binary: Callable[..., relax.Expr]) -> Converter:
    """A chain of `binary`. TVM's own stacks the inputs and reduces, which no epilogue can do."""
    return lambda node: reduce(binary, map(node.input, range(len(node.values))))


def mean(node: Node) -> relax.Expr:
    total = reduce(op.add, map(node.widened, range(len(node.values))))
    return node.narrowed(total / node.number(len(node.values)))


def clip(node: Node) -> relax.Expr:
    y = node.input(0)
    for i, (name, limit) in enumerate([("min", op.maximum), ("max", op.minimum)], 1):
        bound = node.values[i] if node.has(i) else node.attribute(name)
        if isinstance(bound, relax.Expr):
            y = limit(y, op.reshape(bound, ()))
        elif bound is not None and not np.isnan(bound):
            with np.errstate(over="ignore"):
                y = limit(y, to_relax(np.asarray(bound, node.dtype(0)).reshape(())))
    return y


def _in_c(name: str, *args: Expr) -> Expr:
    dtype = dtype_of(args[0])
    return tir.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *args)


def from_c_library(name: str) -> Converter:
    """Calls libm's `name`. TVM's own series and formulas lose digits or overflow."""
    return lambda node: node.narrowed(node.map(name, lambda x: _in_c(name, x), node.widened()))


def _divisor(node: Node) -> relax.Expr:
    """The checked divisor: the CPU traps on integer division by 0, and of the minimum by -1."""
    problem = "divides a whole number by zero, or overflows"
    lowest = np.iinfo(node.dtype(1)).min if node.source.op_type == "Div" else 0
    if isinstance(known := node.values[1], np.ndarray):
        if not known.all():
            raise node.error(problem)
        if not lowest or not (known == -1).any():
            return node.input(1)
    is_bad = holds(node, 1, 0)
    if lowest:
        is_bad = op.logical_or(is_bad, op.logical_and(holds(node, 0, lowest), holds(node, 1, -1)))
    return unless(node, node.input(1), is_bad, problem)


def divide(node: Node) -> relax.Expr:
    return op.divide(node.input(0), _divisor(node) if "int" in node.dtype(1) else node.input(1))


def modulo(node: Node) -> relax.Expr:
    """The remainder has the dividend's sign if `fmod` is set, and otherwise the divisor's."""
    is_fmod = node.attribute("fmod")

    def floored(rest: Expr, b: Expr) -> Expr:
        return tir.Select(tir.Select(b < 0, rest > 0, rest < 0), rest + b, rest)

    def of_floats(a: Expr, b: Expr) -> Expr:
        rest = _in_c("fmod", a, b)
        return rest if is_fmod else fn.let(rest, lambda r: _in_c("copysign", floored(r, b), b))

    def of_integers(a: Expr, b: Expr) -> Expr:
        if node.dtype(0).startswith("u"):
            return tir.truncmod(a, b)
        # `a % -1` can trap, and equals `a % 1`.
        rest = tir.truncmod(a, tir.Select(b == fn.like(-1, b), fn.like(1, b), b))
        return rest if is_fmod else fn.let(rest, lambda r: floored(r, b))

    if "int" in node.dtype(0):
        return node.map("modulo", of_integers, node.input(0), _divisor(node))
    return node.narrowed(node.map("modulo", of_floats, node.widened(), node.widened(1)))


def power(node: Node) -> relax.Expr:
    """The exponent may have another dtype, and TVM raises only floats to a power."""
    if "float" in (own := node.dtype(0)):
        return node.narrowed(op.power(node.widened(), node.widened(1)))
    near = node.let(op.power(*(node.cast(i, "float64") for i in range(2))))
    if "float" in node.dtype(1):
        return op.astype(op.astype(near, "int64"), own)

    known, bits = node.values[1], int(np.iinfo(node.dtype(1)).max).bit_length()
    if isinstance(known, np.ndarray):
        bits = int(known.max(initial=1)).bit_length()

    def exact(base: Expr, exponent: Expr, near: Expr) -> Expr:
        """By squaring, where float64 lacks the digits. A result that does not fit wraps around."""

        def product(square: Expr, bit: int) -> Expr:
            factor = tir.Select((exponent >> bit & 1) == 1, square, fn.like(1, square))
            if bit + 1 == bits:
                return factor
            return factor * fn.let(square * square, lambda s: product(s, bit + 1))

        wrapped = product(base.astype("uint64"), 0).astype(own)
        is_exact = tir.abs(near) < _EXACT_IN_FLOAT64
        return tir.Select(is_exact, near.astype("int64").astype(own), wrapped)

    return node.map("power", exact, node.input(0), node.cast(1, "int64"), near)


def bit_shift(node: Node) -> relax.Expr:
    """A shift by a negative count, or by the width or more, leaves only the sign."""
    own, is_left = node.dtype(0), node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    bits = np.iinfo(own).bits

    def shifted(x: Expr, count: Expr) -> Expr:
        fits = tir.And(count.astype("int64") >= 0, count.astype("int64") < bits)
        count = tir.Select(fits, count, fn.like(bits - 1, x))
        if not is_left and own.startswith("i"):
            return x >> count
        # A signed shift to the left may not overflow in LLVM.
        x, count = x.astype(f"uint{bits}"), count.astype(f"uint{bits}")
        return tir.Select(fits, x << count if is_left else x >> count, fn.like(0, x)).astype(own)

    return node.map("shift", shifted, node.input(0), node.input(1))


def equal(node: Node) -> relax.Expr:
    a, b = node.input(0), node.input(1)
    return op.logical_not(op.logical_xor(a, b)) if node.dtype(0) == "bool" else op.equal(a, b)


def sign(node: Node) -> relax.Expr:
    """NaN stays NaN."""
    x, zero = node.widened(), node.number(0)
    y = op.where(op.greater(x, zero), node.number(1), x)
    if node.wide.startswith("u"):
        return y
    return node.narrowed(op.where(op.less(x, zero), node.number(-1), y))
