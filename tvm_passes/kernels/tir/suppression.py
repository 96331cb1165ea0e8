"""Non-maximum suppression. A size of None is known only at run time."""

from __future__ import annotations

from collections.abc import Sequence

from ..._tvm import Expr, PrimFunc, index, sealed, tir
from ..specs import Array
from .builder import Builder
from .heap import Entry, Heap, while_
from .selection import each_row, opened

STAGE = "tvm_passes.suppression"
"""The attribute by which a GPU's build knows these two kernels, and takes its own instead."""
_GROUP = 16
"""A candidate is compared with this many kept boxes at a time, which LLVM vectorises."""


def is_better(a: Entry, b: Entry) -> Expr:
    return tir.Or(a[0] > b[0], tir.And(a[0] == b[0], a[1] < b[1]))


def overlaps(a: Sequence[Expr], b: Sequence[Expr], most: Expr) -> Expr:
    """Whether the intersection over the union is above `most`. An empty box overlaps nothing."""
    height, width = (tir.min(a[k + 2], b[k + 2]) - tir.max(a[k], b[k]) for k in range(2))
    first, second = ((c[2] - c[0]) * (c[3] - c[1]) for c in (a, b))
    return tir.all(height > 0, width > 0, height * width / (first + second - height * width) > most)


class Suppression:
    """Declares the arguments: corners as (low, low, high, high), scores of `shape`, the settings,
    and then for each image and class up to `most` boxes, the best first, and their number."""

    def __init__(self, code: Builder, shape: Sequence[int | None], most: int | None) -> None:
        self._code = code
        self.images, self.classes, self.boxes, self.slots = opened([*shape, most])
        rows = self.images, self.classes
        self._corners = code.argument(Array((self.images, self.boxes, 4), "float32"), "corners")
        self.scores = code.argument(Array((*rows, self.boxes), "float32"), "scores")
        settings = [Array((), dtype) for dtype in ("int64", "float32", "float32")]
        wanted, self.most_overlap, self.least_score = (
            x() for x in code.arguments(settings, "setting")
        )
        self.limit = tir.min(wanted, index(self.slots))
        self.chosen = code.argument(Array((*rows, self.slots), "int32"), "chosen")
        self.counts = code.argument(Array(rows, "int64"), "counts")

    def box(self, image: Expr, number: Expr) -> list[Expr]:
        return [self._code.hold(self._corners(image, number.astype("int64"), k)) for k in range(4)]


class Rows:
    """Declares the arguments: the results of a `Suppression`, the first of `shape`, and the same
    as rows of (image, class, box)."""

    def __init__(self, code: Builder, shape: Sequence[int | None]) -> None:
        self._code, (self.images, self.classes, slots, total) = code, opened([*shape, None])
        self._chosen = code.argument(Array((self.images, self.classes, slots), "int32"), "chosen")
        self.counts = code.argument(Array((self.images, self.classes), "int64"), "counts")
        self.rows = code.argument(Array((total, 3), "int64"), "rows")

    def write(self, row: Expr, image: Expr, kind: Expr, slot: Expr) -> None:
        for k, x in enumerate((image, kind, self._chosen(image, kind, slot).astype("int64"))):
            self._code.store(self.rows, (row, k), x)


def suppression(shape: Sequence[int | None], most: int | None) -> PrimFunc:
    """The candidates leave a heap one by one, so those that are never reached are never sorted."""
    s = Suppression(code := Builder(), shape, most)
    with each_row(code, s.images * s.classes, s.boxes) as row:
        image, kind = code.hold(row // s.classes), code.hold(row % s.classes)
        heap = Heap(code, s.boxes, "float32", is_better)
        kept = [code.local(s.slots + _GROUP, "float32") for _ in range(4)]
        left, count, first = (code.filled(1, 0, "int64") for _ in range(3))
        with code.loop(s.boxes) as i, code.when(s.scores(image, kind, i) > s.least_score):
            heap[left[0]] = s.scores(image, kind, i), i
            code.set(left, 0, left[0] + 1)
        heap.arrange(left[0])

        with while_(code, tir.And(left[0] > 0, count[0] < s.limit)):
            box = s.box(image, best := code.hold(heap[0][1]))
            code.set(left, 0, left[0] - 1)
            heap.pop(left[0])
            hits = code.filled(1, 0, "int32")
            code.set(first, 0, index(0))
            with while_(code, tir.And(first[0] < count[0], hits[0] == 0)):
                with code.loop(_GROUP) as i:
                    is_hit = overlaps([side[first[0] + i] for side in kept], box, s.most_overlap)
                    code.set(hits, 0, hits[0] + is_hit.astype("int32"))
                code.set(first, 0, first[0] + _GROUP)
            with code.when(hits[0] == 0):
                for side, value in zip(kept, box, strict=True):
                    # A new group starts as empty boxes.
                    with code.when(count[0] % _GROUP == 0), code.loop(_GROUP) as i:
                        code.set(side, count[0] + i, tir.const(0, "float32"))
                    code.set(side, count[0], value)
                code.store(s.chosen, (image, kind, count[0]), best)
                code.set(count, 0, count[0] + 1)
        code.store(s.counts, (image, kind), count[0])
    return sealed(code.function()).with_attr(STAGE, "boxes")


def selected_rows(shape: Sequence[int | None]) -> PrimFunc:
    rows, row = Rows(code := Builder(), shape), code.filled(1, 0, "int64")
    with code.loops(rows.images, rows.classes) as at, code.loop(rows.counts(*at)) as i:
        rows.write(row[0], at[0], at[1], i)
        code.set(row, 0, row[0] + 1)
    return sealed(code.function()).with_attr(STAGE, "rows")
