"""Questions about one Relax value, and the names of the operators that come in families."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tvm
from tvm import relax

from ..kernels.specs.array import FLOATS
from ..sizes import size_in_bytes

CONVS = ("conv1d", "conv2d", "conv3d")
TRANSPOSED_CONVS = tuple(f"{conv}_transpose" for conv in CONVS)
MAX_POOLS = ("max_pool1d", "max_pool2d", "max_pool3d")
AVERAGE_POOLS = ("avg_pool1d", "avg_pool2d", "avg_pool3d")
ADAPTIVE_POOLS = tuple(f"adaptive_{pool}" for pool in AVERAGE_POOLS)
NARROW_FLOATS = ("float16", "bfloat16")
RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten", "batch_flatten")
PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
"""Relax's name for each mode of ONNX, whose names the kernels use."""


def static_shape(ty: Any) -> tuple[int, ...] | None:
    if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
        return None
    sizes = list(ty.shape.values)
    return ints(sizes) if all(isinstance(n, tvm.tirx.IntImm) for n in sizes) else None


def shape(expr: relax.Expr) -> tuple[int, ...]:
    """The shape of a tensor that is known to have a static one."""
    return ints(expr.ty.shape.values)


def dtype(expr: relax.Expr) -> str:
    return str(expr.ty.dtype)


def is_static(expr: relax.Expr, dtypes: Sequence[str] = FLOATS) -> bool:
    """Whether kernels can be built for `expr`: a static shape, not empty, of one of `dtypes`."""
    sizes = static_shape(expr.ty)
    return sizes is not None and 0 not in sizes and dtype(expr) in dtypes


def ints(values: Iterable[Any]) -> tuple[int, ...]:
    return tuple(int(value) for value in values)


def is_plane(axes: Iterable[Any] | None, x: relax.Expr) -> bool:
    """Whether `axes` are all those of `x` after the batch and the channels."""
    rank = x.ty.ndim
    return rank > 2 and sorted(axis % rank for axis in ints(axes or ())) == list(range(2, rank))


def plane_letters(rank: int) -> str:
    """How Relax layouts name the axes of a plane."""
    return "DHW"[-rank:]


def cast(expr: relax.Expr, have: str, want: str) -> relax.Expr:
    return expr if have == want else relax.op.astype(expr, want)


def nbytes(tensor: relax.Expr) -> int:
    return size_in_bytes(shape(tensor), dtype(tensor))
