"""Scalar functions written so that they vectorise and keep NaN.

LLVM turns a vector `exp`, `tanh` or `erf` into one library call per lane. In float32 they are
polynomials here instead, good to a few units in the last place. Other dtypes use the library.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..._tvm import Expr, dtype_of, tir
from ..specs import widened

_LN2_HIGH = 355 / 512
"""Near ln 2, and short enough for its product with any exponent to be exact."""
_ROUNDING = 1.5 * 2**23
"""Adding it rounds a float32 to a whole number, which is then in the low bits."""
_ROUNDING_BITS = 0x4B400000


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients, lowest first, of the polynomial through the Chebyshev points."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return list(series.convert(kind=np.polynomial.Polynomial, domain=[-1, 1]).coef)


_EXPM1_OVER_X = _fit(lambda x: math.expm1(x) / x, -0.35, 0.35, 5)
_TANH_OVER_X = _fit(lambda square: math.tanh(square**0.5) / square**0.5, 0, 0.55**2, 5)
_ERF_OVER_X = _fit(lambda square: math.erf(square**0.5) / square**0.5, 0, 1, 6)
_LOG_ERFC_PAST_1 = _fit(lambda x: math.log(math.erfc(x + 1)), 0, 3, 8)
_EXP2_LESS_1_OVER_X = _fit(lambda x: math.expm1(x * math.log(2)) / x, -0.5, 0.5001, 4)
_TAIL_END = 5.5
_TAIL_ROOT = [
    *(0.15289025, -0.00269856444, -0.00961979851, -0.000896905607),
    *(0.000517455512, 9.48267625e-05, -4.14902315e-05, 3.639959e-06),
]
"""With `r` this polynomial, `((_TAIL_END - x) * r(x)) ** 4` is the share of a normal distribution
that lies beyond `x`. It is a minimax fit of that share, not of its root, and is good to 4e-7."""


def like(value: Expr, x: Expr) -> Expr:
    """`value` as an expression of `x`'s dtype."""
    return tir.const(value, dtype_of(x)) if isinstance(value, int | float) else value


def rounded(value: Expr, dtype: str) -> Expr:
    """`value` as `dtype`. Few CPUs convert between float16 and float64 in one step."""
    return value.astype(widened(dtype_of(value))).astype(widened(dtype)).astype(dtype)


def whole_number(x: Expr, low: Expr, high: Expr, offset: int, dtype: str, is_small: bool) -> Expr:
    """`clip(round(x), low, high) + offset`, for a float32. Ties go to even, and NaN to `low`.

    An add rounds it. Unlike a conversion, that is one vector instruction on every CPU. An integer
    is clipped afterwards, which the instructions that narrow it do for nothing. But the add works
    only above -2**22, as an `x` that `is_small` is known to be.
    """
    above = x if is_small and dtype != "float32" else tir.Select(x > low, x, low)
    if dtype == "float32":
        clipped = let(above, lambda x: tir.Select(x < high, x, high))
        return let(clipped + _ROUNDING, lambda biased: biased + (offset - _ROUNDING))
    # LLVM would move a signed subtraction past the bounds, and then not see that they saturate.
    bits = tir.reinterpret("uint32", above + _ROUNDING)
    whole = tir.reinterpret("int32", bits - tir.const(_ROUNDING_BITS - offset, "uint32"))
    least, most = (bound.astype("int32") + offset for bound in (low, high))
    return tir.min(tir.max(whole, least), most).astype(dtype)


def at_least(x: Expr, bound: Expr) -> Expr:
    """NaN where `x` is NaN. A bound that is NaN is no bound."""
    return tir.Select(x < like(bound, x), like(bound, x), x)


def at_most(x: Expr, bound: Expr) -> Expr:
    return tir.Select(like(bound, x) < x, like(bound, x), x)


def maximum(a: Expr, b: Expr) -> Expr:
    """NaN where either is NaN."""
    return tir.Select(tir.isnan(b), b, at_least(a, b))


def minimum(a: Expr, b: Expr) -> Expr:
    return tir.Select(tir.isnan(b), b, at_most(a, b))


def _maximum_by_bits(a: Expr, b: Expr) -> Expr:
    """As `maximum`, but several times as fast on x86, where each choice is one instruction.

    The two agree unless there is a NaN. Then one is the NaN, and stays so whatever bits are set.
    """
    dtype = dtype_of(a)
    choices = tir.Select(a > b, a, b), tir.Select(b > a, b, a)
    one, other = (tir.reinterpret(dtype.replace("float", "int"), x) for x in choices)
    return tir.reinterpret(dtype, one | other)


def lowest(dtype: str) -> float:
    return -math.inf if dtype.startswith("float") else int(np.iinfo(dtype).min)


def reduction(
    kind: str, dtype: str, in_vectors: bool = False
) -> tuple[Callable[[Expr, Expr], Expr], float]:
    """How a pool of a kind combines two elements, and the identity of that."""
    if kind != "max":
        return (lambda a, b: a + b), 0
    if not dtype.startswith("float"):
        return tir.max, lowest(dtype)
    return _maximum_by_bits if in_vectors else maximum, lowest(dtype)


def let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """`body(value)`, for a body that mentions its argument more than once."""
    name = tir.Var("t", dtype_of(value))
    return tir.Let(name, value, body(name))


