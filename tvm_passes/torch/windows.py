"""Convolutions and pools of whole numbers, which ONNX lacks, as gathers and reductions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from .rules import Tensor, aten, each_axis, rule


def _gathered(x: Tensor, fill: int, spatial: Sequence[Any], *window: Sequence[int]) -> Tensor:
    """Each window, as `[..., *spatial, taps]`. `window` is kernel, stride, padding, dilation."""
    axes = zip(spatial, *(each_axis(sizes, len(spatial)) for sizes in window), strict=True)
    for axis, (count, taps, stride, pad, dilation) in enumerate(axes, x.ndim - len(spatial)):
        places = torch.arange(count)[:, None] * stride + torch.arange(taps) * dilation - pad
        inside = places.clamp(0, x.shape[axis] - 1)
        rows = x.movedim(axis, -1).index_select(-1, inside.flatten()).unflatten(-1, places.shape)
        x = torch.where(places == inside, rows, fill).movedim(-2, axis)
    return x.flatten(-len(spatial))


def _max_pool(
    rank: int,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    if x.is_floating_point() or x.dtype.itemsize == 1:
        return NotImplemented
    window = kernel, stride or kernel, padding, dilation
    spatial = getattr(functional, f"max_pool{rank}d")(x.float(), *window, ceil_mode).shape[-rank:]
    return _gathered(x, torch.iinfo(x.dtype).min, spatial, *window).amax(-1)


for _rank in 1, 2, 3:
    rule(getattr(aten, f"max_pool{_rank}d").default)(partial(_max_pool, _rank))


def integer_averages(x: Tensor, of_ones: Tensor, *window: Sequence[int]) -> Tensor:
    """`of_ones` is the same pool of a plane of float ones, which shows each window's divisor."""
    spatial = of_ones.shape[-len(window[0]) :]
    ones = x.new_ones(x.shape[-len(spatial) :])
    sums, counts = (_gathered(y, 0, spatial, *window, [1]).sum(-1) for y in (x, ones))
    divisors = (counts / of_ones.reshape(spatial)).round().long()
    return torch.div(sums, divisors, rounding_mode="trunc")


@rule(aten.convolution.default)
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    *window, transposed, _, groups = settings
    if x.is_floating_point() or x.is_complex() or transposed:
        return NotImplemented
    shape = aten.convolution(x.float(), weight.float(), None, *settings).shape
    patches = _gathered(x, 0, shape[2:], weight.shape[2:], *window).flatten(2, -2)
    operands = patches.unflatten(1, (groups, -1)), weight.flatten(2).unflatten(0, (groups, -1))
    y = torch.einsum("ngcpt,goct->ngop", *operands).flatten(1, 2)
    return (y if bias is None else y + bias[:, None]).reshape(shape)
