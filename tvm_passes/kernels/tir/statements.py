"""For the few kernels that TE cannot express, because one step depends on the one before."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._tvm import Expr, allocating, buffer, dtype_of, index, tir


def tensor(name: str, dtype: str, *shape: int) -> tir.Buffer:
    return buffer([*map(index, shape)], dtype, name)


def loop(extent: int, body: Callable[[Expr], tir.Stmt], kind: str = "SERIAL") -> tir.Stmt:
    i = tir.Var("i", "int64")
    return tir.For(i, index(0), index(extent), getattr(tir.ForKind, kind), body(i))


def store(target: tir.Buffer, where: Sequence[Expr], value: Expr) -> tir.Stmt:
    return tir.BufferStore(target, value, [*map(index, where)])


def when(condition: Expr, *steps: tir.Stmt) -> tir.Stmt:
    return tir.IfThenElse(condition, tir.stmt_seq(*steps), None)


def holding(body: Callable[[Callable[[Expr], Expr]], tir.Stmt]) -> tir.Stmt:
    """`body(hold)`, where `hold` computes a value once, ahead of it, and returns a variable.

    TVM takes seconds to simplify an expression that repeats its parts.
    """
    stores: list[tir.BufferStore] = []

    def hold(value: Expr) -> Expr:
        slot = buffer([index(1)], dtype_of(value), "held", "local")
        stores.append(store(slot, [0], value))
        return slot[index(0)]

    last = body(hold)
    return allocating([each.buffer for each in stores], tir.stmt_seq(*stores, last))
