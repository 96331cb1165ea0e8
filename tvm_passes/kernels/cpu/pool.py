"""The loops of max and average pools.

A block of one output row is straight code. It combines the window's rows first, in whole vectors
as they lie in memory, and then the columns, in registers. Which columns are padding is known for
each block, so borders cost nothing at run time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce

from ..._tvm import Expr, index, tir
from ...sizes import ceil_div, power_of_two
from ..kernel import Kernel
from ..specs import Axis, Pool
from ..tir import functions as fn
from ..tir.builder import Vector
from ..tir.formulas import Output, read_source
from ..tir.indexing import Lane, Point, divisor, nearest_input
from .builder import CpuBuilder, Elements, Place, halves
from .machine import Machine
from .tasks import TASK_ROW

_UNROLLED_ROWS = 9
_MAX_VECTORS = 160
"""Input vectors in all the straight code of a row. More would take too long to compile."""
_OUTSIDE = 1 << 62


def _as_float(count: Expr, dtype: str) -> Expr:
    """32-bit Arm has no instruction that converts 64 bits."""
    return count.astype("int32").astype(dtype)


def _within_one_vector(
    batches: Sequence[list[Elements]], vectors: Mapping[int, Vector], places: dict[int, Place]
) -> list[list[Elements]]:
    """The `vectors`, which are by their first elements, may overlap. A batch that lies within one
    takes all its elements from there, in fewer shuffles. They get new numbers in `places`."""
    found = list(batches)
    for i, batch in enumerate(batches):
        own = {element for window in batch for element in window}
        for start, vector in vectors.items():
            if own <= places.keys() & range(start, start + vector.lanes):
                offset = _OUTSIDE + 1 + i * (max(vectors) + vector.lanes)
                places |= {offset + element: (vector, element - start) for element in own}
                found[i] = [tuple(offset + element for element in window) for window in batch]
    return found


class _Loops:
    def __init__(self, spec: Pool, machine: Machine) -> None:
        self.spec, self.code = spec, CpuBuilder(machine)
        self.array = spec.source.array
        self.inputs = self.code.arguments(spec.source.formula.operands, "x")
        self.output = Output(self.code, spec.epilogue, self.array, spec.shape)
        self.combine, self.identity = fn.reduction(spec.kind, self.array.dtype, in_vectors=True)
        self.is_blocked = self.array.block > 1
        self.taps = math.prod(axis.taps for axis in spec.axes)
        self.place: Sequence[Expr] = ()
        """The image, the block of channels and the output row that code is being written for."""

    def rows(self, segments: int, segment: Callable[[Expr], None]) -> Kernel:
        """Channels that lie side by side in memory are the inner loop."""
        images, blocks = self.array.shape[0], self.array.blocks
        rows = [axis.output for axis in self.spec.axes[:-1]]
        elements = self.array.size + self.output.array.size * self.taps
        work = elements // self.code.machine.lanes("float32")
        if self.array.last:
            with self.code.grid((images, *rows, segments, blocks), work) as (n, *row, i, block):
                self.place = (n, block, *row)
                segment(i)
        elif self.is_blocked:
            # Each core takes the rows that the convolution before gave it.
            extent, *rest = *rows, segments
            size = ceil_div(extent, self.code.machine.cores)
            with (
                self.code.grid((images, ceil_div(extent, size), blocks), work) as (n, part, block),
                self.code.loops(self.code.share(extent, size, part), *rest) as (first, *at),
            ):
                *row, i = part * size + first, *at
                self.place = (n, block, *row)
                segment(i)
        else:
            with self.code.grid((images, blocks, *rows, segments), work) as (*self.place, i):
                segment(i)
        return self.code.kernel(self.spec.name, self.output.array)

    def point(self, row: Sequence[Expr], column: Expr, lane: Expr) -> Point:
        image, block, *_ = self.place
        if self.is_blocked:
            return Point((image, Lane.of(self.array, block, lane), *row, index(column)))
        return Point((image, block, *row, index(column + lane)))

    def read(self, taps: Sequence[Expr], column: Expr, lane: Expr, dtype: str) -> Expr:
        """From the row of the window that `taps` name. A row of padding gives the identity."""
        axes = list(zip(self.spec.axes, self.place[2:], taps, strict=False))
        row = [nearest_input(axis, i, tap) for axis, i, tap in axes]
        point = self.point(row, column, lane)
        value = read_source(self.spec.source, self.inputs, point).astype(dtype)
        # A maximum may as well read a row of its window twice.
        conditions = [
            condition
            for axis, i, tap in axes
            if self.spec.kind == "average" or axis.dilation > 1 or not axis.always_meets
            for condition in axis.conditions(i, tap)
        ]
        value = self.code.hold(value)
        if not conditions:
            return value
        identity = fn.like(self.identity, value)
        return self.code.hold(tir.Select(tir.all(*conditions), value, identity))

    def row_share(self, dtype: str) -> Expr:
        """One over the rows that an average counts."""
        axes = zip(self.spec.axes, self.place[2:], strict=False)
        count = index(math.prod(divisor(axis, i, self.spec.count_pads) for axis, i in axes))
        return tir.const(1, dtype) / _as_float(count, dtype)

    def write(self, column: Expr, total: Vector) -> None:
        with self.code.lanes(total.lanes) as lane:
            self.output.write(self.point(self.place[2:], column, lane), total[lane])


class _Blocks(_Loops):
    def __init__(self, spec: Pool, machine: Machine) -> None:
        super().__init__(spec, machine)
        self.axis = spec.axes[-1]
        self.dtype = spec.total_dtype(self.taps // self.axis.taps)
        self.pixels = 1 if self.is_blocked else machine.lanes(self.dtype)

    def window(self, position: int) -> Elements:
        elements = (self.axis.input_at(position, tap) for tap in range(self.axis.taps))
        end = _OUTSIDE if self.axis.stride else self.axis.end(position)
        return tuple(element if element < end else _OUTSIDE for element in elements)

    def vectors(self, outputs: int) -> int:
        """About how many a block of that many outputs reads in a row."""
        span = self.axis.input_at(outputs - 1, self.axis.taps - 1) - self.axis.input_at(0, 0) + 1
        return min(ceil_div(span, self.pixels), outputs * self.axis.taps)

    def plan(self) -> tuple[int, range, range]:
        """The outputs in a block, where blocks start, and those of them that meet no border."""
        axis, room = self.axis, self.code.machine.registers // 2
        if self.vectors(axis.output) <= 2 * room:
            return axis.output, range(1), range(0)
        size = power_of_two(min(axis.output, 16 * self.pixels))
        while size > 1 and self.vectors(size) > (room if size > self.pixels else 4 * room):
            size //= 2
        # The last block takes in a remainder that would not fill a vector.
        starts = range(0, axis.output - min(size, self.pixels) + 1, size)
        if not axis.stride:
            return size, starts, range(0)
        last = (axis.size - 1 - axis.input_at(0, axis.taps - 1)) // axis.stride - size + 1
        first = ceil_div(ceil_div(axis.before, axis.stride), size) * size
        return size, starts, range(first, min(last + 1, starts[-1]), size)

    def kernel(self) -> Kernel | None:
        code, (size, starts, inner) = self.code, self.plan()
        if (len(starts) - len(inner) + 1) * self.vectors(size) > _MAX_VECTORS:
            return None
        segments = max(len(inner) // ceil_div(TASK_ROW, size), 1)
        if self.is_blocked and len(self.spec.axes) == 1:
            segments = max(min(len(inner), code.machine.cores), 1)

        def borders(at: Sequence[int]) -> None:
            for start in at:
                self.block(start, self.axis.output if start == starts[-1] else start + size, 0)

        def segment(i: Expr) -> None:
            if not inner:
                return borders(starts)
            if inner[0]:
                with code.when(segments == 1 or i.equal(0)):
                    borders(range(0, inner[0], size))
            first = i * len(inner) // segments
            with code.loop((i + 1) * len(inner) // segments - first) as step:
                self.block(inner[0], inner[0] + size, (first + step) * size)
            with code.when(segments == 1 or i.equal(segments - 1)):
                borders(range(inner[-1] + size, starts.stop, size))

        return self.rows(segments, segment)

    def block(self, start: int, end: int, offset: Expr) -> None:
        """The outputs from `start + offset`, whose windows are like those from `start`."""
        code, axis = self.code, self.axis
        windows = [self.window(i) for i in range(start, end)]
        elements = sorted({i for window in windows for i in window if 0 <= i < axis.size})
        width = min(self.pixels, power_of_two(end - start))
        firsts = [min(i, end - width) for i in range(start, end, width)]
        if not elements:
            lanes = width * self.array.block
            totals = [code.filled(lanes, self.identity, self.dtype) for _ in firsts]
        elif self.is_blocked:
            totals = self.by_vector(windows, elements, offset * axis.stride)
        else:
            batches = [windows[i - start :][:width] for i in firsts]
            totals = self.by_lane(batches, elements, offset * axis.stride)
        if self.spec.kind == "average":
            share = code.hold(self.row_share(self.dtype))
            for i, first in enumerate(firsts):
                counts = (int(divisor(axis, first + j, self.spec.count_pads)) for j in range(width))
                shares = [1 / n if n else math.inf for n in counts] * self.array.block
                scale = code.constants(shares, self.dtype)
                totals[i] = code.map(lambda x, s: x * (s * share), totals[i], scale)
        for first, total in zip(firsts, totals, strict=True):
            self.write(first + offset, total)

    def columns(self, starts: Sequence[Sequence[Expr]], lanes: int) -> list[Vector]:
        """Vectors combined over the rows of the window. Each is `lanes` from each of its starts."""
        code, taps = self.code, [axis.taps for axis in self.spec.axes[:-1]]

        def read(tap: Sequence[Expr], pieces: Sequence[Expr]) -> Vector:
            vectors = code.vectors(
                lanes, lambda v: [self.read(tap, i, v, self.dtype) for i in pieces]
            )
            return code.joined(vectors)

        if math.prod(taps) <= _UNROLLED_ROWS:
            if not self.spec.source.remaps:
                self.fetch_ahead(
                    [pieces[0] for pieces in starts[:: code.per_line(lanes, self.array)]]
                )
            rows = (
                [read(tap, each) for tap in itertools.product(*map(range, taps))] for each in starts
            )
            return [reduce(partial(code.map, self.combine), vectors) for vectors in rows]
        totals = [code.filled(lanes * len(each), self.identity, self.dtype) for each in starts]
        with code.loops(*taps) as tap:
            for each, total in zip(starts, totals, strict=True):
                code.update(total, self.combine, read(tap, each))
        return totals

    def fetch_ahead(self, columns: Sequence[Expr]) -> None:
        """Prefetch for the window's last rows. The others were read for the output row before."""
        axes, array, step = self.spec.axes[:-1], self.array, 0
        if len(axes) > 1:
            # A window has rows in several planes, whose streams would run into each other.
            planes = axes[0].stride * math.prod(array.stored_shape[array.stored_axis(3) :])
            step = planes * array.itemsize
            step = step if step <= self.code.machine.l2_bytes // 4 else 0
        for tap in itertools.product(*(range(axis.taps)[-axis.stride :] for axis in axes)):
            row = list(map(Axis.input_at, axes, self.place[2:], tap))
            for column in columns:
                self.code.fetch_ahead(self.inputs, self.point(row, column, index(0)), least=step)

    def by_lane(
        self, batches: list[list[Elements]], elements: list[int], offset: Expr
    ) -> list[Vector]:
        """Inputs or outputs too few to fill a vector are taken as two halves that overlap."""
        lanes = min(self.pixels, power_of_two(elements[-1] + 1 - elements[0]))
        starts: list[int] = []
        homes = {}
        for element in elements:
            if not starts or element >= starts[-1] + lanes:
                starts.append(min(element, elements[-1] + 1 - lanes))
            homes[element] = (len(starts) - 1) * lanes + element - starts[-1]
        pieces = [start + offset for start in starts]
        vectors = self.columns([pieces] if lanes < self.pixels else [[i] for i in pieces], lanes)
        step, width = vectors[0].lanes, len(batches[0])
        places = {element: (vectors[i // step], i % step) for element, i in homes.items()}
        if self.axis.stride >= self.axis.taps and lanes == self.pixels:
            batches = _within_one_vector(batches, dict(zip(starts, vectors, strict=True)), places)
        if width == self.pixels:
            return self.code.reduced(batches, places, self.combine, self.identity, step)
        both = [window for batch in batches for window in batch]
        (total,) = self.code.reduced([both], places, self.combine, self.identity, step)
        return [Vector(total.buffer, width, start) for start in range(0, len(both), width)]

    def by_vector(self, windows: list[Elements], elements: list[int], offset: Expr) -> list[Vector]:
        code, lanes = self.code, self.array.block
        vectors = self.columns([[i + offset] for i in elements], lanes)
        columns = dict(zip(elements, vectors, strict=True))

        @cache
        def total(window: Elements) -> Vector:
            if len(window) < 2:
                return (
                    columns[window[0]] if window else code.filled(lanes, self.identity, self.dtype)
                )
            return code.map(self.combine, *map(total, halves(window)))

        return [total(tuple(i for i in window if i in columns)) for window in windows]


def by_blocks(spec: Pool, machine: Machine) -> Kernel | None:
    return _Blocks(spec, machine).kernel()


def by_outputs(spec: Pool, machine: Machine) -> Kernel:
    """For windows too wide to write out: one output at a time, in loops over its taps."""
    loops = _Loops(spec, machine)
    code, lanes, dtype = loops.code, loops.array.block, spec.total_dtype(loops.taps)
    last: Axis = spec.axes[-1]

    def output(i: Expr) -> None:
        total = code.filled(lanes, loops.identity, dtype)
        with (
            code.loops(*(axis.taps for axis in spec.axes)) as (*taps, tap),
            code.when_all(last.conditions(i, tap)),
            code.lanes(lanes) as lane,
        ):
            value = loops.read(taps, last.input_at(i, tap), lane, dtype)
            code.set(total, lane, loops.combine(total[lane], value))
        if spec.kind == "average":
            share = loops.row_share(dtype) / _as_float(divisor(last, i, spec.count_pads), dtype)
            code.update(total, lambda x: x * share)
        loops.write(i, total)

    return loops.rows(last.output, output)
