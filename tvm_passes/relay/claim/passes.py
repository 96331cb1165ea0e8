"""The edits that put our kernels into a build, each just before one of Relay's passes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import tvm
from tvm import relay

from ...collector import collector_paused
from ...fusion.graph import Anchor, Node
from ...fusion.plan import plan
from ...kernels.backends import Backend
from ...kernels.specs import InstanceNorm
from ..graph import (
    Current,
    Edits,
    Expr,
    Graph,
    functions,
    operator,
    rewritten,
    to_relay,
    typed,
    with_functions,
)
from ..lift import POOLS
from . import layers, operators, symbolic
from .choice import Choice
from .read import NORMS, Reader, norm
from .rows import ROW_OPERATORS
from .write import Writer


def claim_norms(module: tvm.IRModule, backend: Backend) -> tvm.IRModule:
    """Before `SimplifyInference`, which would take them apart. `claim_all` plans them later."""

    def write(call: relay.Call, anchor: Anchor, current: Current) -> Expr:
        assert isinstance(anchor.spec, InstanceNorm)
        given = (current(x.origin) if isinstance(x, Node) else to_relay(x) for x in anchor.vectors)
        args = [current(call.args[0]), *given]
        return operators.unplanned_norm(anchor.spec, backend, args, call.span)

    def rewrite(graph: Graph) -> relay.Function | None:
        found = ((x, norm(graph, x, backend)) for x in graph.inputs if operator(x) in NORMS)
        edits = {x: partial(write, x, anchor) for x, anchor in found if anchor}
        return rewritten(graph, edits) if edits else None

    return _rewritten_if_it_has(module, lambda x: operator(x) in NORMS, rewrite)


def claim_symbolic(module: tvm.IRModule) -> tvm.IRModule:
    """Pools and norms of symbolic shape. Before `SimplifyInference`, as `claim_norms` is."""

    def rewrite(graph: Graph) -> relay.Function | None:
        found = ((x, symbolic.layer_of(x)) for x in graph.inputs)
        edits = {x: partial(symbolic.scheduled, x, layer) for x, layer in found if layer}
        return rewritten(graph, edits) if edits else None

    return _rewritten_if_it_has(module, lambda x: operator(x) in symbolic.KINDS, rewrite)


def hold_layers(module: tvm.IRModule, choice: Choice) -> tvm.IRModule:
    """Before `CombineParallelDense`, which would stack copies of their input, `FoldScaleAxis`,
    which would round their weights again, and `AlterOpLayout`, which would lay them out for Relay's
    kernels."""

    def write(call: relay.Call, current: Current) -> Expr:
        return layers.held(call, [*map(current, call.args)])

    def folded(graph: Graph, bias: relay.Call, _: Current) -> Expr | None:
        return None if (values := graph.constant(bias)) is None else to_relay(values)

    def rewrite(graph: Graph) -> relay.Function | None:
        # `FlattenAtrousConv`, between the two, makes one dilated convolution of TensorFlow's three.
        calls = [x for x in choice.taken(graph) if operator(x.args[0]) != "space_to_batch_nd"]
        edits: Edits = {call: partial(write, call) for call in calls}
        # Relay would build a kernel to fold the `expand_dims` that it has put on each bias.
        biases = (x for x in graph.inputs if operator(x) == "expand_dims")
        edits = {**edits, **{bias: partial(folded, graph, bias) for bias in biases}}
        return rewritten(graph, edits) if calls else None

    return _rewritten_if_it_has(module, lambda x: operator(x) in layers.LAYERS, rewrite)


@collector_paused()
def claim_all(module: tvm.IRModule, backend: Backend, choice: Choice) -> tvm.IRModule:
    """Before `FuseOps`. By then Relay has laid out the layers that stay its own."""

    def rewrite(graph: Graph) -> relay.Function | None:
        reader = Reader(graph, backend, choice.taken(graph), has_views := choice.has_views(graph))
        nodes = reader.nodes.in_order()
        steps = plan(
            nodes, backend, epilogues_only=not has_views, has_views=has_views, free_reshapes=True
        )
        writer = Writer(graph, backend, reader.movers, own_copies=has_views)
        return writer.function(steps, reader.nodes)

    def is_anchor(x: Expr) -> bool:
        kinds = (*layers.LAYERS, *POOLS, *ROW_OPERATORS)
        return operator(x) in kinds or bool(operators.unplanned_spec(x))

    return _rewritten_if_it_has(module, is_anchor, rewrite)


def _rewritten_if_it_has(
    module: tvm.IRModule,
    wanted: Callable[[Expr], bool],
    rewrite: Callable[[Graph], relay.Function | None],
) -> tvm.IRModule:
    if not any(wanted(x) for _, graph in functions(module) for x in graph.inputs):
        return module
    module = typed(module)
    results = ((name, rewrite(graph)) for name, graph in functions(module))
    return with_functions(module, {name: new for name, new in results if new is not None})
