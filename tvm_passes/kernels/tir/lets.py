"""Turn the `Let`s of a lowered function into stack variables, which LLVM keeps in registers.

TVM cannot be left to compile them. It substitutes each one into the next, so that two sigmoids in
a row take many seconds and three never finish, and it can move an index that a `Let` shares with
other code out of the `Let`'s reach.
"""

from __future__ import annotations

from ..._tvm import Expr, PrimFunc, allocating, buffer, dtype_of, index, tir
from ..._tvm.nodes import Call, contains, map_nodes, operator, substituted


def without_lets(func: PrimFunc, scope: str = "") -> PrimFunc:
    def vector_loop(loop: tir.For) -> tir.Stmt:
        if loop.kind != tir.ForKind.VECTORIZED or not contains(loop, tir.Let):
            return loop
        slots = _Slots(loop.extent, loop.loop_var, scope)
        return slots.around(map_nodes(loop, tir.BufferStore, slots.store))

    def scalar_store(store: tir.BufferStore) -> tir.Stmt:
        slots = _Slots(index(1), index(0), scope)
        return slots.around(slots.store(store))

    return map_nodes(map_nodes(func, tir.For, vector_loop), tir.BufferStore, scalar_store)


class _Slots:
    """Temporaries with one element for each of `lanes` lanes."""

    def __init__(self, lanes: Expr, lane: Expr, scope: str) -> None:
        self._lanes, self._lane, self._scope = lanes, lane, scope
        self._buffers: list[tir.Buffer] = []

    def around(self, body: tir.Stmt) -> tir.Stmt:
        return allocating(self._buffers, body)

    def store(self, store: tir.BufferStore) -> tir.Stmt:
        if not contains(store, tir.Let):
            return store
        return self._assign(store.buffer, store.indices, store.value)

    def _assign(self, target: tir.Buffer, indices: list[Expr], value: Expr) -> tir.Stmt:
        before: list[tir.Stmt] = []

        def hoist(node: Expr) -> Expr:
            while isinstance(node, tir.Let):
                slot = self._new(node.value)
                before.append(self._assign(slot, [self._lane], node.value))
                node = substituted(node.body, node.var, slot[self._lane])
            if _is_guard(node) and contains(node, tir.Let):
                slot = self._new(node)
                branches = [self._assign(slot, [self._lane], arg) for arg in node.args[1:]]
                before.append(tir.IfThenElse(hoisted(node.args[0]), *branches))
                return slot[self._lane]
            return node

        def hoisted(expr: Expr) -> Expr:
            return map_nodes(expr, (tir.Let, Call), hoist, outermost_first=True)

        last = tir.BufferStore(target, hoisted(value), indices)
        return tir.stmt_seq(*before, last)

    def _new(self, like: Expr) -> tir.Buffer:
        self._buffers.append(buffer([self._lanes], dtype_of(like), "t", self._scope))
        return self._buffers[-1]


def _is_guard(node: Expr) -> bool:
    """Whether `node` evaluates only one of its branches, as it must if the other reads too far."""
    return operator(node) == "if_then_else"
