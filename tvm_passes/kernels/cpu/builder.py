"""The loop builder for a CPU: prefetches, threads, and shuffles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from ..._tvm import Expr, dtype_of, index, llvm_intrinsic, prefetch, sealed, tir
from ..._tvm.nodes import on_stack
from ...sizes import ceil_div, power_of_two
from ..kernel import Kernel
from ..packing import Packing
from ..specs import Array
from ..tir.builder import Builder, Memory, Vector
from ..tir.divisions import with_safe_divisions
from ..tir.indexing import Point, ravel, unravel
from ..tir.lets import without_lets
from .machine import Machine
from .tasks import PARALLEL_WORK

LINE = 64
"""Bytes of a cache line."""
_TASKS_PER_CORE = 16
"""So many that an uneven split among the cores costs little."""
_AHEAD_BYTES = 8 << 10
"""How far to prefetch: a quarter of the smallest L1, and more than arrives during a miss."""

Place = tuple[Vector, int]
"""A vector, and a lane of it."""
Elements = tuple[int, ...]


def halves(window: Elements) -> tuple[Elements, Elements]:
    """A head whose length is a power of two, and the rest."""
    cut = power_of_two(len(window) - 1)
    return window[:cut], window[cut:]


def whole(vector: Vector) -> Expr:
    if vector.lanes == 1:
        return vector[0]
    return vector.buffer[tir.Ramp(index(vector.start), index(1), vector.lanes)]


class CpuBuilder(Builder):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self._grids: list[str] = []

    def kernel(self, name: str, output: Array, *weights: Packing, **plan: object) -> Kernel:
        func = without_lets(with_safe_divisions(on_stack(self.function())))
        plan["tasks"] = ", then ".join(self._grids)
        return Kernel(name, sealed(func), output, weights, plan)

    @contextmanager
    def grid(self, extents: Sequence[int], work: int) -> Iterator[tuple[Expr, ...]]:
        """Nested loops. If `work` vector operations are worth it, threads share the outer ones."""
        shared, enough = 0, _TASKS_PER_CORE * self.machine.cores
        while work >= PARALLEL_WORK and shared < len(extents):
            if math.prod(extents[: (shared := shared + 1)]) >= enough:
                break
        self._grids.append(f"{math.prod(extents[:shared])} for a grid of {tuple(extents)}")
        tasks = self.loop(math.prod(extents[:shared]), tir.ForKind.PARALLEL)
        with tasks as task, self.loops(*extents[shared:]) as inner:
            yield (*unravel(task, extents[:shared]), *inner)

    def scratch(self, array: Array) -> Memory:
        """TVM shrinks a buffer to the part that is used, even where that depends on a number that
        is not yet computed. A store to each end keeps the whole."""
        memory = super().scratch(array)
        for end in 0, array.size - 1:
            self.assign(memory.buffer, [index(end)], tir.const(0, array.dtype))
        return memory

    def is_large(self, memory: Memory) -> bool:
        """Whether `memory` is too large to be still in the core's cache from the last kernel."""
        return memory.array.bytes > self.machine.l2_bytes // 2

    @staticmethod
    def per_line(lanes: int, array: Array) -> int:
        """How many vectors in a row one prefetch serves."""
        return max(LINE // (lanes * array.itemsize), 1)

    def fetch_ahead(
        self, memories: Sequence[Memory], point: Point, to_write: bool = False, least: int = 0
    ) -> None:
        """Prefetch past `point`, by at `least` so many bytes, as a loop streams. The core's own
        prefetcher stops at a page."""
        large, level = list(filter(self.is_large, memories)), 1 + (least > _AHEAD_BYTES)
        for memory in large:
            array, ahead = memory.array, max(_AHEAD_BYTES // (len(large) + to_write), least)
            position = ravel(point.index(array, broadcast=True), array.stored_shape)
            self.emit(prefetch(memory.at(position + ahead // array.itemsize), to_write, level))

    def fetch_all(self, memory: Memory, start: Expr, size: int) -> None:
        """Prefetch into L2, where it displaces nothing that the loop at hand needs."""
        line = LINE // memory.array.itemsize
        with self.unrolled(ceil_div(size, line)) as i:
            self.emit(prefetch(memory.at(start + i * line), False, level=2))

    def constants(self, values: Sequence[float], dtype: str) -> Vector:
        each = {value: self.filled(len(values), value, dtype) for value in dict.fromkeys(values)}
        return self.gathered([(each[value], i) for i, value in enumerate(values)], 0, dtype)

    def gathered(self, places: Sequence[Place | None], fill: float, dtype: str) -> Vector:
        """A vector of the values in `places`, and `fill` where there is none."""
        sources = list(dict.fromkeys(place[0] for place in places if place))
        if not sources:
            return self.filled(len(places), fill, dtype)
        first = sources[0]
        if places == [(first, lane) for lane in range(first.lanes)]:
            return first
        if len(places) == 1:
            return self.vector(1, lambda _: first[places[0][1]] if places[0] else None)
        parts, starts, end = [], {}, 0
        for source in sources:
            parts.append(whole(source))
            starts[source], end = end, end + source.lanes
        if not all(places):
            parts.append(whole(self.filled(first.lanes, fill, dtype)))
        lanes = [tir.const(starts[p[0]] + p[1] if p else end, "int32") for p in places]
        vector = self.local(len(lanes), dtype)
        self.assign(vector.buffer, whole(vector).indices, tir.Shuffle(parts, lanes))
        return vector

    def fenced(self, vector: Vector) -> Vector:
        """The same floats, of which LLVM cannot tell how they were made."""
        dtype, result = dtype_of(whole(vector)), self.local(vector.lanes, dtype_of(vector[0]))
        value = llvm_intrinsic(dtype, "llvm.arithmetic.fence", whole(vector))
        self.assign(result.buffer, whole(result).indices, value)
        return result

    def joined(self, vectors: Sequence[Vector]) -> Vector:
        places = [(vector, lane) for vector in vectors for lane in range(vector.lanes)]
        return self.gathered(places, 0, dtype_of(vectors[0][0]))

    def transposed(self, rows: Sequence[Vector], dtype: str) -> Sequence[Vector]:
        """A square. Each round swaps one bit between the number of a vector and that of a lane."""
        side = len(rows)
        for bit in (1 << n for n in range(side.bit_length() - 1)):
            swapped = (
                [(rows[i & ~bit | v & bit], v & ~bit | i & bit) for v in range(side)]
                for i in range(side)
            )
            rows = [self.gathered(places, 0, dtype) for places in swapped]
        return rows

    def across_lanes(
        self, vectors: Sequence[Vector], combine: Callable[[Expr, Expr], Expr], dtype: str
    ) -> Vector:
        """A vector whose lane `i` is all the lanes of `vectors[i]` combined. Each round combines
        neighbouring lanes, and so makes one vector of two. Both counts are powers of two."""
        count = len(vectors)
        while len(vectors) > 1 or vectors[0].lanes > count:
            pairs = [vectors[i : i + 2] for i in range(0, len(vectors), 2)]
            places = [[(x, lane) for x in pair for lane in range(x.lanes)] for pair in pairs]
            vectors = [
                self.map(combine, *(self.gathered(each[odd::2], 0, dtype) for odd in (0, 1)))
                for each in places
            ]
        return vectors[0]

    def reduced(
        self,
        batches: Sequence[Sequence[Elements]],
        places: Mapping[int, Place],
        combine: Callable[[Expr, Expr], Expr],
        identity: float,
        lanes: int,
    ) -> list[Vector]:
        """For each batch a vector, with a lane for each of its windows, all of one length.

        A window is its `halves` combined. Neighbouring windows share such parts, which are computed
        once, in vectors of at most `lanes`.
        """
        dtype = dtype_of(next(iter(places.values()))[0][0])
        known: dict[Elements, Place] = {(element,): place for element, place in places.items()}

        def gather(windows: Sequence[Elements]) -> Vector:
            vector = self.gathered([known.get(window) for window in windows], identity, dtype)
            # LLVM would shuffle a maximum's bits as integers, and then not find x86's instruction.
            is_x86_max = identity == -math.inf and self.machine.scalars == "memory"
            return self.fenced(vector) if is_x86_max and vector.lanes > 1 else vector

        def compute(windows: Sequence[Elements]) -> Vector:
            if len(windows[0]) == 1:
                return gather(windows)
            return self.map(combine, *map(gather, zip(*map(halves, windows), strict=True)))

        parts: dict[int, set[Elements]] = {}
        work = [window for batch in batches for window in batch]
        while work:
            for part in halves(work.pop()):
                if len(part) > 1 and part not in parts.setdefault(len(part), set()):
                    parts[len(part)].add(part)
                    work.append(part)
        for _, equal in sorted(parts.items()):
            windows = sorted(equal)
            width = min(lanes, power_of_two(2 * len(windows) - 1))
            for start in range(0, len(windows), width):
                batch = windows[start : start + width]
                vector = compute(batch + batch[-1:] * (width - len(batch)))
                known.update((window, (vector, lane)) for lane, window in enumerate(batch))
        return [compute(batch) for batch in batches]
