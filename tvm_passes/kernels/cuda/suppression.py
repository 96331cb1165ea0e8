"""Non-maximum suppression, with a block of threads for each image and class.

Each thread keeps a list of its share of the candidates. In a round, it drops those that the box
chosen last suppresses and offers the best that is left, and the block chooses the best offer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

from ..._tvm import Expr, PrimFunc, arguments, index, tir
from ..specs import Array
from ..tir.heap import Entry, while_
from ..tir.suppression import STAGE, Rows, Suppression, is_better, overlaps
from .builder import GpuBuilder, unless_empty
from .gpu import Gpu

_NO_BOX = (1 << 31) - 1


def in_place_of(func: PrimFunc, gpu: Gpu) -> PrimFunc:
    """For a kernel of `tir.suppression`, with the same arguments."""
    shapes = [
        [int(n) if isinstance(n, tir.IntImm) else None for n in each.shape]
        for each in arguments(func)
    ]
    if func.attrs[STAGE] == "rows":
        return unless_empty(_selected_rows(GpuBuilder(gpu), shapes[0]))
    return unless_empty(_suppression(GpuBuilder(gpu), shapes[1], shapes[-2][2]))


def _each_class(
    code: GpuBuilder, images: Expr, classes: Expr
) -> AbstractContextManager[tuple[Expr, Expr]]:
    """The row and the thread."""
    count = images * classes
    return code.launch(count if isinstance(count, int) else count.astype("int32"), code.gpu.block)


class _Best:
    """A score and its box, in a thread's registers."""

    def __init__(self, code: GpuBuilder) -> None:
        self._code = code
        self._score, self._box = (
            code.filled(1, -math.inf, "float32"),
            code.filled(1, _NO_BOX, "int32"),
        )

    @property
    def entry(self) -> Entry:
        return self._score[0], self._box[0]

    def offer(self, score: Expr, box: Expr) -> None:
        with self._code.when(is_better((score, box), self.entry)):
            self._code.set(self._score, 0, score)
            self._code.set(self._box, 0, box)

    def across_block(self, thread: Expr) -> None:
        code, warp = self._code, self._code.gpu.warp
        for bit in range(warp.bit_length() - 1):
            self.offer(*[code.exchanged(x, 1 << bit) for x in self.entry])
        warps = code.gpu.block // warp
        offers = code.shared(warps, "float32"), code.shared(warps, "int32")
        with code.when(thread % warp == 0):
            for shared, x in zip(offers, self.entry, strict=True):
                code.set(shared, thread // warp, x)
        code.barrier()
        with code.loop(warps) as i:
            # TVM cannot place barriers around a condition that reads shared memory.
            self.offer(*[code.hold(each[i]) for each in offers])
        code.barrier()


def _suppression(code: GpuBuilder, shape: Sequence[int | None], most: int | None) -> PrimFunc:
    s, threads = Suppression(code, shape, most), code.gpu.block
    lists = code.scratch(Array((s.images * s.classes, s.boxes), "int32"))
    with _each_class(code, s.images, s.classes) as (row, thread):
        image, kind = code.hold(row // s.classes), code.hold(row % s.classes)
        left, count, limit = (code.filled(1, 0, "int64") for _ in range(3))
        code.set(limit, 0, s.limit)
        last, last_corners = code.filled(1, _NO_BOX, "int32"), code.filled(4, 0, "float32")

        def keep(box: Expr) -> None:
            code.store(lists, (row, left[0] * threads + thread), box.astype("int32"))
            code.set(left, 0, left[0] + 1)

        with code.loop((s.boxes + threads - 1) // threads) as turn:
            box = turn * threads + thread
            with code.when(box < s.boxes), code.when(s.scores(image, kind, box) > s.least_score):
                keep(box)
        with while_(code, count[0] < limit[0]):
            best, listed = _Best(code), code.hold(left[0])
            code.set(left, 0, index(0))
            with code.loop(listed) as i:
                box = code.hold(lists(row, i * threads + thread))
                sides = [last_corners[k] for k in range(4)], s.box(image, box)
                with code.when(tir.And(box != last[0], tir.Not(overlaps(*sides, s.most_overlap)))):
                    keep(box)
                    best.offer(s.scores(image, kind, box.astype("int64")), box)
            best.across_block(thread)
            code.set(last, 0, best.entry[1])
            with code.when(last[0] == _NO_BOX):
                code.set(limit, 0, count[0])
            with code.otherwise():
                for k, side in enumerate(s.box(image, last[0])):
                    code.set(last_corners, k, side)
                with code.when(thread == 0):
                    code.store(s.chosen, (image, kind, count[0]), last[0])
                code.set(count, 0, count[0] + 1)
        with code.when(thread == 0):
            code.store(s.counts, (image, kind), count[0])
    return code.kernel("suppression", s.chosen.array).func


def _selected_rows(code: GpuBuilder, shape: Sequence[int | None]) -> PrimFunc:
    r, threads = Rows(code, shape), code.gpu.block
    with _each_class(code, r.images, r.classes) as (row, thread):
        first, count = code.filled(1, 0, "int64"), code.hold(r.counts.at(row))
        with code.loop(row) as earlier:
            code.set(first, 0, first[0] + r.counts.at(earlier))
        with code.loop((count + threads - 1) // threads) as turn:
            i = turn * threads + thread
            with code.when(i < count):
                r.write(first[0] + i, row // r.classes, row % r.classes, i)
    return code.kernel("selected_rows", r.rows.array).func
