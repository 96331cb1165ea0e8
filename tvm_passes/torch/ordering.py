"""Sorts and searches that the exporter would get wrong, or does not know."""

from functools import partial
from typing import Any

import torch

from .rules import Rule, Tensor, aten, is_fixed, rule


def _arg_extreme(operator: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return operator(x).reshape([1] * x.ndim) if dim is None and keepdim else NotImplemented


for _operator in aten.argmax.default, aten.argmin.default:
    rule(_operator)(partial(_arg_extreme, _operator))


@rule(aten.sort.stable)
def _stable_sort(x: Tensor, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK always keeps equal elements in order."""
    return aten.sort.default(x, dim, descending)


@rule(aten.median.dim)
def _median_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The lower of the middle two, or a NaN if there is one."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    middle = x.sort(dim).indices.narrow(dim, (x.shape[dim] - 1) // 2, 1)
    places = torch.where(x.isnan().any(dim, keepdim=True), x.argmax(dim, keepdim=True), middle)
    values = x.gather(dim, places)
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


rule(aten.median.default)(lambda x: _median_along(x.flatten(), 0)[0])


@rule(aten.kthvalue.default)
def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    found = (y.narrow(dim, k - 1, 1) for y in torch.atleast_1d(x).sort(dim))
    return tuple(y if keepdim and x.ndim else y.squeeze(dim) for y in found)


def _running_extreme(is_as_good: Rule, x: Tensor, dim: int) -> Any:
    """A scan that doubles its reach each step. The last of equals wins, and so does NaN."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    if not is_fixed(size := x.shape[dim]):
        return NotImplemented
    best = x.movedim(dim, -1)
    places = (own := torch.arange(size)).expand(best.shape)
    for step in range((size - 1).bit_length()):
        earlier = (own - 2**step).clamp(min=0)
        stays = best.isnan() | is_as_good(best, best.index_select(-1, earlier))
        best, places = (torch.where(stays, y, y.index_select(-1, earlier)) for y in (best, places))
    return best.movedim(-1, dim).clone(), places.movedim(-1, dim).clone()


rule(aten.cummax.default)(partial(_running_extreme, torch.ge))
rule(aten.cummin.default)(partial(_running_extreme, torch.le))


@rule(aten.isin.Tensor_Tensor)
def _is_in(x: Tensor, others: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = (x[..., None] == others.flatten()).any(-1)
    return ~found if invert else found


@rule(aten.searchsorted.Tensor)
def _search_sorted(
    rows: Tensor,
    x: Tensor,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A count of the smaller elements, which needs no order. NaN goes after everything."""
    rows, x = rows if rows.ndim == 1 else rows.unsqueeze(-2), x[..., None]
    is_before = ~(rows > x if right or side == "right" else rows >= x)
    return is_before.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


rule(aten.bucketize.Tensor)(lambda x, edges, **options: _search_sorted(edges, x, **options))
