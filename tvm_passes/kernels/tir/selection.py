"""Kernels that choose elements by their values. A size of None is known only at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

from ..._tvm import Expr, PrimFunc, index, sealed, tir
from ..specs import Array
from .builder import Builder, flat_index
from .heap import Entry, Heap

SMALLEST_ALONG = "tvm_passes.smallest_along"
NON_ZERO = "tvm_passes.non_zero"
"""Attributes by which a GPU's build knows these kernels, and takes TVM's operators instead."""
_PARALLEL_ELEMENTS = 1 << 14


def opened(sizes: Sequence[int | None]) -> tuple[Expr, ...]:
    """With a variable for each size that a kernel takes from its arguments' shapes."""
    return tuple(tir.Var("size", "int64") if n is None else n for n in sizes)


def each_row(code: Builder, rows: Expr, length: Expr) -> AbstractContextManager[Expr]:
    """A loop that threads share, if the rows are known to be worth it."""
    is_large = isinstance(elements := rows * length, int) and elements >= _PARALLEL_ELEMENTS
    return code.loop(rows, tir.ForKind.PARALLEL if is_large else tir.ForKind.SERIAL)


def _is_later(a: Entry, b: Entry) -> Expr:
    return tir.Or(a[0] > b[0], tir.And(a[0] == b[0], a[1] > b[1]))


def smallest(
    shape: Sequence[int | None], dtype: str, axis: int, count: int | None, *, scope: str = ""
) -> PrimFunc:
    """The places of the `count` smallest integers along `axis`, in order. Ties keep their order.

    The largest of those seen so far is on top of a heap, so most elements cost one comparison.
    `scope` is that of the heap's memory.
    """
    code, (k, *sizes) = Builder(scope=scope), opened([count, *shape])
    before, length, after = sizes[:axis], sizes[axis], sizes[axis + 1 :]
    keys = code.argument(Array(tuple(sizes), dtype), "keys")
    out = code.argument(Array((*before, k, *after), "int64"), "places")
    stride = math.prod(after)
    with each_row(code, math.prod(before) * stride, length) as row:
        outer, inner = code.hold(row // stride), code.hold(row % stride)
        heap = Heap(code, k, dtype, _is_later)

        def entry(i: Expr) -> Entry:
            return keys.at((outer * length + i) * stride + inner), i.astype("int32")

        with code.loop(k) as i:
            heap[i] = entry(i)
        heap.arrange(k)
        rest = code.loop(tir.Select(index(k) > 0, index(length - k), index(0)))
        with rest as i, code.when(entry(k + i)[0] < heap[0][0]):
            heap.sink(entry(k + i), 0, k)
        with code.loop(k) as i:
            place = flat_index(out.buffer, (outer * k + k - 1 - i) * stride + inner)
            code.assign(out.buffer, place, heap[0][1].astype("int64"))
            heap.pop(k - 1 - i)
    return sealed(code.function()).with_attr(SMALLEST_ALONG, axis)


def non_zero(shape: Sequence[int | None]) -> PrimFunc:
    """A column of coordinates for each flag that is true. The result must have just that many."""
    code, (count, *sizes) = Builder(), opened([None, *shape])
    flags = code.argument(Array(tuple(sizes), "bool"), "flags")
    out, found = (
        code.argument(Array((len(sizes), count), "int64"), "places"),
        code.local(1, "int64"),
    )
    code.set(found, 0, index(0))
    with code.loops(*sizes) as at, code.when(flags(*at)):
        for axis, i in enumerate(at):
            code.store(out, (axis, found[0]), i)
        code.set(found, 0, found[0] + 1)
    return sealed(code.function()).with_attr(NON_ZERO, True)
