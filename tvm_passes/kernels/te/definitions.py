"""Each pool and norm as a plain TE compute on plain tensors, right under any schedule or none.

Sums are in float64, since a schedule that we do not choose may add terms one after another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te

from ..._tvm import Expr, index, tir
from ..specs import Axis, widened
from ..tir import functions as fn
from ..tir.functions import rounded
from ..tir.indexing import divisor, nearest_input, ravel, unravel

_WIDE = "float64"


def _wide(value: Expr) -> Expr:
    return rounded(value, _WIDE)


def _compute(name: str, shape: Sequence[Expr], value: Callable[..., Expr]) -> te.Tensor:
    return te.compute(list(shape), lambda *i: value(*i), name=name)


def reduce_axes(*extents: int) -> list[Expr]:
    return [te.reduce_axis((index(0), index(n)), f"k{i}") for i, n in enumerate(extents)]


def _reducer(kind: str, x: te.Tensor) -> tuple[Any, Callable[[Expr], Expr], Expr]:
    """How to reduce `x`, what to reduce for an element, and what for one that is missing."""
    dtype = widened(str(x.dtype)) if kind == "max" else _WIDE
    combine, identity = fn.reduction(kind, dtype)
    reducer = tir.comm_reducer(lambda a, b: combine(a, b), lambda _: tir.const(identity, dtype))
    return reducer, lambda element: rounded(element, dtype), tir.const(identity, dtype)


def _spatial_axes(x: te.Tensor) -> list[Expr]:
    return [te.reduce_axis((0, n), f"k{i}") for i, n in enumerate(list(x.shape)[2:])]


def _elements(x: te.Tensor) -> Expr:
    return math.prod((n.astype(_WIDE) for n in list(x.shape)[2:]), start=tir.const(1, _WIDE))


def _per_plane(name: str, x: te.Tensor, term: Callable[..., Expr]) -> te.Tensor:
    k = _spatial_axes(x)
    return _compute(name, list(x.shape)[:2], lambda n, c: te.sum(term(n, c, *k), axis=k))


def global_pool(x: te.Tensor, kind: str, keepdims: bool) -> te.Tensor:
    (reducer, term, _), k, shape = _reducer(kind, x), _spatial_axes(x), list(x.shape)[:2]
    total = _compute("total", shape, lambda n, c: reducer(term(x(n, c, *k)), k))

    def result(n: Expr, c: Expr, *_: Expr) -> Expr:
        return rounded(total(n, c) if kind == "max" else total(n, c) / _elements(x), str(x.dtype))

    return _compute(f"global_{kind}_pool", shape + [1] * len(k) * keepdims, result)


def _window(
    axes: Sequence[Axis], position: Sequence[Expr], taps: Sequence[Expr]
) -> tuple[list[Expr], Expr]:
    """An element that exists, and whether the taps read it and not padding."""
    each = list(zip(axes, position, taps, strict=True))
    conditions = [condition for axis, i, k in each for condition in axis.conditions(i, k)]
    return [nearest_input(axis, i, k) for axis, i, k in each], tir.all(tir.const(True), *conditions)


def _pooled_shape(x: te.Tensor, axes: Sequence[Axis]) -> list[Expr]:
    return [index(int(n)) for n in (*list(x.shape)[:2], *(axis.output for axis in axes))]


def pool(x: te.Tensor, kind: str, axes: Sequence[Axis], count_pads: bool) -> te.Tensor:
    (reducer, term, missing), taps = _reducer(kind, x), reduce_axes(*(a.taps for a in axes))

    def reduce(n: Expr, c: Expr, *position: Expr) -> Expr:
        element, is_inside = _window(axes, position, taps)
        return reducer(tir.Select(is_inside, term(x(n, c, *element)), missing), taps)

    def result(*at: Expr) -> Expr:
        count = math.prod(divisor(a, i, count_pads) for a, i in zip(axes, at[2:], strict=True))
        return rounded(total(*at) if kind == "max" else total(*at) / _wide(count), str(x.dtype))

    total = _compute("total", _pooled_shape(x, axes), reduce)
    return _compute(f"{kind}_pool", _pooled_shape(x, axes), result)


def pool_indices(x: te.Tensor, y: te.Tensor, axes: Sequence[Axis], transposed: bool) -> te.Tensor:
    """ONNX's `Indices`: the first element of each window that holds its maximum, `y`."""
    taps, sizes = reduce_axes(*(axis.taps for axis in axes)), [axis.size for axis in axes]
    shape, dtype = _pooled_shape(x, axes), widened(str(x.dtype))

    def first(n: Expr, c: Expr, *position: Expr) -> Expr:
        element, is_inside = _window(axes, position, taps)
        value = x(n, c, *element).astype(dtype)
        is_hit = value.equal(y(n, c, *position).astype(dtype))
        is_hit = tir.any(is_hit, tir.isnan(value)) if dtype.startswith("float") else is_hit
        last = index(math.prod(sizes) - 1)
        place = tir.Select(tir.all(is_inside, is_hit), ravel(element, sizes), last)
        return te.min(place, axis=taps)

    def result(n: Expr, c: Expr, *position: Expr) -> Expr:
        within = found(n, c, *position)
        within = ravel(unravel(within, sizes)[::-1], sizes[::-1]) if transposed else within
        return (n * shape[1] + c) * math.prod(sizes) + within

    found = _compute("first", shape, first)
    return _compute("indices", shape, result)


