"""How each form of multiply-add instruction is written.

x86 without VNNI has `vpmaddubsw`, which multiplies unsigned bytes by signed ones and adds each two
products in 16 bits, where they can saturate. The flipped form cannot. It gives the instruction the
weight's magnitude as the unsigned byte. The signed one is `s = x - 128`, with its bits flipped if
the weight is negative, which makes it `-s - 1`. Both are then within ±128, and their product is

    w * x - 128 * w + min(w, 0)

The last two terms are known at compile time, and are taken off where the sums start.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..._tvm import Expr, dtype_of, llvm_intrinsic, tir
from ...sizes import itemsize
from ..instruction import Instruction
from ..tir.builder import Vector
from .builder import CpuBuilder, whole

_PAIR_SUMS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
"""By the lanes: the instruction that, with factors of 1, adds neighbouring 16-bit numbers."""

Form = Callable[
    [CpuBuilder, Instruction, Sequence[Vector], Sequence[Vector], Sequence[Vector]], None
]
"""Takes the sums and the input's terms, for each of the instruction's rows, and the weights."""


def as_operands(op: Instruction, weight: Expr, *made: Expr) -> tuple[Expr, ...]:
    """A stored weight as the instruction takes it. One that is `made` so already is left alone."""
    if made or not op.flips:
        return (weight, *made) if made else (weight.astype(op.multiplied[1]),)
    mask = tir.Select(weight < 0, tir.const(0x7F, "uint8"), tir.const(0x80, "uint8"))
    return tir.abs(weight.astype("int16")).astype("uint8"), mask


def excess(weights: np.ndarray) -> np.ndarray:
    """What the flipped form adds to each product."""
    wide = weights.astype(np.int16)
    return np.minimum(wide, 0) - 128 * wide


def _broadcast(op: Instruction, terms: Vector) -> Expr:
    """One lane's terms are one word, which the CPU broadcasts as it loads."""
    dtype = op.multiplied[0]
    word = tir.reinterpret(f"int{8 * op.terms * itemsize(dtype)}", whole(terms))
    return tir.reinterpret(f"{dtype}x{op.lanes * op.terms}", tir.Broadcast(word, op.lanes))


def _by_rows(total: Callable[..., Expr]) -> Form:
    """For an instruction of one row. `total` takes it, and the sums, the input and the weights."""

    def form(
        code: CpuBuilder,
        op: Instruction,
        sums: Sequence[Vector],
        x: Sequence[Vector],
        weights: Sequence[Vector],
    ) -> None:
        old = whole(sums[0])
        new = total(op, old, _broadcast(op, x[0]), *map(whole, weights))
        code.assign(sums[0].buffer, old.indices, new)

    return form


def _accumulating(op: Instruction, sums: Expr, *operands: Expr) -> Expr:
    return llvm_intrinsic(dtype_of(sums), op.intrinsic, sums, *operands)


def _adding(op: Instruction, sums: Expr, *operands: Expr) -> Expr:
    return sums + llvm_intrinsic(dtype_of(sums), op.intrinsic, *operands)


def _by_lane(op: Instruction, sums: Expr, x: Expr, w: Expr) -> Expr:
    """Only the last operand can be one lane of a register."""
    return _accumulating(op, sums, w, x)


def _with_bytes(op: Instruction, sums: Expr, factors: Sequence[tuple[Expr, Expr]]) -> Expr:
    """`vpmaddubsw` of each unsigned and signed vector. Their results are added in 16 bits."""
    first, *others = (llvm_intrinsic(f"int16x{2 * op.lanes}", op.intrinsic, *f) for f in factors)
    ones = tir.Broadcast(tir.const(1, "int16"), 2 * op.lanes)
    return sums + llvm_intrinsic(dtype_of(sums), _PAIR_SUMS[op.lanes], sum(others, first), ones)


def _flipped(op: Instruction, sums: Expr, x: Expr, magnitude: Expr, mask: Expr) -> Expr:
    return _with_bytes(op, sums, [(magnitude, x ^ mask)])


def add_unflipped(
    code: CpuBuilder, op: Instruction, sums: Vector, x: Sequence[Vector], weights: Sequence[Vector]
) -> None:
    """Some steps whose weights are so small that together they cannot overflow 16 bits."""
    factors = [(_broadcast(op, a), whole(b)) for a, b in zip(x, weights, strict=True)]
    code.assign(sums.buffer, whole(sums).indices, _with_bytes(op, whole(sums), factors))


def _of_products(total: Callable[..., Expr]) -> Callable[..., Expr]:
    """For an intrinsic that adds neighbouring products, each of which fits 16 bits."""

    def with_products(op: Instruction, sums: Expr, x: Expr, w: Expr) -> Expr:
        wide = f"int16x{2 * op.lanes}"
        return total(op, sums, x.astype(wide) * w.astype(wide))

    return with_products


def _matrix(
    code: CpuBuilder,
    op: Instruction,
    sums: Sequence[Vector],
    x: Sequence[Vector],
    weights: Sequence[Vector],
) -> None:
    """Two rows by two lanes at a time. Each of the two vectors of sums holds such a square."""
    rows = whole(code.joined(x))
    for i, square in enumerate(sums):
        old, half = whole(square), Vector(weights[0].buffer, 2 * op.terms, i * 2 * op.terms)
        call = partial(llvm_intrinsic, dtype_of(old), op.intrinsic)
        code.assign(square.buffer, old.indices, call(old, rows, whole(half)))


FORMS: dict[str, Form] = {
    "accumulating": _by_rows(_accumulating),
    "accumulating_pairs": _by_rows(_of_products(_accumulating)),
    "adding": _by_rows(_adding),
    "adding_pairs": _by_rows(_of_products(_adding)),
    "by_lane": _by_rows(_by_lane),
    "flipped": _by_rows(_flipped),
    "matrix": _matrix,
}
