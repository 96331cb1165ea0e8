"""The loop builder, for what a TE schedule cannot say: shuffles, prefetches and peeled borders."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

from ..._tvm import NO_ALIAS, Analyzer, Expr, PrimFunc, allocating, buffer, dtype_of, index, tir
from ..specs import Array, widened
from .functions import rounded
from .indexing import Lane, Point, along_last_axis, ravel


def flat_index(memory: tir.Buffer, position: Expr) -> tuple[Expr, ...]:
    return along_last_axis(len(memory.shape), position)


@dataclass(frozen=True, eq=False)
class Memory:
    """An array in a buffer. Called with a stored index, it reads an element."""

    array: Array
    buffer: tir.Buffer

    def __call__(self, *at: Expr) -> Expr:
        return self.buffer[self.index(at)]

    def index(self, at: Sequence[Expr]) -> tuple[Expr, ...]:
        is_flat = len(self.buffer.shape) == 1
        return (ravel(at, self.array.stored_shape),) if is_flat else tuple(map(index, at))

    def at(self, offset: Expr) -> Expr:
        return self.buffer[flat_index(self.buffer, offset)]

    def read(self, point: Point) -> Expr:
        """The element at `point`, to which the array broadcasts, in the `widened` dtype."""
        channel, array = point.coordinates[1:2], self.array
        if array.placement:
            return self._in_view(point).astype(widened(array.dtype))
        if channel and isinstance(channel[0], Lane) and self._has_halves(point, channel[0]):
            return self._two_blocks(point, channel[0]).astype(widened(array.dtype))
        return self(*point.index(array, broadcast=True)).astype(widened(array.dtype))

    def _in_view(self, point: Point) -> Expr:
        """A vector is one load if the view keeps its lanes side by side, and else a gather."""
        at, placement = list(point.spelled_out()), self.array.placement
        assert placement
        axis = next((a for a, i in enumerate(at) if isinstance(i, Lane) and not i.overlaps), None)
        if axis is None or placement.lanes(axis, (lane := at[axis]).width) < lane.width:
            return self(*point.index(self.array))
        size = self.array.shape[axis]

        def element(i: Expr, within: Expr = 0) -> Expr:
            return self.at(placement.at([*at[:axis], i, *at[axis + 1 :]]) + within)

        whole = element(lane.block * lane.width, lane.lane)
        if lane.is_whole or placement.has_whole_vectors(axis, lane.width):
            return whole
        # The last vector would be read past the end of the memory, so it repeats an element.
        full, rest = divmod(size, lane.width)
        ragged = element(full * lane.width, tir.min(index(lane.lane), index(rest - 1)))
        return tir.if_then_else(index(lane.block) < full, whole, ragged) if full else ragged

    def _has_halves(self, point: Point, channel: Lane) -> bool:
        array = self.array
        is_blocked = array.block > 1 and not array.last and not channel.overlaps
        is_half = is_blocked and channel.width == 2 * array.block and array.blocks % 2 == 0
        return is_half and len(array.shape) == len(point.spelled_out())

    def _two_blocks(self, point: Point, channel: Lane) -> Expr:
        """A vector whose halves lie apart. Each is cut from a whole load, or TVM would gather."""
        (image, _, *position), array = point.coordinates, self.array

        def load(half: int) -> Expr:
            block = Lane(2 * channel.block + half, 0, array.block)
            at = Point((image, block, *position), point.spatial).index(array, broadcast=True)
            return self.at(ravel(at, array.stored_shape) + channel.lane - half * array.block)

        return tir.Select(index(channel.lane) < array.block, load(0), load(1))


@dataclass(frozen=True, eq=False)
class Vector:
    """Contiguous elements of a buffer. A local one stays in registers if `start` is a constant."""

    buffer: tir.Buffer
    lanes: int
    start: Expr = 0

    def __getitem__(self, lane: Expr) -> Expr:
        return self.buffer[self.index(lane)]

    def index(self, lane: Expr) -> tuple[Expr, ...]:
        return flat_index(self.buffer, self.start + lane)


class Builder:
    """Emits statements in the order in which its methods are called, and loops as `with` blocks."""

    def __init__(self, scope: str = "") -> None:
        self._storage_scope = scope
        """Of temporaries. A GPU keeps those of the scope "local" in registers."""
        self._arguments: list[tir.Buffer] = []
        self._scopes: list[tuple[list[tir.Buffer], list[tir.Stmt]]] = [([], [])]
        self._lane: tuple[int, Expr] | None = None

    def argument(self, array: Array, name: str) -> Memory:
        self._arguments.append(buffer([index(n) for n in array.stored_shape], array.dtype, name))
        return Memory(array, self._arguments[-1])

    def arguments(self, arrays: Sequence[Array], name: str) -> list[Memory]:
        return [self.argument(array, f"{name}{i}") for i, array in enumerate(arrays)]

    def scalar_argument(self, dtype: str, name: str) -> Expr:
        self._arguments.append(tir.Var(name, dtype))
        return self._arguments[-1]

    def function(self) -> PrimFunc:
        return tir.PrimFunc(self._arguments, self.close()).with_attr(NO_ALIAS, True)

    def emit(self, statement: tir.Stmt) -> None:
        self._scopes[-1][1].append(statement)

    def close(self) -> tir.Stmt:
        """End the innermost block, and return its statements."""
        buffers, statements = self._scopes.pop()
        return allocating(buffers, tir.stmt_seq(*statements) if statements else tir.Evaluate(0))

    @contextmanager
    def nested(self, wrap: Callable[[tir.Stmt], tir.Stmt]) -> Iterator[None]:
        self._scopes.append(([], []))
        yield
        self.emit(wrap(self.close()))

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        branch = partial(tir.IfThenElse, condition, else_case=None)
        return self.nested((lambda body: body) if condition is True else branch)

    def otherwise(self) -> AbstractContextManager[None]:
        """The other branch of the `when` that has just ended."""
        branch = self.retract()
        return self.nested(partial(tir.IfThenElse, branch.condition, branch.then_case))

    def when_all(self, conditions: Sequence[Expr]) -> AbstractContextManager[None]:
        return self.when(not conditions or tir.all(*conditions))

    @contextmanager
    def loop(self, extent: Expr, kind: int = tir.ForKind.SERIAL) -> Iterator[Expr]:
        if isinstance(extent, int) and extent == 1:
            yield index(0)
            return
        i = tir.Var("i", "int64")
        with self.nested(lambda body: tir.For(i, index(0), index(extent), kind, body)):
            yield i

    @contextmanager
    def loops(self, *extents: Expr) -> Iterator[tuple[Expr, ...]]:
        if not extents:
            yield ()
            return
        with self.loop(extents[0]) as first, self.loops(*extents[1:]) as rest:
            yield (first, *rest)

    def unrolled(self, extent: int) -> AbstractContextManager[Expr]:
        return self.loop(extent, tir.ForKind.UNROLLED)

    def retract(self) -> tir.Stmt:
        """Take back the last statement."""
        return self._scopes[-1][1].pop()

    def lanes(self, count: int) -> AbstractContextManager[Expr]:
        """A loop over the lanes of a vector."""
        return self.in_lanes(count, tir.ForKind.VECTORIZED)

    @contextmanager
    def in_lanes(self, count: int, kind: int) -> Iterator[Expr]:
        with self.loop(count, kind) as lane:
            self._lane = (count, lane) if count > 1 else None
            yield lane
            self._lane = None

    def allocate(self, new: tir.Buffer) -> tir.Buffer:
        """The buffer lives to the end of the enclosing statement, loops over lanes aside."""
        self._scopes[-2 if self._lane else -1][0].append(new)
        return new

    def local(self, lanes: int, dtype: str) -> Vector:
        return Vector(self.allocate(buffer([index(lanes)], dtype, "t", self._storage_scope)), lanes)

    def scratch(self, array: Array) -> Memory:
        return Memory(array, self.allocate(buffer([index(array.size)], array.dtype, "scratch")))

    def assign(self, target: tir.Buffer, at: Sequence[Expr], value: Expr) -> None:
        self.emit(tir.BufferStore(target, value, list(at)))

    def set(self, vector: Vector, lane: Expr, value: Expr) -> None:
        self.assign(vector.buffer, vector.index(lane), value)

    def write(self, memory: Memory, point: Point, value: Expr) -> None:
        self.store(memory, point.index(memory.array), rounded(value, memory.array.dtype))

    def store(self, memory: Memory, at: Sequence[Expr], value: Expr) -> None:
        self.assign(memory.buffer, memory.index(at), value)

    def number(self, value: Expr) -> Expr:
        """An index, computed here and once. TVM does not look into it, which saves it much time."""
        value = Analyzer().simplify(index(value))
        return value if isinstance(value, tir.IntImm | tir.Var) else self.hold(value)

    def numbers(self, count: int, value: Callable[[Expr], Expr]) -> Vector:
        vector = self.local(count, "int64")
        with self.unrolled(count) as i:
            self.set(vector, i, index(value(i)))
        return vector

    def share(self, total: int, size: int, number: Expr) -> Expr:
        """How many of `total` things the part with that number has, if a full part has `size`."""
        if total % size == 0 or total < size:
            return min(total, size)
        return self.number(tir.min(total - number * size, index(size)))

    def hold(self, value: Expr) -> Expr:
        """`value`, computed here and once. TVM is slow to simplify an expression that repeats."""
        count, lane = self._lane or (1, 0)
        self.set(vector := self.local(count, dtype_of(value)), lane, value)
        return vector[lane]

    def vectors(self, lanes: int, values: Callable[[Expr], Sequence[Expr]]) -> list[Vector]:
        """New vectors, from their values in one lane."""
        with self.lanes(lanes) as lane:
            computed = values(lane)
            vectors = [self.local(lanes, dtype_of(value)) for value in computed]
            for vector, value in zip(vectors, computed, strict=True):
                self.set(vector, lane, value)
        return vectors

    def vector(self, lanes: int, value: Callable[[Expr], Expr]) -> Vector:
        return self.vectors(lanes, lambda lane: [value(lane)])[0]

    def update(self, vector: Vector, combine: Callable[..., Expr], *others: Vector) -> None:
        """`vector = combine(vector, *others)`."""
        with self.lanes(vector.lanes) as lane:
            self.set(vector, lane, combine(*(each[lane] for each in (vector, *others))))

    def map(self, function: Callable[..., Expr], *vectors: Vector) -> Vector:
        return self.vector(vectors[0].lanes, lambda v: function(*(each[v] for each in vectors)))

    def filled(self, lanes: int, value: float, dtype: str) -> Vector:
        return self.vector(lanes, lambda _: tir.const(value, dtype))