def scale_shift(x: te.Tensor, scale: te.Tensor, shift: te.Tensor, axis: int) -> te.Tensor:
    dtype = max(widened(str(each.dtype)) for each in (x, scale, shift))

    def result(*at: Expr) -> Expr:
        a, b, c = (rounded(value, dtype) for value in (x(*at), scale(at[axis]), shift(at[axis])))
        return rounded(a * b + c, str(x.dtype))

    return _compute("scale_shift", x.shape, result)


def instance_norm(
    x: te.Tensor, scale: te.Tensor, bias: te.Tensor, epsilon: float, stats_dtype: str
) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    """The result, and the mean and the inverse standard deviation, each `[N*C]`."""
    (images, channels, *_), elements = list(x.shape), _elements(x)
    total = _per_plane("total", x, lambda *at: _wide(x(*at)))

    def offset(*at: Expr) -> Expr:
        return _wide(x(*at)) - total(*at[:2]) / elements

    squares = _per_plane("squares", x, lambda *at: offset(*at) * offset(*at))
    one, tiny = tir.const(1, _WIDE), tir.const(epsilon, _WIDE)
    inv_std = _compute(
        "wide_inv_std", squares.shape, lambda *at: one / tir.sqrt(squares(*at) / elements + tiny)
    )

    def result(*at: Expr) -> Expr:
        value = offset(*at) * inv_std(*at[:2]) * _wide(scale(at[1])) + _wide(bias(at[1]))
        return rounded(value, str(x.dtype))

    def statistic(name: str, value: Callable[[Expr, Expr], Expr]) -> te.Tensor:
        size = [images * channels]
        return _compute(
            name, size, lambda i: rounded(value(i // channels, i % channels), stats_dtype)
        )

    mean = statistic("mean", lambda n, c: total(n, c) / elements)
    return _compute("instance_norm", x.shape, result), mean, statistic("inv_std", inv_std)


def instance_norm_grad(
    x: te.Tensor, scale: te.Tensor, dy: te.Tensor, mean: te.Tensor, inv_std: te.Tensor
) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    """The mean that is given was rounded, so it is corrected first."""
    (images, channels, *_), elements = list(x.shape), _elements(x)

    def offset(n: Expr, c: Expr, *position: Expr) -> Expr:
        return _wide(x(n, c, *position)) - _wide(mean(n * channels + c))

    def normalized(*at: Expr) -> Expr:
        return (offset(*at) - error(*at[:2]) / elements) * _wide(inv_std(at[0] * channels + at[1]))

    error = _per_plane("error", x, offset)
    level = _per_plane("level", x, lambda *at: _wide(dy(*at)))
    slope = _per_plane("slope", x, lambda *at: _wide(dy(*at)) * normalized(*at))

    def dx(*at: Expr) -> Expr:
        n, c = at[:2]
        value = _wide(dy(*at)) - (level(n, c) + normalized(*at) * slope(n, c)) / elements
        return rounded(value * _wide(scale(c)) * _wide(inv_std(n * channels + c)), str(x.dtype))

    def over_images(name: str, sums: te.Tensor) -> te.Tensor:
        n = te.reduce_axis((0, images), "n")
        total = _compute(f"wide_{name}", [channels], lambda c: te.sum(sums(n, c), axis=n))
        return _compute(name, [channels], lambda c: rounded(total(c), str(scale.dtype)))

    return _compute("dx", x.shape, dx), over_images("dscale", slope), over_images("dbias", level)
