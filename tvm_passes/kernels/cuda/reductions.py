"""Global pools, instance norm and its gradient.

A thread group loads a plane into its registers, adds up with warp shuffles, and writes from
those registers, so the plane is read once. A plane that is too large for that, or one of so few
that the GPU would idle, is split among groups. Then a second kernel merges their totals, and a
third writes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from ..._tvm import Expr, index, tir
from ...sizes import ceil_div, itemsize, power_of_two
from ..kernel import Kernel
from ..specs import Array
from ..tir import functions as fn
from ..tir.builder import Memory, Vector
from ..tir.indexing import Point
from ..tir.plane_statistics import ReductionSpec, reduction_of
from .builder import GpuBuilder, split, widest
from .copy import each_vector
from .gpu import BLOCK, ENOUGH_BLOCKS, Gpu

_HELD_BYTES = 128
"""Of the plane, in a thread's registers: enough loads in flight to keep memory busy."""
_LARGEST_GROUP = 512
"""Threads. Each can then have 128 registers, half of which can hold its part of the plane."""
_ABREAST = 8
"""Channels-last: threads that read neighbouring vectors of a pixel, which make a cache line."""
_WORTH_SPLITTING = 2048
"""Vectors to a plane. With fewer, a split saves less than its two more launches cost."""


