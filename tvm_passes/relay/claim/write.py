"""Turn the fusion planner's steps into Relay calls."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tvm import relay

from ..._tvm.v0_19 import type_if_inferred
from ...fusion.graph import Node
from ...fusion.steps import Argument, Launch, Move, Relayout, Reshape, Step, Tensor
from ...kernels.backends import Backend
from ...kernels.packing import Packing
from ...kernels.specs import Array, Copy, Shape, Source
from ..graph import Current, Expr, Graph, operator, rewritten, sizes, to_relay
from . import concat, operators
from .layouts import layout_of
from .movements import Mover
from .nodes import Nodes


class Writer:
    """An expression of the original function keeps its meaning, and so its layout."""

    def __init__(
        self, graph: Graph, backend: Backend, movers: Mapping[Node, Mover], own_copies: bool
    ) -> None:
        """Without `own_copies`, Relay changes the layouts, and changes that undo each other go."""
        self.graph, self.backend, self.movers, self.own_copies = graph, backend, movers, own_copies
        self._values: dict[Tensor, Expr] = {}
        self._steps: dict[Tensor, Launch | Move | Relayout | Reshape] = {}
        """By their results."""

    def function(self, steps: Sequence[Step], nodes: Nodes) -> relay.Function | None:
        made = [step for step in steps if isinstance(step, Launch | Move)]
        if not made:
            return None
        self._steps = {s.result: s for s in steps if isinstance(s, Relayout | Reshape)}
        results = defaultdict(list)
        for step in self._with_concats_in_place(made):
            self._steps[step.result], node = step, step.result.node
            results[node.absorbed[0] if node.origin is None and node.absorbed else node].append(
                step.result
            )
        copies = (x for x in self.graph.inputs if operator(x) == "layout_transform")
        new = {x: partial(_copy, x) for x in copies}
        for x, node in nodes.computed.items():
            new[x] = partial(self._write, node, nodes.aliases[x], results)
        return rewritten(self.graph, new)

    def _with_concats_in_place(self, steps: list[Launch | Move]) -> list[Launch | Move]:
        """A concat of stretches of memory takes in each kernel whose result only it reads."""
        launches = {step.result: step for step in steps if isinstance(step, Launch)}
        read = [x for s in steps for x in (s.args if isinstance(s, Launch) else s.inputs)]
        read += [s.source for s in self._steps.values() if isinstance(s, Relayout | Reshape)]
        reads = Counter(x for x in read if isinstance(x, Tensor))
        result = {step.result: step for step in steps}
        for move in (step for step in steps if isinstance(step, Move)):
            array, axis = move.result.array, self.movers[move.result.node].concat_axis
            if axis is None or math.prod(array.stored_shape[: array.stored_axis(axis)]) > 1:
                continue
            # Relay's own operators read a tensor in its own layout, and are in no step.
            own = [x for x in move.inputs if x in launches and x.array != x.node.array]
            own = [x for x in own if reads[x] == 1]
            # A kernel in a concat is compiled anew, which a small saving is not worth.
            own *= 2 * sum(x.array.size for x in own) >= array.size
            specs, args = [], list[Argument]()
            for x in move.inputs:
                if x in own:
                    del result[x]
                    specs.append(launches[x].spec)
                    args += launches[x].args
                else:
                    specs.append(Copy(Source.of(x.array), array.block, array.last))
                    args.append(x)
            spec: Any = concat.InPlace(tuple(specs), array)
            kernel = concat.kernel(spec, self.backend)
            result[move.result] = Launch(move.result, spec, kernel, args, [move.result.node])
        return list(result.values())

    def _write(
        self,
        node: Node,
        aliases: Sequence[Node],
        results: Mapping[Node, Sequence[Tensor]],
        current: Current,
    ) -> Expr | None:
        """The node's value in Relay's own layout, or None if no step puts it there. The `results`
        of its kernels are written now in any case, so that `_value` never recurses far."""
        inputs = [x for x in aliases if x in node.inputs]
        for result in (result for x in (*inputs, node) for result in results.get(x, ())):
            self._value(result, current)
        for x in node, *aliases:
            if (own := Tensor(x, x.array)) in self._steps:
                y, shape = self._value(own, current), node.array.stored_shape
                return y if x.array.stored_shape == shape else relay.reshape(y, shape)
        return None

    def _step(self, step: Launch | Move | Relayout | Reshape, current: Current) -> Expr:
        array, value = step.result.array, partial(self._value, current=current)
        if isinstance(step, Relayout):
            return self._copied(value(step.source), step.source.array, array)
        if isinstance(step, Reshape):
            return relay.reshape(value(step.source), array.stored_shape)
        if isinstance(step, Move):
            return self.movers[step.result.node].write(array, [*map(value, step.inputs)])
        args, span = [*map(value, step.args)], getattr(step.members[0].origin, "span", None)
        y = operators.call(step.spec, self.backend, args, span, step.kernel.name)
        is_linked = operators.links_constants(self.graph.module)
        return operators.with_constants_inside(y) if is_linked else y

    def _value(self, x: Tensor | np.ndarray, current: Current) -> Expr:
        if isinstance(x, np.ndarray):
            return to_relay(x)
        if x not in self._values:
            self._values[x] = self._made(x, current)
        return self._values[x]

    def _made(self, x: Tensor, current: Current) -> Expr:
        node = x.node
        if x.packing:
            return _packed(self._value(replace(x, packing=None), current), x.array.shape, x.packing)
        if x.array == node.copy_of:
            return _transformed(current(node.origin), layout_of(node.array), layout_of(x.array))
        if x in self._steps and not (node.copy_of and x.array == node.array):
            return self._step(self._steps[x], current)
        if (values := self.graph.constant(node.origin)) is not None:
            return to_relay(values.reshape(x.array.stored_shape))
        is_whole = sizes(type_if_inferred(node.origin)) in (None, x.array.stored_shape)
        y = current(node.origin)
        return y if is_whole else relay.reshape(y, x.array.stored_shape)

    def _copied(self, x: Expr, have: Array, want: Array) -> Expr:
        if have.stored_shape == want.stored_shape and (
            have.last == want.last or len(have.shape) < 3
        ):
            return x
        if not self.own_copies:
            return _transformed(x, layout_of(have), layout_of(want))
        return operators.call(Copy(Source.of(have), want.block, want.last), self.backend, [x])


def _packed(weights: Expr, shape: Shape, packing: Packing) -> Expr:
    """Weights that arrive at run time are packed on each call."""
    widths = [(0, packing.rows - shape[0])] + [(0, 0)] * (len(shape) - 1)
    weights = relay.nn.pad(relay.cast(weights, packing.dtype), widths)
    return relay.transpose(relay.reshape(weights, packing.split), packing.order)


def _transformed(x: Expr, have: str, want: str) -> Expr:
    made_by = (x.attrs.src_layout, x.attrs.dst_layout) if operator(x) == "layout_transform" else ()
    return x.args[0] if made_by == (want, have) else relay.layout_transform(x, have, want)


def _copy(call: relay.Call, current: Current) -> Expr:
    return _transformed(current(call.args[0]), call.attrs.src_layout, call.attrs.dst_layout)
