"""Global pools, instance norm and its gradient.

A team of threads loads a plane into its registers, adds up with warp shuffles, and writes from
those registers, so the plane is read once. A plane that is too large for that, or one of so few
that the GPU would idle, is split among teams. Then a second kernel merges their totals, and a
third writes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from ..._tvm import Expr, index, tir
from ...sizes import ceil_div, itemsize
from ..kernel import Kernel
from ..specs.array import Array
from ..tir import functions as fn
from ..tir.builder import Memory, Vector
from ..tir.indexing import Point
from ..tir.plane_statistics import PlaneSpec, sweep_of
from .builder import ThreadCode, split, widest
from .copy import each_vector
from .gpu import BLOCK, ENOUGH_BLOCKS, Gpu

_HELD_BYTES = 128
"""Of a thread's registers: loads enough in flight to keep memory busy."""
_LARGEST_TEAM = 512
"""Each of so many threads can have 128 registers, and half of them can hold the plane."""
_ABREAST = 8
"""Channels-last: threads that read neighbouring vectors of a pixel, which make a cache line."""
_WORTH_SPLITTING = 2048
"""Vectors. A team reads fewer in the time of the two more launches."""


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class _Teams:
    def __init__(self, spec: PlaneSpec, gpu: Gpu) -> None:
        self.code = ThreadCode(gpu)
        self.sweep = sweep = sweep_of(spec, self.code)
        self.array = array = sweep.array
        (images, channels), self.plane = array.shape[:2], array.shape[2:]
        self.lanes = widest(array.dtype, channels if array.last else sweep.size)
        self.width = self.lanes if array.last else 1
        """Channels of a thread."""
        self.abreast = math.gcd(channels // self.width, _ABREAST) if array.last else 1
        self.vectors = sweep.size * self.width // self.lanes
        self.tiles = channels // self.width // self.abreast
        vector_bytes = self.lanes * sweep.streams * itemsize(sweep.dtype)
        self.held = max(_HELD_BYTES // max(vector_bytes, 8), 1)

        # Several channels to a thread need registers for their totals.
        largest = min(gpu.threads, BLOCK if array.last else _LARGEST_TEAM) // self.abreast
        is_few = images * self.tiles < ENOUGH_BLOCKS // 2
        is_idle = is_few and self.vectors * self.abreast > _WORTH_SPLITTING
        if is_idle or self.vectors > 2 * self.held * largest:
            largest = gpu.block // self.abreast
        elif self.vectors > self.held * largest:
            self.held *= 2
        # Neighbours in a warp should read neighbouring cells before any reads a second.
        wanted = max(
            ceil_div(self.vectors, self.held), min(self.vectors, gpu.warp // 2 // self.abreast)
        )
        self.team = min(_power_of_two(wanted), largest)
        self.held = min(self.held, ceil_div(self.vectors, self.team))
        self.parts = ceil_div(self.vectors, self.team * self.held)
        self.threads = max(self.team * self.abreast, gpu.block)
        self.dtype = sweep.total_dtype(self.parts)
        self.combine, self.identity = fn.reduction(sweep.kind, sweep.dtype)

    def kernel(self) -> Kernel:
        code, sweep, (images, channels) = self.code, self.sweep, self.array.shape[:2]
        if self.parts == 1 and sweep.span == 1:
            self._measure(None)
        else:
            shape = (images, channels * self.parts)
            partial = [code.scratch(Array(shape, self.dtype)) for _ in range(sweep.count)]
            self._measure(partial)
            self._merge_and_write(partial)
        if sweep.concludes:
            with code.each(channels) as (channel,):
                sweep.conclude(channel)
        return code.kernel(sweep.name, sweep.output.array)

    def _measure(self, partial: Sequence[Memory] | None) -> None:
        """A spare team does the last one's work again, so that it too reaches every shuffle."""
        code, sweep, lanes = self.code, self.sweep, self.lanes
        grid = (self.array.shape[0], self.tiles, self.parts)
        per_block, teams = self.threads // self.team // self.abreast, math.prod(grid)
        # Left to choose, nvcc would spill a few of the totals to fit in one more block.
        unhurried = code.marked("tirx.launch_bounds_min_blocks_per_sm", 1)
        launch = code.launch(ceil_div(teams, per_block), self.threads)
        with launch as (block, thread), unhurried if self.array.last else nullcontext():
            team, member, column = split(thread, (per_block, self.team, self.abreast))
            team += block * per_block
            is_real = teams % per_block == 0 or team < teams
            n, tile, part = split(
                team if is_real is True else tir.min(team, index(teams - 1)), grid
            )
            first = (tile * self.abreast + column) * self.width

            def channel(v: Expr) -> Point:
                return Point((n, first + v))

            def vector(k: int) -> Expr:
                return (part * self.held + k) * self.team + member

            def is_inside(k: int) -> Expr:
                end = ((self.parts - 1) * self.held + k + 1) * self.team
                return end <= self.vectors or vector(k) < self.vectors

            def point(k: int, v: Expr) -> Point:
                i = (
                    vector(k)
                    if is_inside(k) is True
                    else tir.min(vector(k), index(self.vectors - 1))
                )
                return Point(
                    (n, first + v, i) if self.array.last else (n, first, i * lanes + v), self.plane
                )

            def load(k: int) -> list[Vector]:
                return code.vectors(lanes, lambda v: sweep.read(point(k, v)))

            held = [load(k) for k in range(self.held)]
            totals = self._sums(held, is_inside, channel)
            self._across_team(totals, thread, self.team, self.abreast)
            is_first = tir.all(tir.const(True) if is_real is True else is_real, member.equal(0))
            if partial or sweep.records:
                with code.when(is_first), code.lanes(self.width) as v:
                    if partial:
                        for memory, total in zip(partial, totals, strict=True):
                            code.write(
                                memory, Point((n, (first + v) * self.parts + part)), total[v]
                            )
                    else:
                        sweep.record(channel(v), [total[v] for total in totals])
            if partial or not sweep.writes:
                return
            coefficients = self._coefficients(totals, channel, thread, member)
            for k, inputs in enumerate(held):
                with code.when(is_real), code.when(is_inside(k)), code.lanes(lanes) as v:
                    own = [each[v if self.array.last else 0] for each in coefficients]
                    sweep.write(point(k, v), [each[v] for each in inputs], own)

    def _sums(
        self,
        held: Sequence[Sequence[Vector]],
        is_inside: Callable[[int], Expr],
        channel: Callable[[Expr], Point],
    ) -> list[Vector]:
        """What one thread holds is one chunk."""
        code, sweep, width = self.code, self.sweep, self.width

        def typical(v: Expr) -> list[Expr]:
            lanes = [v] if self.array.last else range(self.lanes)
            return sweep.centre(channel(v), [x[lane] for x, *_ in held for lane in lanes])

        centre = code.vectors(width, typical)
        sums = [code.filled(width, self.identity, sweep.dtype) for _ in range(sweep.count)]
        rows = code.filled(1, 0, "int32")
        for k, inputs in enumerate(held):
            with code.when(is_inside(k)):
                code.set(rows, 0, rows[0] + self.lanes // width)
                with code.lanes(self.lanes) as v:
                    own = v if self.array.last else 0
                    terms = sweep.terms([x[v] for x in inputs], [c[own] for c in centre])
                    for total, term in zip(sums, terms, strict=True):
                        code.set(total, own, self.combine(total[own], term))

        def merged(v: Expr) -> Sequence[Expr]:
            wide = [total[v].astype(self.dtype) for total in sums]
            return sweep.merged(
                channel(v), wide, rows[0].astype(self.dtype), [c[v] for c in centre]
            )

        return code.vectors(width, merged)

    def _across_team(self, totals: Sequence[Vector], thread: Expr, team: int, abreast: int) -> None:
        """Leave a team's totals in its first member, and in all if the team is within a warp."""
        code, warp = self.code, self.code.gpu.warp
        cells = [Vector(total.buffer, 1, v) for total in totals for v in range(total.lanes)]
        distance = abreast
        while distance < min(team * abreast, warp):
            for cell in cells:
                other = code.exchanged(cell[0].astype(_shuffled(self.dtype)), distance)
                code.set(cell, 0, self.combine(cell[0], other.astype(self.dtype)))
            distance *= 2
        if (warps := team * abreast // warp) <= 1:
            return
        row = self.threads // warp * abreast
        shared, place = (
            code.shared(len(cells) * row, self.dtype),
            thread // warp * abreast + thread % abreast,
        )
        with code.when(thread % warp < abreast):
            for i, cell in enumerate(cells):
                code.set(shared, i * row + place, cell[0])
        code.barrier()
        with code.when(thread % (team * abreast) < abreast), code.loop(warps - 1) as other:
            for i, cell in enumerate(cells):
                code.set(
                    cell, 0, self.combine(cell[0], shared[i * row + place + (other + 1) * abreast])
                )

    def _coefficients(
        self, totals: Sequence[Vector], channel: Callable[[Expr], Point], thread: Expr, member: Expr
    ) -> Sequence[Vector]:
        """Of a large team only the first member works them out: float64 is slow on some GPUs."""
        code, sweep, size = self.code, self.sweep, self.team * self.abreast

        def each(v: Expr) -> Sequence[Expr]:
            return sweep.coefficients(channel(v), [total[v] for total in totals])

        if size <= code.gpu.warp:
            return code.vectors(self.width, each)
        row = self.threads // self.team * self.width
        shared = code.shared(sweep.factors * row, sweep.dtype)
        place = (thread // size * self.abreast + thread % self.abreast) * self.width
        with code.when(member.equal(0)), code.lanes(self.width) as v:
            for i, value in enumerate(each(v)):
                code.set(shared, i * row + place + v, value)
        code.barrier()
        return code.vectors(
            self.width, lambda v: [shared[i * row + place + v] for i in range(sweep.factors)]
        )

    def _merge_and_write(self, partial: Sequence[Memory]) -> None:
        """A warp adds up the parts of a channel's group."""
        code, sweep, (images, channels) = self.code, self.sweep, self.array.shape[:2]
        warp, count = code.gpu.warp, sweep.span * self.parts
        factors = [
            code.scratch(Array((images, channels), sweep.dtype)) for _ in range(sweep.factors)
        ]
        with code.each(images, channels, warp) as (n, c, member):
            totals = [code.filled(1, self.identity, self.dtype) for _ in partial]
            with (
                code.loop(ceil_div(count, warp)) as step,
                code.when((i := step * warp + member) < count),
            ):
                for total, memory in zip(totals, partial, strict=True):
                    code.set(
                        total, 0, self.combine(total[0], memory(n, c // sweep.span * count + i))
                    )
            self._across_team(totals, member, warp, 1)
            with code.when(member.equal(0)):
                arguments = Point((n, c)), [total[0] for total in totals]
                if sweep.records:
                    sweep.record(*arguments)
                if sweep.writes:
                    for memory, value in zip(factors, sweep.coefficients(*arguments), strict=True):
                        code.write(memory, Point((n, c)), value)
        if sweep.writes:
            with each_vector(code, self.array) as (lanes, at), code.lanes(lanes) as v:
                own = [memory(*at(v).coordinates[:2]) for memory in factors]
                sweep.write(at(v), sweep.read(at(v)), own)


def _shuffled(dtype: str) -> str:
    return dtype if dtype.startswith("float") else "int32"


def kernel(spec: PlaneSpec, gpu: Gpu) -> Kernel:
    return _Teams(spec, gpu).kernel()
