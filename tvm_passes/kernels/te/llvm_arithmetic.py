"""Make the arithmetic of TVM's own operators vectorise, and treat NaN and infinity as ours do."""

from __future__ import annotations

from ..._tvm import BlockNode, Call, Expr, PrimFunc, dtype_of, map_nodes, operator, tir
from ..tir import functions as fn
from .stages import from_infinity

_POLYNOMIALS = {"exp": fn.exp, "erf": fn.erf, "tanh": fn.tanh, "sigmoid": fn.sigmoid}
_SCALAR_ONLY = ("sinh", "cosh")
"""TVM fails to compile a vector of these. A library function it calls once for each lane."""


def with_our_arithmetic(func: PrimFunc) -> PrimFunc:
    """For a function that is already scheduled: the schedule knows only TVM's own maximum."""
    func = map_nodes(map_nodes(func, Call, _vectorisable), BlockNode, from_infinity)
    return map_nodes(func, (tir.Max, tir.Min), _keeping_nan)


def _vectorisable(call: Expr) -> Expr:
    name = operator(call)
    if name in _SCALAR_ONLY:
        wide = call.args[0].astype("float64")
        return tir.call_pure_extern("float64", name, wide).astype(dtype_of(call))
    if name in _POLYNOMIALS and dtype_of(call) == "float32":
        return _POLYNOMIALS[name](*call.args)
    return call


def _keeping_nan(node: Expr) -> Expr:
    """TVM's own maximum keeps or drops a NaN by which side it is on."""
    if dtype_of(node) not in ("float32", "float64"):
        return node
    intrinsic = "llvm.maximum" if isinstance(node, tir.Max) else "llvm.minimum"
    return tir.call_llvm_pure_intrin(dtype_of(node), intrinsic, node.a, node.b)
