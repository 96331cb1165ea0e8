"""FoldBatchNorm and LowerBatchNorm on Relax: lift, plan, and write the plan back."""

from __future__ import annotations

import numpy as np
import tvm
from tvm import relax

from ..collector import collector_paused
from ..errors import Error
from ..fold.affine import Affine, along
from ..fold.graph import BatchNorm, Node
from ..fold.plan import Options, Plan, plan
from ..fold.report import Report, joined
from ..fold.statistics import Statistics
from ..fold.weights import Weights
from .constants import to_relax
from .graph import functions, tidied, with_values
from .lift import Lifted, Site
from .values import cast, dtype, ints, shape


@collector_paused()
def rewrite_batch_norms(module: tvm.IRModule, options: Options) -> tuple[tvm.IRModule, Report]:
    changed, reports = {}, []
    for name, graph in functions(module):
        lifted = Lifted(graph)
        decided = plan(lifted.facts, options)
        reports.append(decided.report)
        if new := _apply(lifted.sites, decided):
            changed[name] = with_values(graph.function, new)
    return tidied(module, changed), joined(*reports)


def _apply(sites: dict[Node, Site], decided: Plan) -> dict[relax.Var, relax.Expr]:
    new = {}

    def replace(node: Node, y: relax.Expr) -> None:
        site = sites[node]
        if not isinstance(node, BatchNorm):
            new[site.var] = y
            return
        if site.result is not None:
            new[site.result] = y
        # At inference the other two results are the statistics, unchanged.
        x, _, _, *statistics = site.call.args
        new[site.var] = relax.Tuple([y if site.result is None else x, *statistics])

    for node, weights in decided.weights.items():
        new[sites[node].var] = _layer(sites[node], weights)
    for node in decided.bare:
        new[sites[node].var] = _bare_norm(sites[node])
    for node, statistics in decided.statistics.items():
        new[sites[node].var] = _batch_norm(sites[node], statistics)
    for node in decided.removed:
        replace(node, sites[node].data)
    for node, affine in decided.lowered.items():
        replace(node, _scale_shift(sites[node], affine))
    return new


def _layer(site: Site, weights: Weights) -> relax.Expr:
    call, kernel = site.call, to_relax(weights.kernel)
    # An RMS norm has no beta, so its bias is added as a convolution's is.
    if weights.is_norm and call.name != "rms_norm":
        return _norm(site, kernel, to_relax(weights.bias_vector), True)
    # Inferring a convolution's type again would take most of the pass's time.
    y = relax.Call(call.op, [site.data, kernel], call.attrs, ret_ty=call.ty)
    return y if weights.bias is None else relax.op.add(y, to_relax(weights.bias))


def _norm(site: Site, gamma: relax.Expr, beta: relax.Expr, applies_them: bool) -> relax.Expr:
    name, a = site.call.name, site.call.attrs
    groups = [a.num_groups] if name == "group_norm" else []
    channels = [] if name == "layer_norm" else [a.channel_axis]
    settings = *groups, *channels, ints(a.axes), a.epsilon
    norm = getattr(relax.op.nn, name)
    return norm(site.data, gamma, beta, *settings, center=applies_them, scale=applies_them)


def _bare_norm(site: Site) -> relax.Expr:
    """The norm with no scale and no shift."""
    call, a = site.call, site.call.attrs
    ones = np.ones(shape(call.args[1]), dtype(call.args[1]))
    if call.name == "rms_norm":
        return relax.op.nn.rms_norm(site.data, to_relax(ones), ints(a.axes), a.epsilon)
    return _norm(site, to_relax(ones), to_relax(np.zeros_like(ones)), False)


def _batch_norm(site: Site, statistics: Statistics) -> relax.Expr:
    a, parts = site.call.attrs, map(to_relax, statistics.parts)
    return relax.op.nn.batch_norm(
        site.call.args[0], *parts, a.axis, a.epsilon, momentum=a.momentum, training=False
    )


def _scale_shift(site: Site, affine: Affine | None) -> relax.Expr:
    """One multiply and one add."""
    x, call = site.data, site.call
    if affine is None:
        wide = "float64" if "float64" in (dtype(x), dtype(call.args[0])) else "float32"
        scale, shift = _at_run_time(site, wide)
    else:
        wide = affine.working_dtype(dtype(x))
        scale, shift = (to_relax(part.astype(wide)) for part in (affine.scale, affine.shift))
    y = relax.op.add(relax.op.multiply(cast(x, dtype(x), wide), scale), shift)
    return cast(y, wide, dtype(x))


def _at_run_time(site: Site, wide: str) -> tuple[relax.Expr, relax.Expr]:
    a, rank = site.call.attrs, site.data.ty.ndim
    if rank < 0:
        raise Error(f"BatchNorm {site.var.name!r} has an input of unknown rank")
    sizes = along(int(a.axis) % rank, rank)
    gamma, beta, mean, variance = (
        cast(relax.op.reshape(arg, sizes), dtype(arg), wide) for arg in site.call.args[1:]
    )
    deviation = relax.op.sqrt(relax.op.add(variance, relax.const(a.epsilon, wide)))
    scale = relax.op.divide(gamma if a.scale else relax.const(1, wide), deviation)
    origin = beta if a.center else relax.const(0, wide)
    return scale, relax.op.subtract(origin, relax.op.multiply(scale, mean))
