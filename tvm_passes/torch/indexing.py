"""Views, gathers and scatters that the exporter would get wrong, or would leave unchecked."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..errors import Error
from .rules import Tensor, aten, in_onnx, is_fixed, rule, scalar

_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min", "mean": "add"}


def _not_negative(indices: Tensor) -> Tensor:
    """Moves negative indices out of range: PyTorch refuses them, and ONNX counts from the end."""
    return torch.where(indices < 0, torch.iinfo(indices.dtype).max, indices)


@rule(aten.index_select.default)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    if not x.ndim:
        return NotImplemented
    index, shape = _not_negative(index.reshape(-1)), list(x.shape)
    shape[dim] = index.shape[0]
    return in_onnx("Gather", [x, index], x.new_empty(shape), axis=dim)


@rule(aten.embedding.default)
def _embedding(weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> Tensor:
    like = weight.new_empty((*indices.shape, *weight.shape[1:]))
    return in_onnx("Gather", [weight, _not_negative(indices)], like)


@rule(aten.gather.default)
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    if not x.ndim or x.ndim != index.ndim:
        return NotImplemented
    return in_onnx("GatherElements", [x, _not_negative(index)], x.new_empty(index.shape), axis=dim)


@rule(aten.one_hot.default)
def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    if is_fixed(num_classes) and num_classes < 0:
        raise Error("one_hot needs its num_classes")
    classes = torch.arange(num_classes)
    return (_embedding(classes, x)[..., None] == classes).long()


def _scattered(x: Tensor, dim: int, index: Tensor, source: Any, reduction: str = "none") -> Tensor:
    """The source may be a number, or larger than the index."""
    if is_fixed(index.numel()) and not index.numel():
        return x.clone()
    rows, index, source = map(torch.atleast_1d, (x, index, scalar(source, x.dtype)))
    if is_fixed(*source.shape) and source.shape.numel() == 1:
        source = source.reshape(()).expand(index.shape)
    inputs = [rows, _not_negative(index), source[tuple(map(slice, index.shape))]]
    return in_onnx("ScatterElements", inputs, rows, axis=dim, reduction=reduction).reshape(x.shape)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "none") -> Tensor:
    return _scattered(x, dim, index, source, reduce.replace("multiply", "mul"))


@rule(aten.scatter_add.default)
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scattered(x, dim, index, source, "add")


@rule(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """The exporter gets `reduce="mean"` wrong."""
    if not include_self:
        # Any one of the terms is a neutral start for a maximum or a minimum.
        x = _scattered(x, dim, index, {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source))
    y = _scattered(x, dim, index, source, _REDUCTIONS[reduce])
    if reduce != "mean":
        return y
    terms = _scattered(torch.full_like(x, include_self), dim, index, 1, "add").clamp(min=1)
    return y / terms if x.is_floating_point() else y // terms


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _max_unpool(x: Tensor, indices: Tensor, output_size: Sequence[Any], *_: Any) -> Tensor:
    """An index counts through its own plane, and may not reach the next."""
    first = x.ndim - len(output_size)
    planes = x.new_zeros((*x.shape[:first], math.prod(output_size)))
    y = _scattered(planes, -1, indices.flatten(first), x.flatten(first))
    return y.reshape(*x.shape[:first], *output_size)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The exporter misreads a mask that stands beside other indices."""
    parts: list[Tensor | None] = []
    for index in indices:
        parts += index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
    return parts


@rule(aten.index.Tensor)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index(x, _without_masks(indices)) if any(map(_is_mask, indices)) else NotImplemented


@rule(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = (y.flatten() for y in torch.broadcast_tensors(x, mask))
    return x[mask.nonzero()[:, 0]]


@rule(aten.index_put.default)
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    (axis, mask), *others = ((i, index) for i, index in enumerate(indices) if index is not None)
    if others or not is_fixed(values.numel()) or values.numel() != 1:
        return aten.index_put(x, _without_masks(indices), values, accumulate)
    # One number under one mask needs no shape that depends on the data.
    mask, value = mask.bool()[(..., *[None] * (x.ndim - axis - mask.ndim))], values.reshape(())
    return torch.where(mask, x + value if accumulate else value, x).to(x.dtype)


@rule(aten.slice_scatter.default)
def _slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    """A concat is far cheaper than the exporter's scatter between two transposes."""
    if source.dtype != x.dtype:
        return x.slice_scatter(source.to(x.dtype), dim, start, end, step)
    if not is_fixed(x.shape[dim], start or 0, end or 0, step) or step != 1:
        return NotImplemented
    part = range(size := x.shape[dim])[start:end]
    rest = x.narrow(dim, past := part.start + len(part), size - past)
    return torch.cat([x.narrow(dim, 0, part.start), source, rest], dim)


@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Any:
    """The exporter fails on an axis whose size is not 1, which PyTorch keeps."""
    given = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis % x.ndim for axis in given if x.ndim}
    if not is_fixed(*(x.shape[axis] for axis in axes)):
        return NotImplemented
    return x.view([n for axis, n in enumerate(x.shape) if axis not in axes or n != 1])


@rule(aten.copy.default)
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The exporter does not broadcast."""
    return source.to(x.dtype).expand(x.shape).clone()


@rule(aten.diagonal.default)
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The exporter multiplies by a mask, which spreads any NaN or infinity."""
    x = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    count = torch.sym_min(*x.shape[-2:])
    return x.flatten(-2).index_select(-1, torch.arange(count) * (x.shape[-1] + 1))


@rule(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, source: Tensor, *args: int, **kwargs: int) -> Tensor:
    places = _diagonal(torch.arange(x.numel()).reshape(x.shape), *args, **kwargs)
    return _scattered(x.flatten(), 0, places.flatten(), source.flatten()).reshape(x.shape)


@rule(aten.as_strided.default)
def _as_strided(x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """`as_strided` reads the storage of `x`, which the exporter takes to be in row-major order."""
    if x.is_contiguous() and is_fixed(x.storage_offset()) and not x.storage_offset():
        memory = x
    elif is_fixed(*x.stride(), x.storage_offset()):
        memory = x.permute(sorted(range(x.ndim), key=lambda axis: -x.stride(axis)))
    else:
        raise Error("as_strided needs a contiguous tensor, or one of a fixed shape")
    if not memory.is_contiguous():
        raise Error("as_strided reads memory between the elements of its input")
    start = 0 if storage_offset is None else storage_offset - x.storage_offset()
    places = scalar(start, torch.int64)
    for count, step in zip(size, stride, strict=True):
        places = places[..., None] + torch.arange(count) * step
    return _embedding(memory.reshape(-1), places)