class _ThreadGroups:
    def __init__(self, spec: ReductionSpec, gpu: Gpu) -> None:
        self.code = GpuBuilder(gpu)
        self.reduction = reduction = reduction_of(spec, self.code)
        self.array = array = reduction.array
        (images, channels), self.spatial = array.shape[:2], array.shape[2:]
        self.lanes = widest(array.dtype, channels if array.last else reduction.size)
        self.width = self.lanes if array.last else 1
        """Channels of a thread."""
        self.abreast = math.gcd(channels // self.width, _ABREAST) if array.last else 1
        self.vectors = reduction.size * self.width // self.lanes
        self.tiles = channels // self.width // self.abreast
        vector_bytes = self.lanes * reduction.streams * itemsize(reduction.dtype)
        self.held = max(_HELD_BYTES // max(vector_bytes, 8), 1)

        # Several channels to a thread need registers for their totals.
        largest = min(gpu.threads, BLOCK if array.last else _LARGEST_GROUP) // self.abreast
        is_few = images * self.tiles < ENOUGH_BLOCKS // 2
        is_idle = is_few and self.vectors * self.abreast > _WORTH_SPLITTING
        if is_idle or self.vectors > 2 * self.held * largest:
            largest = gpu.block // self.abreast
        elif self.vectors > self.held * largest:
            self.held *= 2
        # Neighbours in a warp should read neighbouring elements before any reads a second.
        half_warp = min(self.vectors, gpu.warp // 2 // self.abreast)
        wanted = max(ceil_div(self.vectors, self.held), half_warp)
        self.members = min(power_of_two(2 * wanted - 1), largest)
        self.held = min(self.held, ceil_div(self.vectors, self.members))
        self.parts = ceil_div(self.vectors, self.members * self.held)
        self.threads = max(self.members * self.abreast, gpu.block)
        self.dtype = reduction.total_dtype(self.parts)
        self.combine, self.identity = fn.reduction(reduction.kind, reduction.dtype)

    def kernel(self) -> Kernel:
        code, reduction, (images, channels) = self.code, self.reduction, self.array.shape[:2]
        if self.parts == 1 and reduction.group_size == 1:
            self._measure(None)
        else:
            shape = (images, channels * self.parts)
            partial = [code.scratch(Array(shape, self.dtype)) for _ in range(reduction.count)]
            self._measure(partial)
            self._merge_and_write(partial)
        if reduction.concludes:
            with code.each(channels) as (channel,):
                reduction.conclude(channel)
        return code.kernel(reduction.name, reduction.output.array)

    def _measure(self, partial: Sequence[Memory] | None) -> None:
        """A spare group does the last one's work again, so that it too reaches every shuffle."""
        code, reduction, lanes = self.code, self.reduction, self.lanes
        grid = (self.array.shape[0], self.tiles, self.parts)
        per_block, groups = self.threads // self.members // self.abreast, math.prod(grid)
        # Left to choose, nvcc would spill a few of the totals to fit in one more block.
        unhurried = code.marked("tirx.launch_bounds_min_blocks_per_sm", 1)
        launch = code.launch(ceil_div(groups, per_block), self.threads)
        with launch as (block, thread), unhurried if self.array.last else nullcontext():
            group, member, column = split(thread, (per_block, self.members, self.abreast))
            group += block * per_block
            is_real = groups % per_block == 0 or group < groups
            group = group if is_real is True else tir.min(group, index(groups - 1))
            n, tile, part = split(group, grid)
            first = (tile * self.abreast + column) * self.width

            def channel(v: Expr) -> Point:
                return Point((n, first + v))

            def vector(k: int) -> Expr:
                return (part * self.held + k) * self.members + member

            def is_inside(k: int) -> Expr:
                end = ((self.parts - 1) * self.held + k + 1) * self.members
                return end <= self.vectors or vector(k) < self.vectors

            def point(k: int, v: Expr) -> Point:
                i = vector(k)
                i = i if is_inside(k) is True else tir.min(i, index(self.vectors - 1))
                at = (n, first + v, i) if self.array.last else (n, first, i * lanes + v)
                return Point(at, self.spatial)

            def load(k: int) -> list[Vector]:
                return code.vectors(lanes, lambda v: reduction.read(point(k, v)))

            held = [load(k) for k in range(self.held)]
            totals = self._sums(held, is_inside, channel)
            self._across_group(totals, thread, self.members, self.abreast)
            is_first = tir.all(tir.const(True) if is_real is True else is_real, member.equal(0))
            if partial or reduction.records:
                with code.when(is_first), code.lanes(self.width) as v:
                    if partial:
                        for memory, total in zip(partial, totals, strict=True):
                            at = Point((n, (first + v) * self.parts + part))
                            code.write(memory, at, total[v])
                    else:
                        reduction.record(channel(v), [total[v] for total in totals])
            if partial or not reduction.writes:
                return
            coefficients = self._coefficients(totals, channel, thread, member)
            for k, inputs in enumerate(held):
                with code.when(is_real), code.when(is_inside(k)), code.lanes(lanes) as v:
                    own = [each[v if self.array.last else 0] for each in coefficients]
                    reduction.write(point(k, v), [each[v] for each in inputs], own)

    def _sums(
        self,
        held: Sequence[Sequence[Vector]],
        is_inside: Callable[[int], Expr],
        channel: Callable[[Expr], Point],
    ) -> list[Vector]:
        """What one thread holds is one chunk."""
        code, reduction, width = self.code, self.reduction, self.width

        def typical(v: Expr) -> list[Expr]:
            lanes = [v] if self.array.last else range(self.lanes)
            return reduction.centre(channel(v), [x[lane] for x, *_ in held for lane in lanes])

        centre = code.vectors(width, typical)
        sums = [code.filled(width, self.identity, reduction.dtype) for _ in range(reduction.count)]
        rows = code.filled(1, 0, "int32")
        for k, inputs in enumerate(held):
            with code.when(is_inside(k)):
                code.set(rows, 0, rows[0] + self.lanes // width)
                with code.lanes(self.lanes) as v:
                    own = v if self.array.last else 0
                    terms = reduction.terms([x[v] for x in inputs], [c[own] for c in centre])
                    for total, term in zip(sums, terms, strict=True):
                        code.set(total, own, self.combine(total[own], term))

        def merged(v: Expr) -> Sequence[Expr]:
            wide = [total[v].astype(self.dtype) for total in sums]
            count = rows[0].astype(self.dtype)
            return reduction.merged(channel(v), wide, count, [c[v] for c in centre])

        return code.vectors(width, merged)

    def _across_group(
        self, totals: Sequence[Vector], thread: Expr, members: int, abreast: int
    ) -> None:
        """Leave a group's totals in its first member, and in all if the group is within a warp."""
        code, warp = self.code, self.code.gpu.warp
        elements = [Vector(total.buffer, 1, v) for total in totals for v in range(total.lanes)]
        distance = abreast
        while distance < min(members * abreast, warp):
            for element in elements:
                other = code.exchanged(element[0].astype(_shuffled(self.dtype)), distance)
                code.set(element, 0, self.combine(element[0], other.astype(self.dtype)))
            distance *= 2
        if (warps := members * abreast // warp) <= 1:
            return
        row = self.threads // warp * abreast
        shared = code.shared(len(elements) * row, self.dtype)
        place = thread // warp * abreast + thread % abreast
        with code.when(thread % warp < abreast):
            for i, element in enumerate(elements):
                code.set(shared, i * row + place, element[0])
        code.barrier()
        with code.when(thread % (members * abreast) < abreast), code.loop(warps - 1) as other:
            for i, element in enumerate(elements):
                theirs = shared[i * row + place + (other + 1) * abreast]
                code.set(element, 0, self.combine(element[0], theirs))

    def _coefficients(
        self, totals: Sequence[Vector], channel: Callable[[Expr], Point], thread: Expr, member: Expr
    ) -> Sequence[Vector]:
        """In a large group only the first thread computes these: float64 is slow on some GPUs."""
        code, reduction, size = self.code, self.reduction, self.members * self.abreast

        def each(v: Expr) -> Sequence[Expr]:
            return reduction.coefficients(channel(v), [total[v] for total in totals])

        if size <= code.gpu.warp:
            return code.vectors(self.width, each)
        row = self.threads // self.members * self.width
        shared = code.shared(reduction.factors * row, reduction.dtype)
        place = (thread // size * self.abreast + thread % self.abreast) * self.width
        with code.when(member.equal(0)), code.lanes(self.width) as v:
            for i, value in enumerate(each(v)):
                code.set(shared, i * row + place + v, value)
        code.barrier()
        starts = [i * row + place for i in range(reduction.factors)]
        return code.vectors(self.width, lambda v: [shared[start + v] for start in starts])

    def _merge_and_write(self, partial: Sequence[Memory]) -> None:
        """A warp adds up the parts of the channels that share statistics."""
        code, reduction, (images, channels) = self.code, self.reduction, self.array.shape[:2]
        warp, count = code.gpu.warp, reduction.group_size * self.parts
        by_channel = Array((images, channels), reduction.dtype)
        factors = [code.scratch(by_channel) for _ in range(reduction.factors)]
        with code.each(images, channels, warp) as (n, c, member):
            totals = [code.filled(1, self.identity, self.dtype) for _ in partial]
            with (
                code.loop(ceil_div(count, warp)) as step,
                code.when((i := step * warp + member) < count),
            ):
                for total, memory in zip(totals, partial, strict=True):
                    value = memory(n, c // reduction.group_size * count + i)
                    code.set(total, 0, self.combine(total[0], value))
            self._across_group(totals, member, warp, 1)
            with code.when(member.equal(0)):
                arguments = Point((n, c)), [total[0] for total in totals]
                if reduction.records:
                    reduction.record(*arguments)
                if reduction.writes:
                    coefficients = reduction.coefficients(*arguments)
                    for memory, value in zip(factors, coefficients, strict=True):
                        code.write(memory, Point((n, c)), value)
        if reduction.writes:
            with each_vector(code, self.array) as (lanes, at), code.lanes(lanes) as v:
                own = [memory(*at(v).coordinates[:2]) for memory in factors]
                reduction.write(at(v), reduction.read(at(v)), own)


def _shuffled(dtype: str) -> str:
    return dtype if dtype.startswith("float") else "int32"


def kernel(spec: ReductionSpec, gpu: Gpu) -> Kernel:
    return _ThreadGroups(spec, gpu).kernel()
