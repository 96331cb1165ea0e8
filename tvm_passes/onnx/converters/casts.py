"""Conversions between dtypes, and the tests that tell what kind of number a float is."""

from __future__ import annotations

import numpy as np
from tvm import relax

from ...relax.constants import to_relax
from ...relax.values import NARROW_FLOATS, cast
from ..node import Node, const

op = relax.op


def _is_plain(dtype: str) -> bool:
    kind = np.dtype(dtype)
    return dtype == "bfloat16" or (kind.kind in "biuf" and kind.isbuiltin == 1)


def readable(node: Node, i: int) -> tuple[relax.Expr, str]:
    """Input `i` and its dtype, with floats narrower than float32 made float32, which is exact."""
    x, own = node.input(i), node.dtype(i)
    if own.startswith("float8"):
        # TVM's own conversion is wrong for subnormals, NaN and the types with no negative zero.
        table = np.arange(256, dtype=np.uint8).view(own).astype(np.float32)
        codes = op.astype(op.memory.view(x, dtype="uint8"), "int32")
        return node.let(op.take(to_relax(table), codes, 0, "clip")), "float32"
    if not _is_plain(own):
        raise node.error(f"cannot read {own} that is not a constant")
    wide = "float32" if own in NARROW_FLOATS else own
    return node.let(cast(x, own, wide)), wide


def convert(node: Node) -> relax.Expr:
    to = node.dtype_attribute("to") or node.dtype(1)
    if to == node.dtype(0):
        return node.input(0)
    if not _is_plain(to):
        raise node.error(f"can make {to} only of a constant")
    x, own = readable(node, 0)
    if to == "bool":
        return op.logical_not(op.equal(x, const(0, own)))
    if "float" in own and "int" in to:
        # ONNX leaves a value that does not fit undefined. Here it wraps, or is 0 if it is huge.
        via = "uint64" if to == "uint64" else "int64" if np.iinfo(to).bits > 16 else "int32"
        fits = op.less_equal(op.abs(x), const(np.iinfo(via).max, own))
        return cast(op.astype(op.where(fits, x, const(0, own)), via), via, to)
    # Most CPUs, and TVM's software fallbacks, convert to 16-bit floats only from float32.
    via = "float32" if to in NARROW_FLOATS else own
    return cast(cast(x, own, via), via, to)


def is_nan(node: Node) -> relax.Expr:
    return op.isnan(readable(node, 0)[0])


def is_infinite(node: Node) -> relax.Expr:
    x, own = readable(node, 0)
    above, below = (
        op.equal(x, const(sign * np.inf if node.attribute(name, 1) else np.nan, own))
        for sign, name in ((1, "detect_positive"), (-1, "detect_negative"))
    )
    return op.logical_or(above, below)
