"""Norms, pools and resizes, in the forms that reach our kernels and fold rules."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..errors import Error
from .rules import (
    Tensor,
    aten,
    default_rules,
    each_axis,
    in_onnx,
    is_fixed,
    keep_whole,
    rule,
    scalar,
    widened,
)
from .windows import integer_averages

keep_whole(aten.group_norm.default, aten.gru.input, aten.pixel_shuffle.default)


@rule(aten.lstm.input)
def _lstm(x: Tensor, state: Sequence[Tensor], *args: Any) -> Any:
    """ONNX's LSTM has no projection of the hidden state."""
    is_projected = state[0].shape[-1] != state[1].shape[-1]
    return default_rules()[aten.lstm.input](x, state, *args) if is_projected else NotImplemented


def _batched(operator: Any, rank: int, x: Tensor, *args: Any) -> Any:
    """The exporter takes the first axis for a batch, even where there is none."""
    return NotImplemented if x.ndim == rank else operator(x[None], *args)[0]


rule(aten.im2col.default)(partial(_batched, aten.im2col.default, 4))
rule(aten.col2im.default)(partial(_batched, aten.col2im.default, 3))


@rule(aten.pad.default)
def _pad(x: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Any:
    """PyTorch crops after it has mirrored or repeated the edge, and ONNX before."""
    if mode in ("constant", "circular") or not is_fixed(*pad) or min(pad) >= 0:
        return NotImplemented
    y = functional.pad(x, [max(n, 0) for n in pad], mode)
    return functional.pad(y, [min(n, 0) for n in pad])


for _rank in 1, 2, 3:
    for _name, _mode in ("reflection", "reflect"), ("replication", "replicate"):
        rule(getattr(aten, f"{_name}_pad{_rank}d").default)(partial(functional.pad, mode=_mode))


# Norms


@rule(aten.instance_norm.default)
def _instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, *settings: Any
) -> Any:
    if own:
        return NotImplemented
    return functional.batch_norm(x, mean, variance, weight, bias, eps=settings[1])


