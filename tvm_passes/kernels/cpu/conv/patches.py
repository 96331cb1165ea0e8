"""The loops that transform a patch of vectors, for Winograd's convolutions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...._tvm import Expr
from ...tir.builder import Builder, Memory

Read = Callable[[Sequence[Expr], Expr], Expr]
"""Takes an element of a patch, and a lane."""
Write = Callable[[Sequence[Expr], Callable[[Expr], Expr]], None]
"""Takes an element, and the value of a lane."""
Pass = tuple[int, Callable[[Builder, Sequence[Expr]], Sequence[Expr]]]
"""An axis, and what makes the new elements along it from the old ones."""


def along_axes(
    code: Builder,
    passes: Sequence[Pass],
    shape: Sequence[int],
    read: Read,
    write: Write,
    between: Memory,
) -> None:
    """Transform a patch along each axis in turn, one line of vectors at a time. `between` has room
    for it at its largest, and a last axis of lanes."""
    sizes, lanes = list(shape), between.array.shape[-1]

    def line(each: Pass, read: Read, write: Write, others: Sequence[Expr]) -> None:
        axis, apply = each

        def at(i: int) -> tuple[Expr, ...]:
            return (*others[:axis], i, *others[axis:])

        given = code.vectors(
            lanes, lambda v: [code.hold(read(at(i), v)) for i in range(sizes[axis])]
        )
        values = code.vectors(lanes, lambda v: apply(code, [vector[v] for vector in given]))
        for i, value in enumerate(values):
            write(at(i), value.__getitem__)
        sizes[axis] = len(values)

    def keep(at: Sequence[Expr], value: Callable[[Expr], Expr]) -> None:
        with code.lanes(lanes) as v:
            code.store(between, (*at, v), value(v))

    for each in passes:
        source = read if each is passes[0] else lambda at, v: between(*at, v)
        with code.loops(*sizes[: each[0]], *sizes[each[0] + 1 :]) as others:
            line(each, source, write if each is passes[-1] else keep, others)