def lets(values: Sequence[Expr], body: Callable[..., Expr]) -> Expr:
    if not values:
        return body()
    return let(values[0], lambda first: lets(values[1:], lambda *rest: body(first, *rest)))


def _polynomial(coefficients: list[float], value: Expr) -> Expr:
    def horner(x: Expr) -> Expr:
        total = like(coefficients[-1], x)
        for coefficient in coefficients[-2::-1]:
            total = total * x + like(coefficient, x)
        return total

    return let(value, horner)


def _power_of_two(n: Expr) -> Expr:
    return tir.reinterpret("float32", (n + 127) << 23)


def _exp_of_rest(x: Expr, n: Expr) -> Expr:
    rest = x - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
    return let(rest, lambda r: _polynomial(_EXPM1_OVER_X, r) * r + 1.0)


def exp(x: Expr) -> Expr:
    """`2**n * exp(r)`, where `x = n ln 2 + r`."""
    if dtype_of(x) != "float32":
        return tir.exp(x)

    def scaled(x: Expr, n: Expr) -> Expr:
        near_one = _exp_of_rest(x, n)
        # Two factors reach infinity and the subnormals. The sum has `n` in its low bits: a cast
        # has no value for NaN, and qemu 7 crashes on one of RISC-V vectors.
        whole = tir.reinterpret("int32", n + _ROUNDING) - _ROUNDING_BITS
        return let(whole, lambda k: near_one * _power_of_two(k >> 1) * _power_of_two(k - (k >> 1)))

    def reduced(x: Expr) -> Expr:
        return let(tir.floor(x * (1 / math.log(2)) + 0.5), lambda n: scaled(x, n))

    return let(x, lambda x: let(at_most(at_least(x, -104), 89), reduced))


def exp_of_negative(x: Expr) -> Expr:
    """Leaner than `exp`, for a weight that is added to others of up to 1. Its error grows with
    `-x` as that of `x` itself does, and from -88 down it is exactly 0."""
    if dtype_of(x) != "float32":
        return tir.exp(x)

    def reduced(t: Expr, biased: Expr) -> Expr:
        rest = let(biased - (_ROUNDING + 127), lambda n: t * (1 / math.log(2)) - n)
        near_one = let(rest, lambda r: _polynomial(_EXP2_LESS_1_OVER_X, r) * r + 1.0)
        return near_one * tir.reinterpret("float32", tir.reinterpret("int32", biased) << 23)

    def clamped(t: Expr) -> Expr:
        return let(t * (1 / math.log(2)) + (_ROUNDING + 127), lambda biased: reduced(t, biased))

    return let(x, lambda x: let(at_least(x, -88), clamped))


def gelu(x: Expr) -> Expr:
    """A third of the instructions that `erf` takes, which must be exact near 0 too."""
    if dtype_of(x) != "float32":
        return x * (erf(x * like(0.5**0.5, x)) * 0.5 + 0.5)

    def tail(a: Expr) -> Expr:
        root = (_TAIL_END - a) * _polynomial(_TAIL_ROOT, a)
        return let(let(root, lambda r: r * r), lambda square: square * square)

    def scaled(x: Expr) -> Expr:
        share = let(let(tir.abs(x), lambda a: at_most(a, _TAIL_END)), tail)
        return let(share, lambda t: x * tir.Select(x < 0, t, 1.0 - t))

    return let(x, scaled)


def sigmoid(x: Expr) -> Expr:
    """Leaner than `exp`, which it may let overflow early: the result is subnormal by then."""
    if dtype_of(x) != "float32":
        return like(1, x) / (exp(-x) + 1.0)

    def reduced(t: Expr, biased: Expr) -> Expr:
        near_one = let(biased - (_ROUNDING + 127), lambda n: _exp_of_rest(t, n))
        power = tir.reinterpret("float32", tir.reinterpret("int32", biased) << 23)
        return 1.0 / (near_one * power + 1.0)

    def clamped(t: Expr) -> Expr:
        return let(t * (1 / math.log(2)) + (_ROUNDING + 127), lambda biased: reduced(t, biased))

    return let(x, lambda x: let(-at_most(at_least(x, -88.5), 80), clamped))


def _odd(x: Expr, limit: float, over_x: list[float], beyond_limit: Callable[[Expr], Expr]) -> Expr:
    """An odd function: `x * over_x(x**2)` near zero, and `beyond_limit(|x|)` with `x`'s sign."""

    def choose(x: Expr) -> Expr:
        far = let(beyond_limit(tir.abs(x)), lambda y: tir.Select(x < 0, -y, y))
        return tir.Select(tir.abs(x) < limit, x * _polynomial(over_x, x * x), far)

    return let(x, choose)


def tanh(x: Expr) -> Expr:
    if dtype_of(x) != "float32":
        return tir.call_pure_extern(dtype_of(x), "tanh", x)
    return _odd(x, 0.55, _TANH_OVER_X, lambda a: 1.0 - 2.0 / (exp(a * 2.0) + 1.0))


def erf(x: Expr) -> Expr:
    if dtype_of(x) != "float32":
        return tir.erf(x)
    return _odd(
        x, 1, _ERF_OVER_X, lambda a: 1.0 - exp(_polynomial(_LOG_ERFC_PAST_1, at_most(a, 4) - 1.0))
    )
