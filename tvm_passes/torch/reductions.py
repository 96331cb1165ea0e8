"""Reductions that the exporter would get wrong.

The exporter casts to `dtype` after reducing, or not at all, and leaves a float16 sum in float32.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .rules import Tensor, aten, in_onnx, is_narrow, rule, scalar


def _in_own_dtype(
    kind: str, x: Tensor, dim: Sequence[int] | None = (), keepdim: bool = False
) -> Tensor:
    """An ONNX reduction with no cast, so that the importer rounds it with the arithmetic nearby."""
    if not x.ndim:
        return x.clone()
    axes = [axis % x.ndim for axis in dim or range(x.ndim)]
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i not in axes]
    given = torch.stack([scalar(axis, torch.int64) for axis in axes])
    return in_onnx(kind, [x, given], x.new_empty(shape), keepdims=int(keepdim))


def _extreme(kind: str, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    """For narrow floats, and for no axes or a scalar, since the exporter needs axes."""
    is_usual = dim and x.ndim and not is_narrow(x)
    return NotImplemented if is_usual else _in_own_dtype(kind, x, dim, keepdim)


rule(aten.amax.default)(partial(_extreme, "ReduceMax"))
rule(aten.amin.default)(partial(_extreme, "ReduceMin"))


def _any(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """In PyTorch, `any` of uint8 is a uint8."""
    if x.dtype == torch.uint8:
        return operator(x != 0, *args, **kwargs).to(x.dtype)
    return NotImplemented if x.ndim else x != 0


for _operator in aten.any.default, aten.any.dim, aten.any.dims:
    rule(_operator)(partial(_any, _operator))


@rule(aten.var.correction)
def _variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    if not is_narrow(x) or not x.ndim:
        return NotImplemented
    count = math.prod(x.shape[axis] for axis in dim) if dim else x.numel()
    centred = x - x.mean(dim, keepdim=True)
    squares, fewer = (centred * centred).mean(dim, keepdim), 1 if correction is None else correction
    excess = fewer / scalar(count - fewer, torch.float32).clamp(min=0)
    return squares + squares * excess.to(x.dtype)


def _total_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)


def _casting_first(operator: Any, x: Tensor, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    if operator is aten.mean.dim and x.ndim and not args[0]:
        return operator(x, list(range(x.ndim)), *args[1:], dtype=dtype, **kwargs)
    to = _total_dtype(x, dtype)
    if not x.ndim:
        return x.to(to, copy=True)
    # ONNX adds no integers under 32 bits.
    via = to if to.is_floating_point or to.is_complex else torch.int64
    if x.dtype == to == via and dtype is None:
        if not is_narrow(x) or operator.overloadpacket is aten.mean:
            return NotImplemented
        if operator.overloadpacket is aten.sum:
            return _in_own_dtype("ReduceSum", x, *args, **kwargs)
        via = torch.float32
    return operator(x.to(to).to(via), *args, **kwargs).to(to)


for _operator in (
    *(aten.sum.dim_IntList, aten.mean.default, aten.mean.dim),
    *(aten.prod.default, aten.prod.dim_int, aten.cumsum.default),
):
    rule(_operator)(partial(_casting_first, _operator))


@rule(aten._cdist_forward.default)
def _distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@rule(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(_total_dtype(x, dtype))
    return in_onnx("CumProd", [x, scalar(dim, torch.int64)], x) if x.ndim else x.clone()
