"""Sizes that may be symbolic, and reading a tensor in whole vectors whatever its sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum

from tvm import te

from ..._tvm import Analyzer, Expr, dtype_of, opaque, tir
from ..tir.functions import like
from ..tir.indexing import unravel

_ROLE = "tvm_passes.role"


class Role(StrEnum):
    """What a schedule may take for granted about one of our computes."""

    ENDS = "ends"
    """The elements around a tensor's first and last: see `Run`."""
    PLANE = "plane"
    """A few numbers for each plane: `[N, C]` or `[N, C, k]`."""
    REDUCTION = "reduction"
    """`[N, C]`, reduced over two axes: the vectors of a plane, and their lanes."""
    TILE = "tile"
    """A vector for each tile of a row of a pool's outputs: `[N, C, ..., tile, lane]`."""
    RESULT = "result"
    """Elementwise, and reads any of the above at its own plane or tile."""


def role_of(op: te.tensor.Operation) -> Role | None:
    return Role(str(op.attrs[_ROLE])) if op.attrs and _ROLE in op.attrs else None


def compute(
    name: str, shape: Sequence[Expr], value: Callable[..., Expr], role: Role | None = None
) -> te.Tensor:
    attrs = {_ROLE: role.value} if role else None
    return te.compute(alike(shape), lambda *at: value(*at), name=name, attrs=attrs)


def alike(values: Iterable[Expr]) -> list[Expr]:
    """Sizes in one integer type. TVM does not simplify an index across a cast."""
    values = list(values)
    types = {dtype_of(n) for n in values if not isinstance(n, int)}
    known = math.prod(n for n in map(plain, values) if isinstance(n, int))
    dtype = "int32" if types == {"int32"} and known < 1 << 30 else "int64"
    return [tir.const(n, dtype) if isinstance(n, int) else n.astype(dtype) for n in values]


def plain(n: Expr) -> Expr:
    """A Python number, if the size is fixed."""
    return int(n) if isinstance(n, tir.IntImm) else n


def sizes(x: te.Tensor) -> list[Expr]:
    return alike(x.shape)


def smaller(a: Expr, b: Expr) -> Expr:
    """Of two sizes. It is an expression only where it depends on a variable."""
    return a if is_certain(a <= b) else b if is_certain(b <= a) else tir.min(a, b)


def larger(a: Expr, b: Expr) -> Expr:
    return a if is_certain(a >= b) else b if is_certain(b >= a) else tir.max(a, b)


def is_certain(condition: Expr) -> bool:
    return condition if isinstance(condition, bool) else bool(Analyzer().can_prove(condition))


def are_equal(ones: Sequence[Expr], others: Sequence[Expr]) -> bool:
    """Whether two shapes are the same, whatever their variables turn out to be."""
    pairs = (alike(pair) for pair in zip(ones, others, strict=True))
    return len(ones) == len(others) and all(is_certain(tir.EQ(*pair)) for pair in pairs)


def as_float(n: Expr, dtype: str) -> Expr:
    """TVM 0.19 would give a repeated cast a name, which LLVM rejects: see `_tvm/v0_19.py`."""
    return tir.const(n, dtype) if isinstance(n := plain(n), int) else opaque(n).astype(dtype)


def is_number(value: Expr) -> Expr:
    """False for NaN. TVM does not vectorise `isnan`, and takes `x == x` for true."""
    return value >= like(-math.inf, value)


def reduce_axes(*extents: Expr) -> list[Expr]:
    return [te.reduce_axis((like(0, n), n), f"k{i}") for i, n in enumerate(alike(extents))]


def position(at: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major position of some coordinates."""
    flat = at[0]
    for i, n in zip(at[1:], shape[1:], strict=True):
        flat = flat * n + i
    return flat


class Run:
    """Reads a tensor as one row-major run of elements, so that a vector may cross the end of a row.

    A group of vectors that sticks out of the tensor is read from a small copy of its two ends. So
    each read is contiguous, and none is out of bounds. A group spans at most `reach` elements, and
    reads at most `margin` beyond an end.
    """

    def __init__(self, x: te.Tensor, reach: Expr, margin: Expr) -> None:
        self._x, self._reach, self._margin = x, reach, margin
        self._count = count = math.prod(sizes(x))
        self._end = end = like(reach + margin, count)

        def copied(i: Expr) -> Expr:
            place = tir.Select(i < end, i - margin, i - end - reach + count)
            value = self.inside(tir.max(tir.min(place, count - 1), 0), 0)
            return tir.if_then_else(count > 0, value, like(0, value))

        self._ends = compute("ends", [2 * end], copied, Role.ENDS)

    def inside(self, start: Expr, lane: Expr) -> Expr:
        """Element `start + lane`, which must exist.

        The divisions cancel when TVM flattens the buffer, if it has not taken them apart before,
        which `opaque` prevents.
        """
        return self._x(*unravel(opaque(start) + lane, sizes(self._x)))

    def group(self, first: Expr, value: Callable[[Callable[[Expr, Expr], Expr]], Expr]) -> Expr:
        """`value(read)`, for a group that starts at `first`. `read` is as `inside`, but a lane that
        is outside the tensor holds no meaning."""
        first, last = opaque(first), self._count - self._reach
        shift = tir.Select(first < 0, like(self._margin, first), self._end - last)
        copied = value(lambda start, lane: self._ends(opaque(start + shift) + lane))
        return tir.if_then_else(tir.all(first >= 0, first <= last), value(self.inside), copied)
