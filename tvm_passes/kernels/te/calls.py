"""Calls of kernels among TE tensors, and the one function that computes a graph of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te

from ..._tvm import NO_ALIAS, Expr, PrimFunc, allocating, arguments, buffer, index, sealed, tir
from ..._tvm.nodes import Load, contains, loaded, map_nodes
from ..._tvm.schedule import prim_func, rooted, statements_of, unrooted
from ...errors import Error
from ..tir.builder import flat_index
from ..tir.indexing import ravel


@dataclass(frozen=True, eq=False)
class Call:
    """The kernel's arguments are the inputs and then the outputs, in shapes of the same size."""

    spec: Any
    """None for a TE compute that no kernel stands for, and for symbolic shapes."""
    inputs: tuple[te.Tensor, ...]
    outputs: tuple[te.Tensor, ...]


@dataclass(frozen=True, eq=False)
class Computes:
    """A graph of TE computes that is to be scheduled as it is. It stands where a spec would."""

    name: str
    inputs: tuple[te.Tensor, ...]
    outputs: tuple[te.Tensor, ...]

    @property
    def arguments(self) -> list[te.Tensor]:
        return [*self.inputs, *self.outputs]

    def __repr__(self) -> str:
        """All that is computed, since the registry makes its keys of this."""
        return str(prim_func(self.arguments).script())


_CALLS: dict[Any, Call] = {}
"""Each recorded call, by the TE operation of each of its outputs."""


def record(spec: Any, inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor]) -> None:
    call = Call(spec, tuple(inputs), tuple(outputs))
    _CALLS.update((output.op, call) for output in outputs)


def spec_of(output: te.Tensor) -> Any:
    return _CALLS[output.op].spec if output.op in _CALLS else None


def _calls(tensors: Sequence[te.Tensor]) -> list[Call]:
    """The calls that compute `tensors`, producers first."""
    done: dict[Any, Call] = {}

    def visit(tensor: te.Tensor) -> None:
        op = tensor.op
        if not isinstance(op, te.PlaceholderOp) and op not in done:
            outputs = tuple(op.output(i) for i in range(op.num_outputs))
            call = _CALLS.get(op) or Call(None, tuple(op.input_tensors), outputs)
            for source in call.inputs:
                visit(source)
            done.update((output.op, call) for output in call.outputs)

    for tensor in tensors:
        visit(tensor)
    return list(dict.fromkeys(done.values()))


def all_tensors(tensors: Sequence[te.Tensor]) -> list[te.Tensor]:
    """`tensors`, and those that pass between the calls that compute them."""
    return list(dict.fromkeys([*tensors, *(y for call in _calls(tensors) for y in call.outputs)]))


def placeholders(tensors: Sequence[te.Tensor]) -> list[te.Tensor]:
    """Those that `tensors` depend on, depth first, in the order of each call's arguments."""
    found: dict[te.Tensor, None] = {}
    work = list(reversed(tensors))
    while work:
        if (x := work.pop()) not in found:
            found[x] = None
            work += list(_CALLS[x.op].inputs if x.op in _CALLS else x.op.input_tensors)[::-1]
    return [x for x in found if isinstance(x.op, te.PlaceholderOp)]


def check_inputs(tensors: Sequence[te.Tensor]) -> None:
    if missing := [x for x in placeholders(tensors) if x not in tensors]:
        raise Error(f"the input {missing[0].name!r} is not among the tensors to schedule")


def are_fixed(tensors: Sequence[te.Tensor]) -> bool:
    return all(isinstance(n, tir.IntImm) for x in tensors for n in x.shape)


def _inlined(func: PrimFunc, buffers: Sequence[tir.Buffer]) -> tir.Stmt:
    """The body of a function without blocks, on other buffers."""
    replaced = dict(zip(arguments(func), buffers, strict=True))

    def moved(old: tir.Buffer, at: Sequence[Expr]) -> tuple[Expr, ...]:
        return flat_index(replaced[old], ravel(at, [int(n) for n in old.shape]))

    def load(node: Expr) -> Expr:
        old = loaded(node)
        return replaced[old][moved(old, node.indices)] if old in replaced else node

    def store(node: tir.BufferStore) -> tir.Stmt:
        if node.buffer not in replaced:
            return node
        return tir.BufferStore(replaced[node.buffer], node.value, moved(node.buffer, node.indices))

    return map_nodes(map_nodes(unrooted(func.body), Load, load), tir.BufferStore, store)


def in_place_of(func: PrimFunc, kernel: PrimFunc) -> PrimFunc:
    """`kernel`, with the arguments of `func`."""
    return _function(arguments(func), _inlined(kernel, arguments(func)))


def _function(buffers: Sequence[tir.Buffer], body: tir.Stmt) -> PrimFunc:
    return sealed(tir.PrimFunc(buffers, body).with_attr(NO_ALIAS, True))


def _stage(call: Call) -> PrimFunc:
    """A TE compute by itself. TVM makes a function only of all that it depends on."""
    tensors = [*call.inputs, *call.outputs]
    func = prim_func([*tensors, *(x for x in placeholders(call.inputs) if x not in tensors)])
    buffers, nests = arguments(func)[: len(tensors)], statements_of(func)
    (own,) = (n for n in nests if contains(n, tir.BufferStore, lambda s: s.buffer == buffers[-1]))
    return tir.PrimFunc(buffers, rooted(own))


def function(
    tensors: Sequence[te.Tensor],
    kernel: Callable[[Any], PrimFunc],
    schedule: Callable[[PrimFunc], PrimFunc],
) -> PrimFunc:
    """`kernel` gives the function for a spec, and `schedule` lowers that of any other compute."""
    buffers = {}
    for x in all_tensors(tensors):
        shape = [int(n) for n in x.shape]
        shape = shape if x in tensors else [math.prod(shape)]
        buffers[x] = buffer(list(map(index, shape)), str(x.dtype), x.name)
    bodies = []
    for call in _calls(tensors):
        func = kernel(call.spec) if call.spec else schedule(_stage(call))
        bodies.append(_inlined(func, [buffers[x] for x in (*call.inputs, *call.outputs)]))
    body = allocating(list(buffers.values())[len(tensors) :], tir.stmt_seq(*bodies))
    return _function([buffers[x] for x in tensors], body)
