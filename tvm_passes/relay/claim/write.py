"""Turn the fusion planner's steps into Relay calls."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tvm import relay

from ..._tvm.v0_19 import type_if_inferred
from ...fusion.graph import Node
from ...fusion.steps import Argument, Launch, Move, Relayout, Step, Tensor
from ...kernels.backends import Backend
from ...kernels.packing import Packing
from ...kernels.specs import Array, Copy, Shape, Source
from ..graph import Current, Expr, Graph, operator, rewritten, sizes, to_relay
from . import concat, operators
from .layouts import layout_of
from .movements import Mover


class Writer:
    """An expression of the original function keeps its meaning, and so its layout."""

    def __init__(
        self, graph: Graph, backend: Backend, movers: Mapping[Node, Mover], own_copies: bool
    ) -> None:
        """Without `own_copies`, Relay changes the layouts, and changes that undo each other go."""
        self.graph, self.backend, self.movers, self.own_copies = graph, backend, movers, own_copies
        self._values: dict[Tensor, Expr] = {}
        self._sources: dict[Tensor, Tensor] = {}
        """What each tensor that is only a copy in another layout is made from."""

    def function(self, steps: Sequence[Step]) -> relay.Function | None:
        made = [step for step in steps if isinstance(step, Launch | Move)]
        if not made:
            return None
        self._sources = {s.result: s.source for s in steps if isinstance(s, Relayout)}
        made = self._with_concats_in_place(made)
        copies = (x for x in self.graph.inputs if operator(x) == "layout_transform")
        new = {x: partial(_copy, x) for x in copies}
        new |= {step.result.node.origin: partial(self._write, step) for step in made}
        return rewritten(self.graph, new)

    def _with_concats_in_place(self, steps: list[Launch | Move]) -> list[Launch | Move]:
        """A concat of stretches of memory takes in each kernel whose result only it reads."""
        launches = {step.result: step for step in steps if isinstance(step, Launch)}
        read = [x for s in steps for x in (s.args if isinstance(s, Launch) else s.inputs)]
        reads = Counter([*(x for x in read if isinstance(x, Tensor)), *self._sources.values()])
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

    def _write(self, step: Launch | Move, current: Current) -> Expr | None:
        """The result in Relay's own layout, or None if nothing reads it there."""
        result, value = step.result, partial(self._value, current=current)
        if isinstance(step, Move):
            y = self.movers[result.node].write(result.array, [*map(value, step.inputs)])
        else:
            args, span = [*map(value, step.args)], step.members[0].origin.span
            y = operators.call(step.spec, self.backend, args, span)
            if operators.links_constants(self.graph.module):
                y = operators.with_constants_inside(y)
        self._values[result], own = y, Tensor(result.node, result.node.array)
        return value(own) if own == result or own in self._sources else None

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
        if x in self._sources and not (node.copy_of and x.array == node.array):
            source = self._sources[x]
            return self._copied(self._value(source, current), source.array, x.array)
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
