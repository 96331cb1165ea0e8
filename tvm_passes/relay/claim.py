"""Replace pools and instance norms by calls of our kernels, as the fusion planner decides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tvm
from tvm import relay

from ..fusion.graph import Anchor, Node
from ..fusion.plan import Launch, Tensor, plan
from ..kernels.backends import Backend
from . import operators
from .graph import (
    Current,
    Expr,
    Graph,
    functions,
    operator,
    rewritten,
    sizes,
    to_relay,
    typed,
    with_functions,
)
from .lift import POOLS
from .read import CLAIMED_NORM, Reader, layout_of, stored_shape
from .symbolic import is_claimed


def claim_norms(module: tvm.IRModule, backend: Backend) -> tvm.IRModule:
    """Before `SimplifyInference`, which would take them apart. `claim_all` plans them later."""

    def write(call: relay.Call, anchor: Anchor, current: Current) -> Expr:
        given = (current(x.origin) if isinstance(x, Node) else to_relay(x) for x in anchor.vectors)
        return operators.call(anchor.spec, [current(call.args[0]), *given], call.span, False)

    def rewrite(graph: Graph) -> relay.Function | None:
        norms = (x for x in graph.inputs if operator(x) == "instance_norm")
        reader = Reader(graph, backend)
        new = {x: partial(write, x, anchor) for x in norms if (anchor := reader.norm(x))}
        return rewritten(graph.function, new) if new else None

    return _rewritten_if_it_has(module, ["instance_norm"], rewrite)


def claim_all(module: tvm.IRModule, backend: Backend) -> tvm.IRModule:
    """Before `FuseOps`. Any earlier, an opaque operator would keep Relay from choosing layouts."""

    def rewrite(graph: Graph) -> relay.Function | None:
        steps = plan(Reader(graph, backend).nodes(), backend, epilogues_only=True)
        if not (launches := [step for step in steps if isinstance(step, Launch)]):
            return None
        new = {each.result.node.origin: partial(_launch, graph, each) for each in launches}
        new |= {x: partial(_copy, x) for x in graph.inputs if operator(x) == "layout_transform"}
        members = [node.origin for each in launches for node in each.members]
        return rewritten(graph.function, new, members)

    return _rewritten_if_it_has(module, [*POOLS, CLAIMED_NORM], rewrite)


def _rewritten_if_it_has(
    module: tvm.IRModule, kinds: Sequence[str], rewrite: Callable[[Graph], relay.Function | None]
) -> tvm.IRModule:
    if not any(operator(x) in kinds for _, graph in functions(module) for x in graph.inputs):
        return module
    module = typed(module)
    results = ((name, rewrite(graph)) for name, graph in functions(module))
    return with_functions(module, {name: new for name, new in results if new is not None})


def _launch(graph: Graph, launch: Launch, current: Current) -> Expr:
    """Each tensor goes from Relay's layout to the kernel's and back, and copies that undo each
    other cancel. So the planner's `Relayout` steps need no code."""

    def argument(x: Tensor | np.ndarray) -> Expr:
        if isinstance(x, np.ndarray):
            return to_relay(x)
        expr, own = x.node.origin, x.node.array
        if x.array != own:
            return _transformed(current(expr), layout_of(own), layout_of(x.array))
        if own.stored_shape == stored_shape(expr):
            return current(expr)
        if (values := graph.constant(expr)) is not None:
            return to_relay(values.reshape(own.stored_shape))
        return relay.reshape(current(expr), own.stored_shape)

    array, own = launch.result.array, launch.result.node.array
    args, span = [*map(argument, launch.args)], launch.members[0].origin.span
    y = operators.call(launch.spec, args, span, final=True)
    return y if array == own else _transformed(y, layout_of(array), layout_of(own))


def _transformed(x: Expr, have: str, want: str) -> Expr:
    made_by = (x.attrs.src_layout, x.attrs.dst_layout) if operator(x) == "layout_transform" else ()
    return x.args[0] if made_by == (want, have) else relay.layout_transform(x, have, want)


def _copy(call: relay.Call, current: Current) -> Expr:
    return _transformed(current(call.args[0]), call.attrs.src_layout, call.attrs.dst_layout)


def left_to_tvm(module: tvm.IRModule, backend: Backend | None) -> tuple[str, ...]:
    """A warning, if a typed module has pools or norms that get no kernel for a reason so plain."""
    names = [
        graph.name(call)
        for _, graph in functions(module)
        for call in graph.inputs
        if operator(call) in (*POOLS, "instance_norm")
        and (backend is None or (None in (sizes(call.checked_type) or ()) and not is_claimed(call)))
    ]
    cause = (
        "their shapes are symbolic" if backend else "the build has not just one llvm or cuda target"
    )
    count = f"{len(names)}, the first being {names[0]!r}" if names else ""
    return (f"pools and instance norms ({count}) are left to TVM: {cause}",) if names else ()
