"""FoldBatchNorm and LowerBatchNorm on Relay.

Dataflow patterns fold a BatchNorm into the layer before it, and lower those that are left. Between
the two, the planner makes the moves that no pattern can express: forward, or past other operators.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tvm
from tvm import relay
from tvm.relay import dataflow_pattern as dp

from ..collector import collector_paused
from ..errors import Error
from ..fold import graph as facts
from ..fold.plan import Options, Plan, Planner, plan
from ..fold.report import Record, Report, joined
from . import fold_results
from .graph import (
    Current,
    Expr,
    Graph,
    counterparts,
    edited,
    functions,
    operator,
    sizes,
    typed,
    with_functions,
)
from .lift import Lifted, batch_norm
from .rewrites import FoldIntoLayer, ItemOfTuple, LowerToScaleShift


@collector_paused()
def rewrite_batch_norms(module: tvm.IRModule, options: Options) -> tuple[tvm.IRModule, Report]:
    try:
        module = typed(module)
    except Error:
        _name_the_layer(module)
        raise
    changed, reports = {}, []
    for name, graph in functions(module):
        lifted = Lifted(graph)
        fold = FoldIntoLayer(lifted, planner := Planner(lifted.facts, options))
        function = dp.rewrite(fold, graph.function)
        reports.append((decided := planner.finish()).report)
        if decided.weights or decided.statistics or decided.removed or decided.lowered:
            changed[name] = _with_the_rest(function, lifted, fold, decided)
    return with_functions(module, changed), joined(*reports)


def kept_batch_norms(module: tvm.IRModule, reason: str) -> Report:
    """The report of a build that leaves them all alone."""
    calls = ((graph, x) for _, graph in functions(module) for x in graph.inputs)
    names = (graph.name(x) for graph, x in calls if operator(x) == "batch_norm")
    return Report(tuple(Record(name, "kept", reason=reason) for name in names))


def _name_the_layer(module: tvm.IRModule) -> None:
    """Types fail for a BatchNorm with a bad axis or length, and Relay does not say for which."""
    for _, graph in functions(module):
        for call in (expr for expr in graph.inputs if operator(expr) == "batch_norm"):
            with suppress(tvm.TVMError):
                ty = relay.transform.InferTypeLocal(call.args[0])
                x = facts.Node(facts.Value("", sizes(ty), ""), "input")
                plan(facts.Graph([x, batch_norm(graph, call, (x,))]), Options())


def _with_the_rest(
    function: relay.Function, lifted: Lifted, fold: FoldIntoLayer, decided: Plan
) -> relay.Function:
    """`function` is the one that was lifted, as `fold` has left it."""
    graph, calls = lifted.graph, lifted.calls
    now = counterparts(graph.function, function, fold.replaced)
    edits: dict[Expr, Callable[[Current], Expr]] = {}

    def edit(old: Expr, write: Callable[..., Expr], *args: Any) -> None:
        edits[now[old]] = lambda current: write(*args, lambda x: current(now[x]))

    for node, weights in decided.weights.items():
        # A layer that has absorbed more since is made again from its first weights, to round once.
        root, written = fold.folds.get(call := calls[node], (call, None))
        if weights is not written:
            edit(root, fold_results.layer, call, weights)
    for node in decided.bare:
        edit(calls[node], fold_results.bare_norm, calls[node])
    for node, statistics in decided.statistics.items():
        edit(calls[node], fold_results.batch_norm, calls[node], statistics)
    for call in (calls[node] for node in decided.removed if calls[node] in now):
        edit(call, fold_results.removed, graph, call)
    norms = {calls[node]: affine for node, affine in decided.lowered.items()}
    for call in [call for call in norms if operator(call) != "batch_norm"]:
        edit(call, fold_results.scale_shift, graph, call, norms.pop(call))

    current = edited(Graph(function, graph.module), edits)
    lower = LowerToScaleShift(graph, {current(now[x]): (x, each) for x, each in norms.items()})
    return dp.rewrite([lower, ItemOfTuple()], current(function))
