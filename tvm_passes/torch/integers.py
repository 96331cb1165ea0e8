"""Whole numbers and whole divisions, where ONNX or the exporter differs from PyTorch."""

from functools import partial
from typing import Any

import torch

from .rules import Rule, Tensor, aten, in_onnx, is_short, promoted, rule, scalar


def _in_int32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `operator` on short integers in int32. The cast back wraps around as they would."""
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    if not is_short(first := tensors[0]) or any(x.dtype != first.dtype for x in tensors):
        return NotImplemented

    def restored(y: Tensor) -> Tensor:
        return y.to(first.dtype) if y.dtype == torch.int32 else y

    result = operator(*(x.int() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
    return tuple(map(restored, result)) if isinstance(result, tuple) else restored(result)


for _operator in (
    *(aten.neg.default, aten.relu.default, aten.clamp.Tensor, aten.mm.default, aten.bmm.default),
    *(aten.linear.default, aten.max.dim, aten.min.dim, aten.sort.default, aten.topk.default),
):
    rule(_operator)(partial(_in_int32, _operator))


@rule(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor)
def _power(base: Tensor, exponent: Any) -> Any:
    if (dtype := torch.result_type(base, exponent)).is_floating_point or not is_short(base):
        return NotImplemented
    return torch.pow(base.long(), scalar(exponent, torch.int64)).to(dtype)


@rule(aten.ceil.default, aten.floor.default, aten.round.default, aten.trunc.default)
def _rounding(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x.clone()


def _has_other_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@rule(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(a: Any, b: Any) -> Tensor:
    a, b = promoted(a, b)
    rest = torch.fmod(a, b)
    return torch.where(_has_other_sign(rest, b), rest + b, rest)


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _rounded_division(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    """As in Python, a floor is that of the exact quotient: `1 // 0.1` is 9."""
    if rounding_mode is None:
        return a / b
    dtype = torch.result_type(a, b)
    if dtype.is_floating_point:
        wide = dtype if dtype == torch.float64 else torch.float32
        is_number = not isinstance(b, torch.Tensor)
        a, b = scalar(a, dtype).to(wide), scalar(b, wide if is_number else dtype).to(wide)
        if rounding_mode == "trunc":
            return (a / b).to(dtype).trunc()
        rest = torch.fmod(a, b)
        floor = ((a - rest) / b).round() - _has_other_sign(rest, b).to(wide)
        return torch.where(b == 0, a / b, floor).to(dtype)
    a, b = promoted(a, b)
    rest = torch.fmod(a, b)
    quotient = in_onnx("Div", [a, b], rest)
    return quotient if rounding_mode == "trunc" else quotient - _has_other_sign(rest, b).to(dtype)


def _shift(function: Rule, a: Any, b: Any) -> Any:
    """The exporter's result is always signed."""
    if (dtype := torch.result_type(a, b)) != torch.uint8:
        return NotImplemented
    return function(*(x.int() for x in promoted(a, b))).to(dtype)


for _side, _name in ("left", "__lshift__"), ("right", "__rshift__"):
    _packet = getattr(aten, f"bitwise_{_side}_shift")
    _overloads = _packet.Tensor, _packet.Tensor_Scalar, _packet.Scalar_Tensor
    rule(*_overloads, getattr(aten, _name).Scalar)(partial(_shift, _packet.Tensor))
