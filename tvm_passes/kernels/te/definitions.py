"""Global pools, norms and scale+shift as TE computes, right under any schedule or none.

Sizes may be symbolic. Sums are in float64, since a schedule that we do not choose may add terms
one after another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import te

from ..._tvm import Expr, dtype_of, tir
from ..specs import widened
from ..tir.floats import difference
from ..tir.functions import like, rounded
from .elements import Role, Run, as_float, compute, is_number, reduce_axes, sizes

_WIDE = "float64"
_LANES = 16
"""Running sums of a plane: enough to hide the latency of an add, and few to add up at the end."""


def _wide(value: Expr) -> Expr:
    return rounded(value, _WIDE)


def _elements(x: te.Tensor) -> Expr:
    return as_float(math.prod(sizes(x)[2:]), _WIDE)


def _per_plane(
    name: str, inputs: Sequence[te.Tensor], term: Callable[..., Expr], kind: str = "average"
) -> te.Tensor:
    """The sum over each plane of `term(n, c, *elements)`, or the maximum if those are integers.

    A plane is read as one row, in whole vectors, so that no loop has a ragged edge at any size.
    """
    images, channels, *plane = sizes(inputs[0])
    size, runs = math.prod(plane), [Run(x, _LANES, _LANES) for x in inputs]
    vector, lane = axes = reduce_axes((size + _LANES - 1) // _LANES, like(_LANES, size))

    def reduced(n: Expr, c: Expr) -> Expr:
        start, left = (n * channels + c) * size + vector * _LANES, size - vector * _LANES
        whole = term(n, c, *(x.inside(start, lane.var) for x in runs))
        last = term(n, c, *(x.group(start, lambda read: read(start, lane.var)) for x in runs))
        identity = tir.min_value(dtype_of(whole)) if kind == "max" else like(0, whole)
        last = tir.Select(as_float(lane.var, "float32") < as_float(left, "float32"), last, identity)
        reducer = te.max if kind == "max" else te.sum
        return reducer(tir.if_then_else(left >= _LANES, whole, last), axis=axes)

    return compute(name, [images, channels], reduced, Role.REDUCTION)


def _flipped(bits: Expr) -> Expr:
    """Turns the bits of floats into integers in the same order, and back."""
    limits = np.iinfo(dtype_of(bits))
    return bits ^ ((bits >> like(limits.bits - 1, bits)) & like(limits.max, bits))


def _plane_maxima(x: te.Tensor) -> Callable[[Expr, Expr], Expr]:
    """Floats are compared as integers, with NaN the largest. TVM's maximum of floats drops a NaN
    and starts above `-inf`, and its `rfactor` knows no reducer but its own."""
    if not (dtype := widened(str(x.dtype))).startswith("float"):
        return _per_plane("largest", [x], lambda n, c, value: value, "max")
    bits = dtype.replace("float", "int")

    def ordered(n: Expr, c: Expr, value: Expr) -> Expr:
        value = value.astype(dtype)
        number = _flipped(tir.reinterpret(bits, value))
        return tir.Select(is_number(value), number, tir.max_value(bits))

    largest = _per_plane("largest", [x], ordered, "max")
    return lambda n, c: tir.reinterpret(dtype, _flipped(largest(n, c)))


def _plane_means(x: te.Tensor) -> Callable[[Expr, Expr], Expr]:
    total = _per_plane("total", [x], lambda n, c, value: _wide(value))
    return lambda n, c: total(n, c) / _elements(x)


def global_pool(x: te.Tensor, kind: str, keepdims: bool) -> te.Tensor:
    value = _plane_maxima(x) if kind == "max" else _plane_means(x)
    shape = sizes(x)[:2] + [1] * (x.ndim - 2) * keepdims

    def result(n: Expr, c: Expr, *_: Expr) -> Expr:
        return rounded(value(n, c), str(x.dtype))

    return compute(f"global_{kind}_pool", shape, result, Role.RESULT)


def scale_shift(x: te.Tensor, scale: te.Tensor, shift: te.Tensor, axis: int) -> te.Tensor:
    dtype = max(widened(str(each.dtype)) for each in (x, scale, shift))

    def result(*at: Expr) -> Expr:
        a, b, c = (rounded(value, dtype) for value in (x(*at), scale(at[axis]), shift(at[axis])))
        return rounded(a * b + c, str(x.dtype))

    return compute("scale_shift", sizes(x), result, Role.RESULT)


def _written(
    name: str,
    x: te.Tensor,
    coefficients: Sequence[Callable[[Expr, Expr], Expr]],
    value: Callable[..., Expr],
) -> te.Tensor:
    """`value(at, *coefficients)`. Those are worked out once for each plane, and then rounded."""
    dtype, count = widened(str(x.dtype)), len(coefficients)

    def coefficient(n: Expr, c: Expr, which: Expr) -> Expr:
        chosen = coefficients[0](n, c)
        for k in range(1, count):
            chosen = tir.if_then_else(which.equal(k), coefficients[k](n, c), chosen)
        return chosen.astype(dtype)

    def result(*at: Expr) -> Expr:
        return value(at, *(table(*at[:2], k) for k in range(count))).astype(str(x.dtype))

    table = compute("coefficients", [*sizes(x)[:2], count], coefficient, Role.PLANE)
    return compute(name, sizes(x), result, Role.RESULT)


def instance_norm(
    x: te.Tensor, scale: te.Tensor | None, bias: te.Tensor | None, epsilon: float, stats_dtype: str
) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    """The result, and the mean and the inverse standard deviation, each `[N*C]`."""
    (images, channels, *_), dtype = sizes(x), widened(str(x.dtype))
    mean = compute("wide_mean", [images, channels], _plane_means(x), Role.PLANE)

    def offset(n: Expr, c: Expr, value: Expr) -> Expr:
        return _wide(value) - mean(n, c)

    squares = _per_plane("squares", [x], lambda *term: offset(*term) * offset(*term))
    # A sum of float64 has no digits to spare, so its error is measured and put right.
    errors = _per_plane("errors", [x], offset) if dtype == _WIDE else None

    def error(n: Expr, c: Expr) -> Expr:
        """What the mean lacks, once it is rounded to `dtype`."""
        if errors is not None:
            return errors(n, c) / _elements(x)
        return difference(mean(n, c), _wide(mean(n, c).astype(dtype)))

    def inv_std(n: Expr, c: Expr) -> Expr:
        variance = squares(n, c) / _elements(x)
        return like(1, variance) / tir.sqrt(variance + like(epsilon, variance))

    def gain(n: Expr, c: Expr) -> Expr:
        return inv_std(n, c) if scale is None else inv_std(n, c) * _wide(scale(c))

    def shift(n: Expr, c: Expr) -> Expr:
        return (0.0 if bias is None else _wide(bias(c))) - error(n, c) * gain(n, c)

    def result(at: Sequence[Expr], mean: Expr, gain: Expr, shift: Expr) -> Expr:
        return (x(*at).astype(dtype) - mean) * gain + shift

    def statistic(name: str, value: Callable[[Expr, Expr], Expr]) -> te.Tensor:
        size = [images * channels]
        return compute(
            name, size, lambda i: rounded(value(i // channels, i % channels), stats_dtype)
        )

    y = _written("instance_norm", x, [mean, gain, shift], result)
    return y, statistic("mean", mean), statistic("inv_std", inv_std)


def instance_norm_grad(
    x: te.Tensor, scale: te.Tensor, dy: te.Tensor, mean: te.Tensor, inv_std: te.Tensor
) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    """With `z = (x - mean) * inv_std`: `dx = scale * inv_std * (dy - E[dy] - z * E[dy * z])`.

    The mean that is given was rounded, so the sum of `x - mean` is taken too, to correct it.
    """
    (images, channels, *_), dtype = sizes(x), widened(str(x.dtype))

    def centre(n: Expr, c: Expr) -> Expr:
        return _wide(mean(n * channels + c).astype(dtype))

    def inverse(n: Expr, c: Expr) -> Expr:
        return _wide(inv_std(n * channels + c))

    def offset(n: Expr, c: Expr, value: Expr) -> Expr:
        return _wide(value) - centre(n, c)

    offsets = _per_plane("offsets", [x], offset)
    total = _per_plane("total", [dy], lambda n, c, value: _wide(value))
    products = _per_plane("products", [x, dy], lambda n, c, a, b: offset(n, c, a) * _wide(b))

    def error(n: Expr, c: Expr) -> Expr:
        return offsets(n, c) / _elements(x)

    def projection(n: Expr, c: Expr) -> Expr:
        """The sum of `dy * z`."""
        return (products(n, c) - error(n, c) * total(n, c)) * inverse(n, c)

    def slope(n: Expr, c: Expr) -> Expr:
        return projection(n, c) * inverse(n, c) / _elements(x)

    def level(n: Expr, c: Expr) -> Expr:
        return total(n, c) / _elements(x) - error(n, c) * slope(n, c)

    def gain(n: Expr, c: Expr) -> Expr:
        return _wide(scale(c)) * inverse(n, c)

    def result(at: Sequence[Expr], centre: Expr, level: Expr, slope: Expr, gain: Expr) -> Expr:
        return (dy(*at).astype(dtype) - level - (x(*at).astype(dtype) - centre) * slope) * gain

    def over_images(name: str, term: Callable[[Expr, Expr], Expr]) -> te.Tensor:
        (n,) = reduce_axes(images)
        wide = compute(f"wide_{name}", [channels], lambda c: te.sum(term(n, c), axis=n))
        return compute(name, [channels], lambda c: rounded(wide(c), str(scale.dtype)))

    dx = _written("dx", x, [centre, level, slope, gain], result)
    return dx, over_images("dscale", projection), over_images("dbias", total)
