"""Keep TVM from miscompiling an index that divides a sum with a constant in it.

As it flattens buffers, TVM simplifies each index as an iterator map, and there it can lose or
misplace the constant: `(i // 2 % 18 + 3) // 2` becomes `(i + 2) % 36 // 4 + 1`. A pad before an
upsampling, in a fused loop, is enough. It leaves alone an index that it cannot parse.
"""

from __future__ import annotations

from ..._tvm import Expr, PrimFunc, dtype_of, opaque, tir
from ..._tvm.nodes import contains, map_nodes


def with_safe_divisions(func: PrimFunc) -> PrimFunc:
    return map_nodes(func, (tir.FloorDiv, tir.FloorMod), _guarded)


def _is_offset(node: Expr) -> bool:
    return isinstance(node.a, tir.IntImm) or isinstance(node.b, tir.IntImm)


def _guarded(division: Expr) -> Expr:
    dtype = dtype_of(division)
    if not dtype.startswith("int") or not contains(division.a, (tir.Add, tir.Sub), _is_offset):
        return division
    return type(division)(opaque(division.a), division.b)
