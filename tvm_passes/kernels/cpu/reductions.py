"""The loops of global pools, instance norm and its gradient.

A vector is a block of channels at one pixel or, in the plain layout, pixels of one channel. A tile
is the channels whose totals make one vector: a block, or as many small planes as stay in L1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..._tvm import Expr, index
from ...sizes import ceil_div, itemsize, power_of_two
from ..kernel import Kernel
from ..tir import functions as fn
from ..tir.builder import Vector
from ..tir.indexing import Lane, Point, tile_start
from ..tir.plane_statistics import ReductionSpec, reduction_of
from .builder import CpuBuilder, Place
from .machine import Machine
from .tasks import PARALLEL_WORK, keeps_cores_busy

_CHAINS = 4
"""Independent sums, which hide the latency of an add."""
_CHUNK = 32 * _CHAINS
"""Vectors added in the working dtype: few enough to be accurate, enough to hide the merge."""
_TILE_BYTES = 8 << 10


@dataclass(frozen=True, eq=False)
class _Planes:
    """The planes that one vector reads."""

    image: Expr
    channel: Callable[[Expr], Expr | Lane]
    """Gives the channel of a lane."""


class _Loops:
    def __init__(self, spec: ReductionSpec, machine: Machine) -> None:
        self.code = CpuBuilder(machine)
        self.reduction = reduction = reduction_of(spec, self.code)
        self.array = array = reduction.array
        (images, channels), lanes = array.shape[:2], machine.lanes(reduction.dtype)
        self.pixels = 1 if array.block > 1 else min(lanes, power_of_two(reduction.size))
        self.lanes = self.pixels * array.block
        fitting = power_of_two(_TILE_BYTES // reduction.size // itemsize(reduction.dtype))
        self.width = array.block if array.block > 1 else math.gcd(channels, lanes, fitting)
        self.tiles = ceil_div(channels, self.width)
        self.vectors, self.tail = divmod(reduction.size, self.pixels)
        self.chunks = (self.vectors - 1) // _CHUNK
        """Full chunks. One more has what is left, which is at least a vector."""
        self.dtype = reduction.total_dtype(self.chunks + 1)
        self.combine, self.identity = fn.reduction(reduction.kind, reduction.dtype, in_vectors=True)
        self.work = array.size // lanes * (reduction.count + reduction.writes)

        # A thread that owns whole groups finds them in its cache the second time. With too few to
        # go round, the threads share each plane's chunks instead.
        slab = math.lcm(reduction.group_size, self.width)
        is_whole = reduction.group_size == 1 or channels % slab == 0
        self.slab = slab // self.width if is_whole else self.tiles
        tasks = images * self.tiles // self.slab
        self.is_owned = self.work < PARALLEL_WORK or keeps_cores_busy(tasks, machine)
        parts = machine.cores // math.gcd(images * self.tiles, machine.cores)
        self.parts = 1 if self.is_owned else max(min(parts, self.chunks), 1)

    def kernel(self) -> Kernel:
        code, reduction, (images, channels) = self.code, self.reduction, self.array.shape[:2]
        if self.is_owned:
            with code.grid((images, self.tiles // self.slab), self.work) as (n, slab):
                self._reduce(n, 1, slab * self.slab, self.slab, 0)
        else:
            self._reduce(index(0), images, index(0), self.tiles, self.work)
        if reduction.concludes:
            with code.loop(channels) as channel:
                reduction.conclude(channel)
        return code.kernel(reduction.name, reduction.output.array)

    def _reduce(self, image: Expr, images: int, tile: Expr, tiles: int, work: int) -> None:
        code, reduction, row = self.code, self.reduction, tiles * self.width
        channels = min(row, self.array.shape[1])
        memory = code.local(images * reduction.count * self.parts * row, self.dtype)

        def totals(n: Expr, part: Expr, t: Expr) -> list[Vector]:
            start = tile_start(t, self.width, channels) if self.array.last else t * self.width
            rows = ((n * reduction.count + k) * self.parts + part for k in range(reduction.count))
            return [Vector(memory.buffer, self.width, i * row + start) for i in rows]

        with code.grid((images, tiles, self.parts), work) as (n, t, part):
            measured = self._measure(image + n, tile + t, part)
            for total, value in zip(totals(n, part, t), measured, strict=True):
                code.update(total, lambda _, new: new, value)
        if self.parts > 1 or reduction.group_size > 1:
            size = reduction.group_size
            with code.loops(images * reduction.count, channels // size) as (i, group):
                self._merge(replace(memory, start=i * self.parts * row + group * size), row)
        parts = self.parts if reduction.writes else 1
        with code.grid((images, tiles, parts), work * reduction.writes) as (n, t, part):
            self._use(image + n, tile + t, part, totals(n, 0, t))

    def _merge(self, group: Vector, row: int) -> None:
        """Give each channel, in the first part, the total of its group over all the parts."""
        code = self.code
        total = code.filled(1, self.identity, self.dtype)
        with code.loops(self.parts, self.reduction.group_size) as (part, i):
            code.set(total, 0, self.combine(total[0], group[part * row + i]))
        with code.loop(self.reduction.group_size) as i:
            code.set(group, i, total[0])

    def _channel(self, tile: Expr, lane: Expr) -> Expr | Lane:
        return Lane.of(self.array, tile, lane) if self.array.block > 1 else tile * self.width + lane

    def _planes(self, image: Expr, tile: Expr, i: Expr) -> _Planes:
        return _Planes(image, lambda lane: self._channel(tile, lane if self.array.block > 1 else i))

    def _point(self, planes: _Planes, pixel: Expr, lane: Expr) -> Point:
        pixel = index(pixel if self.array.block > 1 else pixel + lane)
        return Point((planes.image, planes.channel(lane), pixel), self.array.shape[2:])

    def _share(self, part: Expr, count: int) -> tuple[Expr, Expr]:
        """Where a part's share of `count` things starts, and how many it is."""
        if self.parts == 1:
            return 0, count
        start = part * count // self.parts
        return start, (part + 1) * count // self.parts - start

    def _is_last(self, part: Expr) -> Expr:
        return self.parts == 1 or part.equal(self.parts - 1)

    def _measure(self, image: Expr, tile: Expr, part: Expr) -> list[Vector]:
        """The totals of a tile, over a part of its pixels."""
        code, width, lanes = self.code, self.width, self.lanes
        if self.array.block > 1:
            return self._by_lane(self._planes(image, tile, 0), part)
        rows = [code.local(width * lanes, self.dtype) for _ in range(self.reduction.count)]
        with code.loop(width) as i:
            sums = self._by_lane(self._planes(image, tile, i), part)
            for row, value in zip(rows, sums, strict=True):
                code.update(Vector(row.buffer, lanes, i * lanes), lambda _, new: new, value)

        def across(row: Vector) -> Vector:
            step = min(lanes, code.machine.lanes(self.dtype))
            places: dict[int, Place] = {}
            for i in range(width):
                vector, *others = (
                    Vector(row.buffer, step, i * lanes + j) for j in range(0, lanes, step)
                )
                for other in others:
                    vector = code.map(self.combine, vector, other)
                places |= {i * step + lane: (vector, lane) for lane in range(step)}
            planes = [tuple(range(i * step, (i + 1) * step)) for i in range(width)]
            return code.reduced([planes], places, self.combine, self.identity, step)[0]

        return [across(row) for row in rows]

    def _by_lane(self, planes: _Planes, part: Expr) -> list[Vector]:
        code, done = self.code, self.chunks * _CHUNK
        if not self.chunks:
            return self._chunk(planes, 0, self.vectors, self.tail)
        sums = range(self.reduction.count)
        totals = [code.filled(self.lanes, self.identity, self.dtype) for _ in sums]

        def add(sums: Sequence[Vector]) -> None:
            for total, value in zip(totals, sums, strict=True):
                code.update(total, self.combine, value)

        start, count = self._share(part, self.chunks)
        with code.loop(count) as i:
            add(self._chunk(planes, (start + i) * _CHUNK, _CHUNK, 0))
        with code.when(self._is_last(part)):
            add(self._chunk(planes, done, self.vectors - done, self.tail))
        return totals

    def _chunk(self, planes: _Planes, first: Expr, count: int, tail: int) -> list[Vector]:
        """`count` vectors and then `tail` pixels, which are the end of a vector that overlaps."""
        code, reduction, lanes = self.code, self.reduction, self.lanes

        def start(v: Expr) -> list[Expr]:
            pixels = ((first + i) * self.pixels for i in range(min(count, _CHAINS)))
            elements = [reduction.read(self._point(planes, pixel, v))[0] for pixel in pixels]
            return reduction.centre(Point((planes.image, planes.channel(v))), elements)

        def terms(pixel: Expr, chain: int = 0) -> list[Vector]:
            def each(v: Expr) -> Sequence[Expr]:
                inputs = reduction.read(self._point(planes, pixel, v))
                return reduction.terms(inputs, [vector[v] for vector in centre])

            if chain % code.per_line(lanes, self.array) == 0:
                code.fetch_ahead(reduction.inputs, self._point(planes, pixel, index(0)))
            return code.vectors(lanes, each)

        def add(chain: Sequence[Vector], values: Sequence[Vector]) -> None:
            for total, value in zip(chain, values, strict=True):
                code.update(total, self.combine, value)

        centre = code.vectors(lanes, start)
        chains = [terms((first + i) * self.pixels, i) for i in range(min(count, _CHAINS))]
        steps, rest = divmod(count - len(chains), _CHAINS)
        if steps:
            with code.loop(steps) as step:
                for i, chain in enumerate(chains):
                    add(chain, terms((first + (step + 1) * _CHAINS + i) * self.pixels, i))
        for i in range(rest):
            add(chains[i], terms((first + count - rest + i) * self.pixels))
        is_new = [lane >= lanes - tail for lane in range(lanes)]
        if tail:
            last = [
                [(vector, lane) if new else None for lane, new in enumerate(is_new)]
                for vector in terms(reduction.size - lanes)
            ]
            add(chains[-1], [code.gathered(each, self.identity, reduction.dtype) for each in last])
        while len(chains) > 1:
            add(chains[-2], chains[-1])
            chains = [chains[-2], *chains[:-2]]
        rows = code.constants([count + new for new in is_new], self.dtype)

        def merged(v: Expr) -> Sequence[Expr]:
            sums = [vector[v].astype(self.dtype) for vector in chains[0]]
            channel = Point((planes.image, planes.channel(v)))
            return reduction.merged(channel, sums, rows[v], [vector[v] for vector in centre])

        return code.vectors(lanes, merged)

    def _use(self, image: Expr, tile: Expr, part: Expr, totals: Sequence[Vector]) -> None:
        code, reduction = self.code, self.reduction

        def arguments(v: Expr) -> tuple[Point, list[Expr]]:
            return Point((image, self._channel(tile, v))), [total[v] for total in totals]

        if reduction.records:
            is_once = not reduction.writes or self._is_last(part)
            with code.when(is_once), code.lanes(self.width) as v:
                reduction.record(*arguments(v))
        if not reduction.writes:
            return
        coefficients = code.vectors(self.width, lambda v: reduction.coefficients(*arguments(v)))
        with code.loop(1 if self.array.block > 1 else self.width) as i:
            if self.array.block == 1:
                coefficients = code.vectors(self.lanes, lambda _: [c[i] for c in coefficients])
            self._write(self._planes(image, tile, i), part, coefficients)

    def _write(self, planes: _Planes, part: Expr, coefficients: Sequence[Vector]) -> None:
        code, reduction = self.code, self.reduction

        def write(pixel: Expr) -> None:
            with code.lanes(self.lanes) as v:
                point = self._point(planes, pixel, v)
                reduction.write(point, reduction.read(point), [each[v] for each in coefficients])

        start, count = self._share(part, self.vectors)
        with code.loop(count) as i:
            point = self._point(planes, (start + i) * self.pixels, index(0))
            code.fetch_ahead([reduction.output.memory], point, to_write=True)
            write((start + i) * self.pixels)
        if self.tail:
            with code.when(self._is_last(part)):
                write(reduction.size - self.pixels)


def kernel(spec: ReductionSpec, machine: Machine) -> Kernel:
    return _Loops(spec, machine).kernel()
