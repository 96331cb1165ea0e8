"""Parts of a tensor that a thread keeps in its own scratch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from ...._tvm import Analyzer, Expr, index
from ...specs import Array, Formula, Source
from ...tir.builder import Memory
from ...tir.formulas import evaluate, read_source
from ...tir.functions import rounded
from ...tir.indexing import Lane, Point, clamped, ravel
from ..builder import CpuBuilder
from ..narrowing import narrows, store_run


@dataclass(frozen=True, eq=False)
class Region:
    """Memory that holds a tensor from the stored index `origin` on. With none, it holds it all."""

    memory: Memory
    origin: Sequence[Expr] = ()

    def _index(self, point: Point) -> list[Expr]:
        if point.spatial and point.spatial[1:] == self.memory.array.shape[3:]:
            # Its rows are as long as the tensor's, so a position needs no division.
            *outer, position = point.coordinates
            point = Point((*outer, *[0] * (len(point.spatial) - 1), position))
        axes = zip_longest(point.index(self.memory.array), self.origin, fillvalue=0)
        # TVM's analysis of regions divides by zero if a variable is left to cancel.
        return [Analyzer().simplify(index(i - first)) for i, first in axes]

    def offset(self, point: Point) -> Expr:
        return ravel(self._index(point), self.memory.array.stored_shape)

    def read(self, point: Point) -> Expr:
        return self.memory.at(self.offset(point))

    def write(self, code: CpuBuilder, point: Point, value: Expr) -> None:
        code.store(self.memory, self._index(point), rounded(value, self.memory.array.dtype))


def staged(
    code: CpuBuilder,
    source: Source,
    inputs: Sequence[Memory],
    array: Array,
    origin: Sequence[Expr],
    channel_of: Callable[[Expr, Expr], Expr] | None = None,
) -> Region:
    """Compute part of a source, borders included, into scratch. `array` may be flat in space.

    `channel_of` says which channel each block and lane holds, if they are not in order.
    """
    scratch, (image, first, *corner), width = code.scratch(array), origin, array.shape[-1]
    spatial = source.shape[2:] if len(array.shape) < len(source.shape) else None
    inner, before = source.without_last_pads() if array.block == 1 and not spatial else (source, 0)

    is_wider = 1 < source.block < array.block and not source.array.last and not channel_of
    lanes = source.block if is_wider else array.block
    parts = array.block // lanes

    def copy(read: Source, shift: int, start: Expr, end: Expr) -> None:
        with code.loop(end - start) as i, code.unrolled(parts) as part, code.lanes(lanes) as lane:
            element = [a + b for a, b in zip(corner, (*row, start + i - shift), strict=True)]
            number = (first + block) * parts + part
            if source.array.blocks % parts:
                number = clamped(number, source.array.blocks - 1)
            own = Lane(number, lane, lanes) if lanes > 1 else number
            channel = channel_of(block, lane) if channel_of else own
            value = read_source(read, inputs, Point((image, channel, *element), spatial))
            at = (0, block, *row, start + i, part * lanes + lane)[: len(array.stored_shape)]
            code.store(scratch, at, value.astype(array.dtype))

    def computed(formula: Formula, i: Expr, lane: Expr) -> Expr:
        element = [a + b for a, b in zip(corner, (*row, i), strict=True)]
        point = Point((image, Lane(first + block, lane, lanes), *element), spatial)
        return evaluate(formula, inputs, point)

    with code.loops(array.blocks, *array.shape[2:-1]) as (block, *row):
        if (
            not source.remaps
            and array.block == source.block
            and not channel_of
            and narrows(source.formula, scratch)
        ):
            offset = ravel((0, block, *row, 0, 0), array.stored_shape)
            store_run(code, source.formula, computed, scratch, offset, width)
        elif inner == source:
            copy(source, 0, 0, width)
        else:
            # LLVM vectorises the part of a plain row that tests for no border.
            edges = before - corner[-1], before + inner.shape[-1] - corner[-1]
            start, end = (code.number(clamped(edge, width)) for edge in edges)
            copy(source, 0, 0, start)
            copy(inner, before, start, end)
            copy(source, 0, end, width)
    return Region(scratch, origin)
