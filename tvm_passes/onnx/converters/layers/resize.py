"""Resize and Upsample, axis by axis, from tables that are worked out at compile time.

TVM's own resize takes its scale from the two sizes, which is wrong wherever the model's scale
does not give a whole size, and it has no `axes`, antialiasing or aspect-ratio policy.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from tvm import relax

from .... import limits
from ....fold.affine import along
from ....relax.constants import to_relax
from ....relax.values import cast
from ...node import Node, const, take


@dataclass(frozen=True)
class _Axis:
    number: int
    size: int
    new_size: int
    scale: float
    roi: tuple[float, float]


def _between(a: _Axis, i: np.ndarray, start: float, end: float, alone: float) -> np.ndarray:
    if a.new_size == 1:
        return np.full(1, alone * (a.size - 1))
    return start * (a.size - 1) + i * (end - start) * (a.size - 1) / (a.new_size - 1)


def _half_pixel(a: _Axis, i: np.ndarray) -> np.ndarray:
    return (i + 0.5) / i.dtype.type(a.scale) - 0.5


_COORDINATES: dict[str, Callable[[_Axis, np.ndarray], np.ndarray]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda a, i: _half_pixel(a, i) + (a.size - a.new_size / a.scale) / 2,
    "pytorch_half_pixel": lambda a, i: _half_pixel(a, i) * (a.new_size > 1),
    "tf_half_pixel_for_nn": lambda a, i: (i + 0.5) / i.dtype.type(a.scale),
    "asymmetric": lambda a, i: i / i.dtype.type(a.scale),
    "align_corners": lambda a, i: _between(a, i, 0, 1, 0),
    "tf_crop_and_resize": lambda a, i: _between(a, i, *a.roi, sum(a.roi) / 2),
}
"""Where output element `i` lies in the input, in the dtype of `i`."""

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _axes(node: Node, is_cropped: bool) -> list[_Axis]:
    shape, old = node.shape(0), node.opset < 11
    numbers = [axis % len(shape) for axis in node.attribute("axes") or range(len(shape))]
    have = np.array([shape[axis] for axis in numbers])
    scales: Any = node.attribute("scales") or node.constant(1 if old else 2, "scales")
    sizes = node.constant(3, "sizes")
    given = [value for value in (scales, sizes) if value is not None]
    if len(given) != 1 or np.shape(given[0]) != have.shape or not np.min(given[0]) > 0:
        raise node.error(f"needs either scales or sizes: {len(have)} numbers above 0")
    policy = node.attribute("keep_aspect_ratio_policy", "stretch")
    if sizes is None:
        sizes = np.floor(np.float32(scales) * have.astype(np.float32))
    elif policy == "stretch":
        scales = sizes / have
    else:
        scales = np.full(len(have), (np.min if policy == "not_larger" else np.max)(sizes / have))
        sizes = np.floor(scales * have + 0.5)
    limits.check_shape(f"the output of {node}", map(int, sizes))
    rois = [(0.0, 1.0)] * len(have)
    if is_cropped and (roi := node.constant(1, "roi")) is not None:
        rois = [(float(start), float(end)) for start, end in roi.reshape(2, -1).T]
    columns = numbers, have.tolist(), map(int, sizes), np.ravel(scales).tolist(), rois
    rows = zip(*columns, strict=True)
    return [a for row in rows if (a := _Axis(*row)) != _Axis(a.number, a.size, a.size, 1, (0, 1))]


def _nearest(node: Node, x: relax.Expr, axis: _Axis, at: np.ndarray) -> relax.Expr:
    default = "round_prefer_floor" if node.opset >= 11 else "floor" if axis.scale > 1 else "ceil"
    rounding = node.choice("nearest_mode", default, *_ROUNDINGS)
    indices = _ROUNDINGS[rounding](at).clip(0, axis.size - 1).astype(np.int64)
    factor = axis.new_size // axis.size
    if np.array_equal(indices, np.repeat(np.arange(axis.size), factor)):
        return relax.op.repeat(x, factor, axis.number)
    return take(x, indices, axis.number)


def _filter(node: Node, axis: _Axis, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices that each output reads and their weights, both `[tap, output]`."""
    cubic, a = node.attribute("mode") == "cubic", node.attribute("cubic_coeff_a", -0.75)
    squeeze = min(axis.scale, 1) if node.attribute("antialias") else 1
    radius = math.ceil((2 if cubic else 1) / squeeze)
    indices = np.floor(at).astype(np.int64) + np.arange(1 - radius, radius + 1)[:, None]
    d = np.abs(indices - at.astype(np.float64)) * squeeze
    if cubic:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.select([d <= 1, d < 2], [near, far])
    else:
        weights = np.maximum(1 - d, 0)
    if node.attribute("exclude_outside"):
        weights *= (indices >= 0) & (indices < axis.size)
    totals = weights.sum(0)
    return indices.clip(0, axis.size - 1), weights / np.where(totals == 0, 1, totals)


def resize(node: Node) -> relax.Expr:
    default = "asymmetric" if node.opset < 11 else "half_pixel"
    coordinates = node.choice("coordinate_transformation_mode", default, *_COORDINATES)
    mode = node.choice("mode", "nearest", "linear", "cubic")
    own, rank, is_cropped = node.dtype(0), node.rank(0), coordinates == "tf_crop_and_resize"
    if mode != "nearest" and "float" not in own:
        raise node.error(f"cannot interpolate {own}")
    wide = own if mode == "nearest" or own == "float64" else "float32"
    # The nearest element is found in float32, so that ties fall as in other runtimes.
    places = "float32" if mode == "nearest" else wide
    y, outside = node.cast(0, wide), np.zeros((), bool)
    for axis in _axes(node, is_cropped):
        at = _COORDINATES[coordinates](axis, np.arange(axis.new_size, dtype=places))
        shape = along(axis.number, rank)
        if mode == "nearest":
            y = _nearest(node, y, axis, at)
        else:
            x, taps = node.builder.emit(y), zip(*_filter(node, axis, at), strict=True)
            terms = (take(x, i, axis.number) * const(w.reshape(shape), wide) for i, w in taps)
            y = reduce(relax.op.add, terms)
        if is_cropped:
            outside = outside | ((at < 0) | (at > axis.size - 1)).reshape(shape)
    if outside.any():
        fill = const(node.attribute("extrapolation_value", 0), wide)
        y = relax.op.where(to_relax(outside), fill, y)
    return cast(y, wide, own)
