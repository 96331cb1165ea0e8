"""FoldBatchNorm and LowerBatchNorm on Relax: lift, plan, and write the plan back."""

from __future__ import annotations

import numpy as np
import tvm
from tvm import relax

from ..fold.affine import Affine
from ..fold.graph import BatchNorm, Linear
from ..fold.plan import Plan, plan
from ..fold.report import Report, joined
from .constants import to_relax
from .graph import functions, tidied, with_values
from .lift import Lifted
from .values import along, cast, dtype


def rewrite_batch_norms(
    module: tvm.IRModule, *, fold: bool, lower: bool, zero_variance: str
) -> tuple[tvm.IRModule, Report]:
    changed, reports = {}, []
    for name, graph in functions(module):
        lifted = Lifted(graph)
        decided = plan(lifted.nodes, fold=fold, lower=lower, zero_variance=zero_variance)
        reports.append(decided.report)
        if new := _apply(lifted, decided):
            changed[name] = with_values(graph.function, new)
    return tidied(module, changed), joined(*reports)


def _apply(lifted: Lifted, decided: Plan) -> dict[relax.Var, relax.Expr]:
    values, new = lifted.graph.values, {}
    for var, node in lifted.nodes.items():
        if isinstance(node, Linear) and var in decided.weights:
            weights, call, result = decided.weights[var], values[var], lifted.linears[var].result
            layer = relax.Call(call.op, [call.args[0], to_relax(weights.kernel)], call.attrs)
            bias = weights.bias.reshape(along(node.axis, result.ty.ndim))
            new[var] = layer
            new[result] = relax.op.add(layer if result is var else var, to_relax(bias))
        elif isinstance(node, BatchNorm) and (var in decided.removed or var in decided.lowered):
            site, call = lifted.norms[var], values[var]
            y = site.data
            if var in decided.lowered:
                y = _scale_shift(site.data, node, call, decided.lowered[var])
            if site.result is not None:
                new[site.result] = y
            # At inference the other two results are the statistics, unchanged.
            new[var] = relax.Tuple([y if site.result is None else call.args[0], *call.args[3:]])
    return new


def _scale_shift(
    x: relax.Expr, node: BatchNorm, call: relax.Call, affine: Affine | None
) -> relax.Expr:
    """One multiply and one add, in float32 at least: a float16 layer's scale can overflow it."""
    wide = "float64" if "float64" in (dtype(x), dtype(call.args[0])) else "float32"
    sizes = along(node.axis, x.ty.ndim)
    if affine is None:
        gamma, beta, mean, variance = (
            cast(relax.op.reshape(arg, sizes), dtype(arg), wide) for arg in call.args[1:]
        )
        deviation = relax.op.sqrt(relax.op.add(variance, relax.const(call.attrs.epsilon, wide)))
        scale = relax.op.divide(gamma if call.attrs.scale else relax.const(1, wide), deviation)
        origin = beta if call.attrs.center else relax.const(0, wide)
        shift = relax.op.subtract(origin, relax.op.multiply(scale, mean))
    else:
        if max(np.abs(affine.scale).max(), np.abs(affine.shift).max()) > np.finfo(wide).max:
            wide = "float64"
        scale, shift = (
            to_relax(v.astype(wide).reshape(sizes)) for v in (affine.scale, affine.shift)
        )
    y = relax.op.add(relax.op.multiply(cast(x, dtype(x), wide), scale), shift)
    return cast(y, wide, dtype(x))
