"""Relay's layouts as `Array`s. Relay states a shape as it is stored, and an `Array` does not."""

from __future__ import annotations

import re

import numpy as np

from ...kernels.backends import Backend
from ...kernels.specs import FLOATS, Array, Shape
from ...sizes import power_of_two
from ..graph import Expr, dtype, ints, sizes

_LAYOUT = re.compile(r"N(?:C(?P<spatial>D?H?W)(?:(?P<block>\d+)c)?|(?P<last>D?H?W)C)")


def stored_shape(expr: Expr) -> Shape:
    return ints(expr.checked_type.shape)


def is_static(expr: Expr, dtypes: tuple[str, ...] = FLOATS) -> bool:
    shape = sizes(expr.checked_type)
    return shape is not None and all(shape) and dtype(expr) in dtypes


def spatial_letters(rank: int) -> str:
    return "DHW"[-rank:]


def layout_of(array: Array) -> str:
    letters = spatial_letters(len(array.shape) - 2)
    return f"N{letters}C" if array.last else "NC" + letters + f"{array.block}c" * (array.block > 1)


def plain(expr: Expr) -> Array:
    return Array(stored_shape(expr), dtype(expr))


def channels_last(expr: Expr, backend: Backend) -> Array:
    """Read in the widest vectors that its channels fill."""
    images, *spatial, channels = stored_shape(expr)
    lanes = min(backend.block(dtype(expr)), power_of_two(channels))
    return Array((images, channels, *spatial), dtype(expr), lanes, last=True)


def laid_out(expr: Expr, layout: str, backend: Backend) -> Array | None:
    """None for a layout that no kernel reads."""
    shape, found = stored_shape(expr), _LAYOUT.fullmatch(layout)
    if not found or found["last"]:
        return channels_last(expr, backend) if found else None
    if not found["block"]:
        return plain(expr)
    channels_first = (shape[0], shape[1] * shape[-1], *shape[2:-1])
    return Array(channels_first, dtype(expr), shape[-1]) if shape[-1] > 1 else None


def logical_axis(array: Array, stored_axis: int) -> int:
    """The inverse of `Array.stored_axis`, for an array that is plain or channels-last."""
    rank = len(array.shape)
    return [array.stored_axis(axis) for axis in range(rank)].index(stored_axis % rank)


def logical_values(values: np.ndarray, array: Array) -> np.ndarray:
    """A constant that Relay stores as `array`, in that one's logical shape."""
    stored = values.reshape(array.stored_shape)
    if array.is_plain:
        return stored
    return np.moveaxis(stored, -1, 1 if array.last else 2).reshape(array.shape)


def broadcast(stored: Shape, dtype: str, like: Array) -> Array | None:
    """An operand beside a tensor that is stored as `like`, if a kernel can read it so."""
    shape = (1,) * (len(like.stored_shape) - len(stored)) + stored
    if like.last:
        lanes = like.block if shape[-1] > 1 else 1
        return Array((shape[0], shape[-1], *shape[1:-1]), dtype, lanes, last=True)
    if like.block == 1:
        return Array(shape, dtype)
    if (channels := shape[1] * shape[-1]) not in (1, like.shape[1]):
        return None
    return Array((shape[0], channels, *shape[2:-1]), dtype, shape[-1])
