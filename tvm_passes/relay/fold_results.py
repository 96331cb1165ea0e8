"""The Relay expressions for what `fold/` decides. Each takes a call of the original function."""

from __future__ import annotations

import numpy as np
from tvm import relay

from ..fold.affine import Affine, along
from ..fold.statistics import Statistics
from ..fold.weights import Weights
from .graph import Current, Expr, Graph, dtype, ints, operator, to_relay


def _named_as(original: relay.Call, call: relay.Call) -> relay.Call:
    return relay.Call(call.op, call.args, call.attrs, None, original.span)


def _norm(call: relay.Call, x: Expr, gamma: Expr, beta: Expr, applies_them: bool) -> Expr:
    a, norm = call.attrs, getattr(relay.nn, operator(call))
    groups = [a.num_groups] if operator(call) == "group_norm" else []
    flags = {"center": applies_them, "scale": applies_them}
    return _named_as(call, norm(x, gamma, beta, *groups, a.axis, a.epsilon, **flags))


def bare_norm(call: relay.Call, current: Current) -> Expr:
    """The norm with no scale and no shift."""
    x, gamma, _ = call.args
    ones = np.ones(ints(gamma.checked_type.shape), dtype(gamma))
    return _norm(call, current(x), to_relay(ones), to_relay(np.zeros_like(ones)), False)


def layer(call: relay.Call, weights: Weights, current: Current) -> Expr:
    a, x, kernel = call.attrs, current(call.args[0]), to_relay(weights.kernel)
    if weights.is_norm:
        return _norm(call, x, kernel, to_relay(weights.bias_vector), True)
    y = relay.Call(call.op, [x, kernel], a, None, call.span)
    if weights.bias is None:
        return y
    if weights.has_vector_bias:
        # Vendors' code generators look for this spelling.
        return relay.nn.bias_add(y, to_relay(weights.bias_vector), weights.out_layout.index("C"))
    return relay.add(y, to_relay(weights.bias))


def batch_norm(call: relay.Call, statistics: Statistics, current: Current) -> Expr:
    a, parts = call.attrs, map(to_relay, statistics.parts)
    norm = relay.nn.batch_norm(current(call.args[0]), *parts, a.axis, a.epsilon)
    return _named_as(call, norm.astuple())


def _data(graph: Graph, call: relay.Call) -> Expr:
    is_second = operator(call) != "batch_norm" and graph.is_fixed(call.args[0])
    return call.args[int(is_second)]


def _in_place_of(call: relay.Call, y: Expr, current: Current) -> Expr:
    """At inference a BatchNorm's other two results are its statistics, unchanged."""
    if operator(call) != "batch_norm":
        return y
    return relay.Tuple([y, current(call.args[3]), current(call.args[4])])


def removed(graph: Graph, call: relay.Call, current: Current) -> Expr:
    return _in_place_of(call, current(_data(graph, call)), current)


def _cast(x: Expr, have: str, want: str) -> Expr:
    return x if have == want else relay.cast(x, want)


def scale_shift(graph: Graph, call: relay.Call, affine: Affine | None, current: Current) -> Expr:
    """One multiply and one add."""
    x, a = _data(graph, call), call.attrs
    if affine is None:
        wide, rank = "float64" if dtype(x) == "float64" else "float32", len(x.checked_type.shape)
        gamma, beta, mean, variance = (
            _cast(relay.reshape(current(arg), along(a.axis % rank, rank)), dtype(arg), wide)
            for arg in list(call.args)[1:]
        )
        deviation = relay.sqrt(variance + relay.const(a.epsilon, wide))
        scale = (gamma if a.scale else relay.const(1, wide)) / deviation
        shift = (beta if a.center else relay.const(0, wide)) - scale * mean
    else:
        wide = affine.working_dtype(dtype(x))
        scale, shift = (to_relay(part.astype(wide)) for part in (affine.scale, affine.shift))
    y = _named_as(call, _cast(current(x), dtype(x), wide) * scale) + shift
    return _in_place_of(call, _cast(y, wide, dtype(x)), current)
