"""Questions about one Relax value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tvm
from tvm import relax

from ..kernels.specs import FLOATS
from ..sizes import size_in_bytes

NARROW_FLOATS = ("float16", "bfloat16")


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


def are_spatial(axes: Iterable[Any] | None, x: relax.Expr) -> bool:
    """Whether `axes` are all those of `x` after the batch and the channels."""
    rank = x.ty.ndim
    return rank > 2 and sorted(axis % rank for axis in ints(axes or ())) == list(range(2, rank))


def spatial_letters(rank: int) -> str:
    """How Relax layouts name the spatial axes."""
    return "DHW"[-rank:]


def cast(expr: relax.Expr, have: str, want: str) -> relax.Expr:
    return expr if have == want else relax.op.astype(expr, want)


def nbytes(tensor: relax.Expr) -> int:
    return size_in_bytes(shape(tensor), dtype(tensor))
