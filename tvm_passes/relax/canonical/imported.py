"""Operators as TVM's own ONNX importer spells them, turned back into one call each.

That importer legalises pads and clips as it goes. Such a call is recognised by building the
function that the importer would have built and comparing the two, so a match is never a guess.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import tvm_ffi
from tvm import relax, te, topi

from ..constants import to_relax
from ..graph import Graph
from ..values import are_spatial, dtype, is_static, shape

_PADS = {
    "pad": ("constant", partial(topi.nn.pad, pad_value=0.0)),
    "mirror_pad": ("reflect", partial(topi.nn.mirror_pad, mode="REFLECT")),
    "replicate_pad": ("replicate", topi.nn.replicate_pad),
    "circular_pad": ("circular", topi.nn.circular_pad),
}
_BOUNDS = {"maximum": topi.maximum, "minimum": topi.minimum}


def _legalized(graph: Graph, var: relax.Var) -> tuple[str, list[relax.Expr]]:
    """The name, less its number, and the arguments of the TIR function that `var` calls."""
    call = graph.call(var, "call_tir")
    if not call or not is_static(var) or not all(is_static(arg) for arg in call.args[1].fields):
        return "", []
    return call.args[0].name_hint.rstrip("0123456789"), list(call.args[1].fields)


def _computes(graph: Graph, var: relax.Var, compute: Callable[..., te.Tensor]) -> bool:
    name, args = graph.values[var].args[:2]
    builder = relax.BlockBuilder()
    rebuilt = builder.call_te(compute, *args.fields, primfunc_name_hint="rebuilt")
    return bool(tvm_ffi.structural_equal(builder.get()[rebuilt.args[0]], graph.module[name]))


def legalized_pad(graph: Graph, var: relax.Var) -> relax.Expr | None:
    name, args = _legalized(graph, var)
    if name not in _PADS or len(args) != 1 or args[0].ty.ndim != var.ty.ndim:
        return None
    mode, pad = _PADS[name]
    growth = [want - have for have, want in zip(shape(args[0]), shape(var), strict=True)]
    before, after = [n // 2 for n in growth], [n - n // 2 for n in growth]
    if not _computes(graph, var, lambda x: pad(x, before, after)):
        return None
    widths = [n for pair in zip(before, after, strict=True) for n in pair]
    return relax.op.nn.pad(args[0], widths, mode)


def legalized_clip(graph: Graph, var: relax.Var) -> relax.Expr | None:
    name, args = _legalized(graph, var)
    if name not in _BOUNDS or len(args) != 2 or not _computes(graph, var, _BOUNDS[name]):
        return None
    return getattr(relax.op, name)(*args)


def spelled_instance_norm(graph: Graph, var: relax.Var) -> relax.Expr | None:
    """`(x - mean(x)) / sqrt(variance(x) + epsilon)`. Its scale and bias follow as an epilogue."""
    if not (divide := graph.call(var, "divide")) or not is_static(var) or var.ty.ndim < 3:
        return None
    centred, root = graph.call(divide.args[0], "subtract"), graph.call(divide.args[1], "sqrt")
    if not centred or not root or not (add := graph.call(root.args[0], "add")):
        return None
    x, epsilon, spatial = centred.args[0], graph.constant(add.args[1]), list(range(2, var.ty.ndim))
    for statistic in graph.call(centred.args[1], "mean"), graph.call(add.args[0], "variance"):
        if not statistic or not statistic.args[0].same_as(x) or not statistic.attrs.keepdims:
            return None
        if not are_spatial(statistic.attrs.axis, x):
            return None
    if epsilon is None or epsilon.size != 1 or shape(x) != shape(var):
        return None
    ones = np.ones(shape(x)[1], dtype(x))
    return relax.op.nn.instance_norm(
        x, to_relax(ones), to_relax(0 * ones), 1, spatial, epsilon.item()
    )
