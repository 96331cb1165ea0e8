"""Which of a graph's TE computes share a nest of loops. It is read from their indices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tvm import te

from ..._tvm import Expr, dtype_of, tir
from ..._tvm.nodes import Call, contains, map_nodes, nodes_of, operator
from ..._tvm.primitives import TensorRead, tensor_read
from .elements import Role, are_equal, is_certain, plain, role_of

Operation: TypeAlias = Any
_MOST_COPIES = 8
"""Of an inlined compute, in one expression."""
_SCALAR_ONLY = ("sinh", "cosh", "call_extern", "call_pure_extern")


@dataclass
class Nest:
    """A compute that is stored whole, and those that are made in its loops, consumers first."""

    root: Operation
    inlined: list[Operation] = field(default_factory=list)
    per_plane: list[Operation] = field(default_factory=list)
    per_tile: list[Operation] = field(default_factory=list)

    @property
    def elementwise(self) -> list[Operation]:
        return [self.root, *self.inlined]


def operations(tensors: Sequence[te.Tensor]) -> list[Operation]:
    """All that `tensors` depend on, depth first, producers first."""
    done: dict[Operation, None] = {}
    work = [(x.op, False) for x in reversed(tensors)]
    while work:
        op, is_ready = work.pop()
        if is_ready:
            done[op] = None
        elif op not in done:
            work += [(op, True), *((x.op, False) for x in reversed(list(op.input_tensors)))]
    return list(done)


def reads(op: Operation) -> list[tuple[te.Tensor, list[Expr]]]:
    nodes = (node for body in op.body for node in nodes_of(body, TensorRead))
    return [read for read in map(tensor_read, nodes) if read]


def shape(op: Operation) -> list[Expr]:
    return list(op.output(0).shape)


def _is_elementwise(op: Operation) -> bool:
    return isinstance(op, te.ComputeOp) and not op.reduce_axis and op.num_outputs == 1


def _is_aligned(op: Operation, x: te.Tensor, at: Sequence[Expr], axes: slice) -> bool:
    """Whether `op` reads some axes of `x` at its own coordinates, and has their sizes."""
    if not are_equal(shape(op)[axes], list(x.shape)[axes]):
        return False
    pairs = zip(at[axes], list(op.axis)[axes], strict=True)
    return all(i.same_as(axis.var) or _is_one(axis.dom.extent) for i, axis in pairs)


def _is_one(n: Expr) -> bool:
    return isinstance(plain(n), int) and plain(n) == 1


def nests(ops: Sequence[Operation], outputs: Sequence[te.Tensor], on_gpu: bool) -> list[Nest]:
    """Consumers first. A compute joins a nest only if all that read it are in that one.

    On a GPU each plane's numbers come from kernels of their own, with other grids.
    """
    stored = {x.op for x in outputs}
    consumers: dict[Operation, list[Operation]] = defaultdict(list)
    homes: dict[Operation, Nest] = {}
    copies: dict[Operation, int] = defaultdict(lambda: 1)
    for op in reversed(ops):
        users, role = consumers[op], role_of(op)
        for source in dict.fromkeys(x.op for x in op.input_tensors):
            consumers[source].append(op)
        homes[op] = Nest(op)
        if op in stored or not all(isinstance(each, te.ComputeOp) for each in (op, *users)):
            continue
        if _is_elementwise(op) and not op.input_tensors and not shape(op):
            # A constant. Relay inlines those itself, and fails if they have been given loops.
            homes[op] = homes[users[0]]
            homes[op].inlined.append(op)
            continue
        if any(homes[user] is not homes[users[0]] for user in users):
            continue
        home = homes[users[0]]
        uses = [(user, x, at) for user in users for x, at in reads(user) if x.op == op]
        count = sum(copies[user] for user, _, _ in uses)
        if role == Role.TILE:
            joined = home.per_tile
        elif role in (Role.PLANE, Role.REDUCTION):
            if on_gpu or not all(_is_aligned(*use, slice(2)) for use in uses):
                continue
            joined = home.per_plane
        elif (
            all(map(_is_elementwise, (op, home.root)))
            and all(user in home.elementwise for user in users)
            and all(_is_aligned(*use, slice(None)) for use in uses)
            and count <= _MOST_COPIES
        ):
            joined, copies[op] = home.inlined, count
        else:
            continue
        joined.append(op)
        homes[op] = home
    return [nest for op, nest in homes.items() if nest.root == op]


def _mentions(expr: Expr, axes: Sequence[Any]) -> bool:
    return contains(expr, tir.Var, lambda var: any(var.same_as(axis.var) for axis in axes))


def is_contiguous(nest: Nest, rank: int) -> bool:
    """Whether the last `rank` axes can be one loop of vectors: each input is read along them or
    does not depend on them, and nothing else is made of their coordinates."""

    def without_read(node: Expr) -> Expr:
        return tir.const(1, dtype_of(node)) if tensor_read(node) else node

    def holds(op: Operation) -> bool:
        axes, last = list(op.axis)[-rank:], slice(-rank, None)
        for x, at in reads(op):
            if role_of(x.op) == Role.TILE:
                continue
            varies = any(_mentions(i, axes) for i in at)
            is_along = _is_aligned(op, x, at, last) and not any(
                _mentions(i, axes) for i in at[:-rank]
            )
            if (varies and not is_along) or str(x.dtype) == "bool":
                return False
        rest = map_nodes(op.body[0], TensorRead, without_read)
        is_scalar = contains(rest, Call, lambda call: operator(call) in _SCALAR_ONLY)
        return not (is_scalar or _mentions(rest, axes) or dtype_of(rest) == "bool")

    return _is_elementwise(nest.root) and all(map(holds, nest.elementwise))


def broadcasts_at_run_time(op: Operation) -> bool:
    """Whether a compute may read an input beyond a symbolic size. Topi's operators do that to
    broadcast a size that turns out to be 1, and TVM 0.19 gives that axis a stride of 0."""
    if not isinstance(op, te.ComputeOp) or role_of(op):
        return False
    return any(
        isinstance(n, tir.Var) and i.same_as(axis.var) and not is_certain(axis.dom.extent <= n)
        for x, at in reads(op)
        if isinstance(x.op, te.PlaceholderOp)
        for i, n in zip(at, x.shape, strict=True)
        for axis in op.axis
    )
