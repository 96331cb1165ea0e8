"""Elementwise operators and factories that the exporter would get wrong."""

import math
from functools import partial
from typing import Any

import torch

from ..errors import Error
from .rules import (
    Rule,
    Tensor,
    aten,
    float_dtype,
    in_onnx,
    is_narrow,
    is_short,
    keep_whole,
    promoted,
    rule,
    scalar,
    widened,
)

_FLOAT16_NORMAL = 2.0**-14, 65504.0
_ERFC_TAIL = 3.5
"""From this `x` up, `1 - erf(x)` has lost six digits, and the continued fraction has converged."""

keep_whole(aten.hardswish.default, aten.mish.default, aten.prelu.default, aten.silu.default)


def _in_floats(*operators: Any) -> Any:
    """Registers a function of one float32 or float64 tensor, for any dtype."""

    def register(function: Rule) -> Rule:
        rule(*operators)(lambda x: function(widened(x)).to(float_dtype(x)))
        return function

    return register


# Numbers that ONNX stores as float32, or the exporter as float16


def _does_not_fit(x: Any, number: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.dtype != torch.float16:
        return False
    least, most = _FLOAT16_NORMAL
    return isinstance(number, int | float) and abs(number) > 0 and not least <= abs(number) <= most


def _scaling(function: Rule, x: Any, number: Any) -> Any:
    return function(x.float(), number).half() if _does_not_fit(x, number) else NotImplemented


rule(aten.mul.Tensor, aten.mul.Scalar)(partial(_scaling, torch.mul))
rule(aten.div.Tensor, aten.div.Scalar)(partial(_scaling, torch.div))


def _adding(function: Rule, x: Any, other: Any, alpha: float = 1) -> Any:
    if _does_not_fit(x, other) and abs(other) > 1:
        return function(x.float(), other, alpha=alpha).half()
    if torch.result_type(x, other) == torch.bool:
        return scalar(x, torch.bool) | (scalar(other, torch.bool) & bool(alpha))
    if alpha == 1:
        return NotImplemented
    x, other = promoted(x, other)
    return function(x, other * alpha)


rule(aten.add.Tensor, aten.add.Scalar)(partial(_adding, torch.add))
rule(aten.sub.Tensor, aten.sub.Scalar)(partial(_adding, torch.sub))


def _comparing(function: Rule, x: Tensor, number: Any) -> Any:
    """PyTorch rounds the number to float16 first, and the exporter does not."""
    is_number = isinstance(number, int | float)
    return function(x, scalar(number, x.dtype)) if is_narrow(x) and is_number else NotImplemented


for _name in "eq", "ne", "lt", "le", "gt", "ge":
    rule(getattr(aten, _name).Scalar)(partial(_comparing, getattr(torch, _name)))


@rule(aten.abs.default)
def _abs(x: Tensor) -> Any:
    """The exporter leaves the `abs` of float16 in float32."""
    return in_onnx("Abs", [x], x) if is_narrow(x) else NotImplemented


@rule(aten.addmm.default)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    is_plain = alpha == beta == 1 and not is_short(a)
    if is_plain or (a.is_floating_point() and a.dtype != torch.float64):
        return NotImplemented
    return a @ b * alpha + bias * beta if beta else a @ b * alpha


@rule(aten.addmv.default)
def _addmv(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(bias[..., None], a, b[:, None], beta=beta, alpha=alpha)[:, 0]


@rule(aten.addbmm.default)
def _addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@rule(aten.clamp.default)
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    if x.dtype != torch.float64:
        return NotImplemented
    return x.clamp(*(None if bound is None else scalar(bound, x.dtype) for bound in (min, max)))


@rule(aten.pow.Scalar)
def _power_of_number(base: Any, exponent: Tensor) -> Tensor:
    return torch.pow(*promoted(base, exponent))


@rule(aten.leaky_relu.default)
def _leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Any:
    return torch.where(x < 0, x * negative_slope, x) if x.dtype == torch.float64 else NotImplemented


@rule(aten.elu.default)
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    """The exporter applies `input_scale` above zero too."""
    if input_scale == 1 and x.dtype != torch.float64:
        return NotImplemented
    return torch.where(x > 0, x, torch.expm1(x * input_scale) * alpha) * scale


@rule(aten.hardsigmoid.default)
def _hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3).clamp(0, 6) / 6


@rule(aten.softplus.default)
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if beta == 1 and threshold >= 20 and x.dtype != torch.float64:
        return in_onnx("Softplus", [x], x)
    return torch.where(x * beta > threshold, x, in_onnx("Softplus", [x * beta], x) / beta)


# Functions whose usual formula loses digits


@_in_floats(aten.log1p.default)
def _log1p(x: Tensor) -> Tensor:
    """The quotient undoes the rounding of `1 + x`."""
    total = x + 1
    corrected = torch.log(total) * (x / (total - 1))
    return torch.where((total == 1) | (total == math.inf), x, corrected)


@_in_floats(aten.expm1.default)
def _expm1(x: Tensor) -> Tensor:
    return torch.tanh(x * 0.5) * (torch.exp(x) + 1)


_in_floats(aten.log2.default)(lambda x: torch.log(x) / math.log(2))
_in_floats(aten.log10.default)(lambda x: torch.log(x) / math.log(10))


def _scaled_tail(x: Tensor) -> Tensor:
    """`exp(x**2) * erfc(x)` for a large `x`, by Laplace's continued fraction."""
    fraction = x
    for k in range(24, 0, -1):
        fraction = x + k / 2 / fraction
    return 1 / (fraction * math.sqrt(math.pi))


@_in_floats(aten.erfc.default)
def _erfc(x: Tensor) -> Tensor:
    x = x.double()
    return torch.where(x > _ERFC_TAIL, _scaled_tail(x) * torch.exp(-x * x), 1 - torch.erf(x))


@_in_floats(aten.special_erfcx.default)
def _erfcx(x: Tensor) -> Tensor:
    x = x.double()
    return torch.where(x > _ERFC_TAIL, _scaled_tail(x), torch.exp(x * x) * (1 - torch.erf(x)))


@rule(aten.logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    raise Error("logcumsumexp would underflow, as PyTorch's exporter writes it")


# Signs, zeros and infinities


@rule(aten.signbit.default)
def _signbit(x: Tensor) -> Any:
    return (x < 0) | (1 / x < 0) if x.is_floating_point() else NotImplemented


@rule(aten.copysign.Tensor, aten.copysign.Scalar)
def _copysign(x: Tensor, other: Any) -> Tensor:
    x, other = promoted(x, other)
    size = x.to(float_dtype(x)).abs()
    return torch.where(other.signbit(), -size, size)


def _ignoring_nan(function: Rule, a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    return torch.where(a.isnan(), b, torch.where(b.isnan(), a, function(a, b)))


rule(aten.fmax.default)(partial(_ignoring_nan, torch.maximum))
rule(aten.fmin.default)(partial(_ignoring_nan, torch.minimum))


@rule(aten.sign.default)
def _sign(x: Tensor) -> Any:
    """The sign of NaN is 0 in PyTorch."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


@rule(aten.isinf.default)
def _isinf(x: Tensor) -> Tensor:
    return x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


@rule(aten.isnan.default)
def _isnan(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


@rule(aten.angle.default)
def _angle(x: Tensor) -> Any:
    if x.is_complex():
        return torch.atan2(x.imag, x.real)
    return torch.where(x.isnan(), x, (x < 0).to(float_dtype(x)) * math.pi)


@rule(aten.hypot.default)
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """Computed from the ratio of the two sides, so that no square overflows."""
    a, b = (x.abs() for x in promoted(a, b))
    long, short = widened(torch.maximum(a, b)), widened(torch.minimum(a, b))
    length = torch.where(long == 0, 0, long * (1 + (short / long) ** 2).sqrt())
    return torch.where(a.isinf() | b.isinf(), math.inf, length).to(a.dtype)


@rule(aten.atan2.default)
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = promoted(y, x)
    dtype, y, x = float_dtype(x), widened(y), widened(x)
    rise, run = y.abs(), x.abs()
    slope = torch.where(rise == run, (rise != 0).to(x.dtype), rise / run)
    angle = torch.where(x.signbit(), math.pi - slope.atan(), slope.atan())
    return torch.where(y.signbit(), -angle, angle).to(dtype)


# Factories


@rule(aten.full.default)
def _full(size: Any, fill_value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtype = dtype or torch.result_type(fill_value, fill_value)
    return scalar(fill_value, dtype).expand(size).clone()


@rule(aten.full_like.default)
def _full_like(x: Tensor, fill_value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _full(x.shape, fill_value, dtype or x.dtype)


@rule(aten.arange.start_step)
def _arange(start: Any, end: Any, step: Any = 1, dtype: Any = None, **_: Any) -> Any:
    """PyTorch counts and steps in float64, and the exporter in float32."""
    if not any(isinstance(n, float) for n in (start, end, step)):
        if dtype in (None, torch.int64):
            return NotImplemented
        return torch.arange(start, end, step).to(dtype)
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    counts = torch.arange(math.ceil((end - start) / step)).double()
    return (counts * step + start).to(dtype or torch.get_default_dtype())


def _cosine_window(size: int, periodic: bool, terms: list[float], dtype: Any) -> Tensor:
    """ONNX's Hamming window has other coefficients than PyTorch's."""
    angles = torch.arange(size).double() * (2 * math.pi / max(size - (not periodic), 1))
    window = sum(a * torch.cos(angles * k) for k, a in enumerate(terms if size > 1 else [1]))
    return scalar(window, dtype or torch.get_default_dtype())


@rule(aten.hamming_window.default, aten.hamming_window.periodic)
@rule(aten.hamming_window.periodic_alpha, aten.hamming_window.periodic_alpha_beta)
def _hamming_window(
    size: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    return _cosine_window(size, periodic, [alpha, -beta], options.get("dtype"))


@rule(aten.hann_window.default, aten.hann_window.periodic)
def _hann_window(size: int, periodic: bool = True, **options: Any) -> Tensor:
    return _cosine_window(size, periodic, [0.5, -0.5], options.get("dtype"))


@rule(aten.blackman_window.default, aten.blackman_window.periodic)
def _blackman_window(size: int, periodic: bool = True, **options: Any) -> Tensor:
    return _cosine_window(size, periodic, [0.42, -0.5, 0.08], options.get("dtype"))