def _by_own_statistics(x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    """A BatchNorm in training mode, which the exporter would write as one at inference."""
    if is_fixed(x.shape[0]) and x.shape[0] == 1 and x.ndim > 2:
        # This is how a decomposed program spells an instance norm.
        weight, bias = (None if v is None else v.to(x.dtype) for v in (weight, bias))
        return functional.instance_norm(x, weight=weight, bias=bias, eps=eps)
    ones = torch.ones(x.shape[1], dtype=next(v.dtype for v in (weight, bias, x) if v is not None))
    inputs = [x, ones if weight is None else weight, ones * 0 if bias is None else bias, ones, ones]
    return torch.onnx.ops.symbolic_multi_out(
        "BatchNormalization",
        inputs,
        {"epsilon": eps, "training_mode": 1},
        dtypes=[x.dtype, ones.dtype, ones.dtype],
        shapes=[x.shape, ones.shape, ones.shape],
    )[0]


def _training_batch_norm(
    x: Tensor, weight: Any, bias: Any, running: Sequence[Tensor], momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """The result, the batch's mean and inverse deviation, and the new running statistics."""
    axes, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    variance, mean = torch.var_mean(widened(x), axes, correction=0)
    seen = mean, variance * count / (count - 1)
    updated = (old + (new - old) * momentum for old, new in zip(running, seen, strict=False))
    others = (mean, torch.rsqrt(variance + eps), *updated)
    dtype = next(v.dtype for v in (*running, weight, x) if v is not None)
    return _by_own_statistics(x, weight, bias, eps), *(v.to(dtype) for v in others)


@rule(aten._native_batch_norm_legit.no_stats)
def _without_statistics(x: Tensor, weight: Any, bias: Any, training: bool, *numbers: float) -> Any:
    return _training_batch_norm(x, weight, bias, (), *numbers)


@rule(aten._native_batch_norm_legit_functional.default)
def _updating_statistics(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, training: bool, *numbers: Any
) -> Any:
    if not training:
        return NotImplemented
    return _training_batch_norm(x, weight, bias, (mean, variance), *numbers)


@rule(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def _native_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *numbers: Any
) -> Any:
    return _training_batch_norm(x, weight, bias, (), *numbers) if training else NotImplemented


# Pools


def _average_pool(
    rank: int,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The exporter ignores a divisor. With every window padded in full, a sum is a mean scaled."""
    pool = getattr(functional, f"avg_pool{rank}d")
    given = [list(kernel), list(stride or kernel), list(padding or [0] * rank)]
    kernel, stride, padding = each = [each_axis(sizes, rank) for sizes in given]
    if not x.is_floating_point():
        ones = torch.ones(1, *x.shape[-rank:], dtype=torch.float64)
        options = (ceil_mode, count_include_pad, *filter(None, [divisor_override]))
        return integer_averages(x, pool(ones, *each, *options), *each)
    if not divisor_override:
        return NotImplemented if each == given else pool(x, *each, ceil_mode, count_include_pad)
    counts = pool(x, *each, ceil_mode).shape[-rank:]
    axes = zip(counts, x.shape[-rank:], kernel, stride, padding, strict=True)
    widths = [(p, torch.sym_max((m - 1) * s + k - n - p, 0)) for m, n, k, s, p in axes]
    padded = functional.pad(x, [n for pair in widths[::-1] for n in pair])
    return pool(padded, kernel, stride) * (math.prod(kernel) / divisor_override)


for _rank in 1, 2, 3:
    rule(getattr(aten, f"avg_pool{_rank}d").default)(partial(_average_pool, _rank))


def _even_window(x: Tensor, sizes: Sequence[Any]) -> list[int] | None:
    """The window of the ordinary pool that equals this adaptive pool, if there is one."""
    axes = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    is_even = all(is_fixed(n, m) and m and n % m == 0 for n, m in axes)
    return [n // m for n, m in axes] if is_even else None


def _is_global(sizes: Sequence[Any]) -> bool:
    return is_fixed(*sizes) and set(sizes) == {1}


def _windows(size: Any, count: Any) -> tuple[Tensor, Tensor]:
    """For each window of an adaptive pool, a row of indices padded by repeating the last, and a
    mask that is false for the repeats."""
    edges = torch.arange(count + 1)[:, None] * size
    starts, ends = edges[:-1] // count, (edges[1:] + count - 1) // count
    places = starts + torch.arange((size + count - 1) // count + 1)
    return torch.minimum(places, ends - 1), places < ends


def _in_windows(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """Splits `axis`, which is negative, into windows. It is then the axis within a window."""
    return x.index_select(axis, places.flatten()).unflatten(axis, places.shape)


@rule(*(getattr(aten, f"adaptive_avg_pool{rank}d").default for rank in (1, 2, 3)))
@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_average(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    if _is_global(sizes):
        return x.mean(list(range(-len(sizes), 0)), keepdim=True)
    if window := _even_window(x, sizes):
        return getattr(functional, f"avg_pool{len(sizes)}d")(x, window)
    for axis, count in enumerate(sizes, -len(sizes)):
        places, is_new = _windows(x.shape[axis], count)
        is_new = is_new[(..., *[None] * (-1 - axis))]
        x = torch.where(is_new, _in_windows(x, axis, places), 0).sum(axis) / is_new.sum(axis)
    return x


@rule(*(getattr(aten, f"adaptive_max_pool{rank}d").default for rank in (1, 2, 3)))
def _adaptive_max(x: Tensor, sizes: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Axis by axis from the last, so that the first of equal maxima is found."""
    rank, spatial = len(sizes), x.shape[-len(sizes) :]
    y, found = x, torch.arange(math.prod(spatial)).reshape(spatial).expand(x.shape)
    for axis in range(-1, -rank - 1, -1):
        places, _ = _windows(x.shape[axis], sizes[axis])
        y, best = _in_windows(y, axis, places).max(axis)
        found = _in_windows(found, axis, places).gather(axis, best.unsqueeze(axis)).squeeze(axis)
    if _is_global(sizes):
        y = x.amax(list(range(-rank, 0)), keepdim=True)
    elif window := _even_window(x, sizes):
        y = getattr(functional, f"max_pool{rank}d")(x, window)
    return y, found


# Resizes


@rule(aten.grid_sampler_3d.default)
def _sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    return in_onnx(
        "GridSample",
        [x, grid],
        x.new_empty((*x.shape[:2], *grid.shape[1:-1])),
        mode=("linear", "nearest")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(align_corners),
    )


def _new_spatial(x: Tensor, sizes: Any, scales: Any) -> list[Any]:
    if sizes is not None:
        return list(sizes)
    axes = zip(x.shape[2:], scales, strict=True)
    return [n * int(s) if float(s).is_integer() else torch.sym_int(n * s) for n, s in axes]


def _nearest(offset: float, x: Tensor, sizes: Any, scales: Any) -> Tensor:
    """ONNX divides by a scale, and PyTorch multiplies by its inverse, so ties fall differently."""
    spatial, factors = _new_spatial(x, sizes, scales), scales
    if scales is None and is_fixed(*spatial, *x.shape[2:]):
        factors = [m / n for m, n in zip(spatial, x.shape[2:], strict=True)]
    if factors is not None and all(float(factor).is_integer() for factor in factors):
        given = torch.stack([scalar(factor, torch.float32) for factor in (1, 1, *factors)])
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return in_onnx("Resize", [x, None, given], x.new_empty((*x.shape[:2], *spatial)), **modes)
    for axis, count in enumerate(spatial, 2):
        have, want = (scalar(n, torch.float32) for n in (x.shape[axis], count))
        step = have / want if scales is None else scalar(1 / scales[axis - 2], torch.float32)
        if not offset:  # PyTorch ignores the scale if the size stays the same or doubles.
            step = torch.where((want == have) | (want == 2 * have), have / want, step)
        places = ((torch.arange(count) + offset) * step).long()
        x = x.index_select(axis, places.clamp(max=x.shape[axis] - 1))
    return x


def _filtered(
    attributes: dict[str, Any], x: Tensor, sizes: Any, align_corners: bool, scales: Any
) -> Tensor:
    """ONNX takes sizes or scales, where PyTorch goes by both: the scale need not give the size."""
    spatial = _new_spatial(x, sizes, scales)
    mode = "align_corners" if align_corners else "half_pixel"
    if align_corners and attributes.get("antialias"):
        raise Error("a resize with both antialias and align_corners has no equal in ONNX")
    like = x.new_empty((*x.shape[:2], *spatial))
    axes = zip(x.shape[2:], spatial, scales or (), strict=False)
    if align_corners or all(s % 1 == 0 or (is_fixed(n, m) and m / n == s) for n, m, s in axes):
        inputs = [x, None, None, torch.stack([scalar(n, torch.int64) for n in like.shape])]
        return in_onnx("Resize", inputs, like, coordinate_transformation_mode=mode, **attributes)
    if x.dtype == torch.float64 and any(float(np.float32(s)) != s for s in scales):
        raise Error(f"ONNX would round the scale_factor {scales} of a float64 resize: give a size")
    factors = [scalar(1, torch.float32)] * 2
    for n, count, scale in zip(x.shape[2:], spatial, scales, strict=True):
        have, want, factor = (scalar(each, torch.float32) for each in (n, count, scale))
        # As a float32 the scale may fall just short of the size, or just reach the next.
        factor = factor * (1 + ((factor * have).floor() - want).sign() * -(2.0**-22))
        is_copied = attributes["mode"] == "linear" and not attributes.get("antialias")
        factors.append(torch.where(want == have, 1, factor) if is_copied else factor)
    return in_onnx("Resize", [x, None, torch.stack(factors)], like, **attributes)


_ANTIALIASED = {"antialias": 1, "exclude_outside": 1}
_FILTERS: dict[str, dict[str, Any]] = {
    "upsample_linear1d": {"mode": "linear"},
    "upsample_bilinear2d": {"mode": "linear"},
    "upsample_trilinear3d": {"mode": "linear"},
    "upsample_bicubic2d": {"mode": "cubic"},
    "_upsample_bilinear2d_aa": {"mode": "linear", **_ANTIALIASED},
    "_upsample_bicubic2d_aa": {"mode": "cubic", "cubic_coeff_a": -0.5, **_ANTIALIASED},
}


def _register_resize(name: str, resize: Any, flags: int) -> None:
    """The `vec` overload takes sizes or a list of scales. The other takes sizes, and each scale."""

    def by_axis(x: Tensor, sizes: Any, *args: Any) -> Tensor:
        scales = args[flags:] if len(args[flags:]) == len(sizes) and all(args[flags:]) else None
        return resize(x, sizes, *args[:flags], scales)

    rule(getattr(aten, name).vec)(resize)
    rule(getattr(aten, name).default)(by_axis)


for _name, _attributes in _FILTERS.items():
    _register_resize(_name, partial(_filtered, _attributes), flags=1)
for _rank in 1, 2, 3:
    _register_resize(f"upsample_nearest{_rank}d", partial(_nearest, 0.0), flags=0)
    _register_resize(f"_upsample_nearest_exact{_rank}d", partial(_nearest, 0.5), flags=0)
