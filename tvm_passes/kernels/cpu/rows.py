"""Layer norm, RMS norm and softmax: a few passes over each row, while it is in the cache.

A norm takes its moments around a first estimate of the mean, so that a large mean cancels before
anything is squared, and what rounding took from that estimate is put back. A long row is summed in
chunks, and the chunks in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from ..._tvm import Expr, index, tir
from ...sizes import ceil_div, itemsize, power_of_two
from ..kernel import Kernel
from ..specs import Array, RowNorm, widened
from ..tir import functions as fn
from ..tir.builder import Vector
from ..tir.formulas import Output, read_source
from ..tir.indexing import Lane, Point, tile_start
from .builder import CpuBuilder
from .machine import Machine

_CHUNK = 64
"""Vectors that are summed in the row's own dtype."""
_GROUP_BYTES = 16 << 10
"""Of the rows that are taken together, so that the later passes find them in L1."""
_CHAINS = 4
"""Rows that are summed side by side, since each add waits for the one before."""

Number = Callable[[Vector], Expr]
"""Picks, from a vector with a lane for each row of the group, the value for the element at hand."""
Terms = Callable[[Point, tuple[Expr, ...], Number], Sequence[Expr]]
"""Takes an element, its place in a scratch for the group, and a `Number`."""


class _Group:
    """Some rows, whose statistics are the lanes of a vector. A subclass says where they lie."""

    size: int
    """How many rows."""
    steps: int
    """The vectors of a row, or of all the rows if each has a lane."""
    chains: int

    def __init__(self, code: CpuBuilder, spec: RowNorm, corner: Sequence[Expr]) -> None:
        self.code, self.spec, self.corner, self.lanes = code, spec, corner, spec.output.block
        self.dtype, self.is_exact = widened(spec.source.dtype), bool(spec.output.placement)
        """Whether lanes past the last channel must not be written, being another row's."""

    def reduced(self, kind: str, count: int, terms: Terms) -> list[Vector]:
        """For each of `count` terms, its sum or its maximum over each row."""
        raise NotImplementedError

    def write(self, output: Output, value: Terms) -> None:
        raise NotImplementedError

    def _summed(
        self, kind: str, count: int, steps: int, terms: Callable[[int, Expr, Expr], Sequence[Expr]]
    ) -> list[list[Vector]]:
        """For each chain and each term, lane by lane, over the first `steps` steps."""
        code, (combine, identity) = self.code, _reduction(kind)
        chunk = steps if kind == "max" else min(steps, _CHUNK)

        def cleared(dtype: str) -> list[list[Vector]]:
            chains = range(self.chains)
            return [
                [code.filled(self.lanes, identity, dtype) for _ in range(count)] for _ in chains
            ]

        def add(sums: list[list[Vector]], first: Expr, extent: Expr) -> None:
            with code.loop(extent) as i:
                for row, vectors in enumerate(sums):
                    with code.lanes(self.lanes) as v:
                        for total, term in zip(vectors, terms(row, first + i, v), strict=True):
                            code.set(total, v, combine(total[v], term))

        totals = cleared(self.dtype if chunk == steps else "float64")
        if chunk < steps:
            with code.loop(ceil_div(steps, chunk)) as part:
                add(sums := cleared(self.dtype), part * chunk, code.share(steps, chunk, part))
                for total, more in zip(chain(*totals), chain(*sums), strict=True):
                    code.update(total, lambda a, b: a + b.astype("float64"), more)
            return [[code.map(lambda x: x.astype(self.dtype), x) for x in each] for each in totals]
        if steps:
            add(totals, index(0), steps)
        return totals


def _reduction(kind: str) -> tuple[Callable[[Expr, Expr], Expr], float]:
    """A maximum drops a NaN, which still reaches the result through the sum."""
    if kind == "max":
        return (lambda a, b: tir.Select(b > a, b, a)), -math.inf
    return (lambda a, b: a + b), 0


class _AlongLanes(_Group):
    """A row is the channels of one pixel. The lanes of a group's sums are added up together, by
    shuffles that also bring each row's total to a lane of its own."""

    def __init__(self, code: CpuBuilder, spec: RowNorm, corner: Sequence[Expr]) -> None:
        super().__init__(code, spec, corner)
        self.size, self.steps = self.rows(spec), ceil_div(spec.shape[1], self.lanes)
        self.chains, (self.whole, self.rest) = (
            min(self.size, _CHAINS),
            divmod(spec.shape[1], self.lanes),
        )

    @staticmethod
    def rows(spec: RowNorm) -> int:
        fitting = _GROUP_BYTES // (spec.shape[1] * itemsize(widened(spec.source.dtype)))
        return power_of_two(min(spec.output.block, spec.shape[2], max(fitting, _CHAINS)))

    def point(self, row: Expr, step: Expr, lane: Expr, is_whole: bool = False) -> Point:
        image, first = self.corner
        return Point((image, Lane(step, lane, self.lanes, is_whole=is_whole), first + row))

    def _call(self, terms: Terms, row: Expr, step: Expr, lane: Expr) -> Sequence[Expr]:
        return terms(self.point(row, step, lane), (row, step, lane), lambda vector: vector[row])

    def reduced(self, kind: str, count: int, terms: Terms) -> list[Vector]:
        code, lanes, (combine, identity) = self.code, self.lanes, _reduction(kind)
        parts = [code.scratch(Array((self.size, lanes), self.dtype)) for _ in range(count)]
        with code.loop(self.size // self.chains) as i:
            first = i * self.chains
            sums = self._summed(
                kind, count, self.whole, lambda c, *at: self._call(terms, first + c, *at)
            )
            for row, vectors in enumerate(sums):
                with code.lanes(lanes) as v:
                    values = [vector[v] for vector in vectors]
                    if self.rest:
                        last = self._call(terms, first + row, index(self.whole), v)
                        last = [tir.Select(v < self.rest, x, fn.like(identity, x)) for x in last]
                        values = [*map(combine, values, map(code.hold, last))]
                    for part, value in zip(parts, values, strict=True):
                        code.store(part, (first + row, v), value)
        rows = [[Vector(p.buffer, lanes, i * lanes) for i in range(self.size)] for p in parts]
        return [code.across_lanes(each, combine, self.dtype) for each in rows]

    def write(self, output: Output, value: Terms) -> None:
        code = self.code
        whole = self.whole if self.is_exact else self.steps
        with code.loop(self.size) as row:
            for first, steps, lanes in (
                (0, whole, self.lanes),
                (whole, self.steps - whole, self.rest),
            ):
                if steps:
                    with code.loop(steps) as i, code.lanes(lanes) as v:
                        (result,) = self._call(value, row, first + i, v)
                        output.write(self.point(row, first + i, v, self.is_exact), result)


class _AcrossLanes(_Group):
    """A row runs along the last axis, and each lane has its own."""

    def __init__(self, code: CpuBuilder, spec: RowNorm, corner: Sequence[Expr]) -> None:
        super().__init__(code, spec, corner)
        self.size, self.steps, self.chains = 1, spec.shape[3], 1

    def point(self, step: Expr, lane: Expr, is_whole: bool = False) -> Point:
        image, block, position = self.corner
        return Point((image, Lane(block, lane, self.lanes, is_whole=is_whole), position, step))

    def _call(self, terms: Terms, step: Expr, lane: Expr) -> Sequence[Expr]:
        return terms(self.point(step, lane), (0, step, lane), lambda vector: vector[lane])

    def reduced(self, kind: str, count: int, terms: Terms) -> list[Vector]:
        return self._summed(kind, count, self.steps, lambda _, *at: self._call(terms, *at))[0]

    def write(self, output: Output, value: Terms) -> None:
        code, (whole, rest) = self.code, divmod(self.spec.shape[1], self.lanes)

        def rows(lanes: int) -> None:
            with code.loop(self.steps) as step, code.lanes(lanes) as v:
                output.write(self.point(step, v, self.is_exact), *self._call(value, step, v))

        if not (rest and self.is_exact):
            return rows(self.lanes)
        with code.when(self.corner[1] < whole):
            rows(self.lanes)
        with code.otherwise():
            rows(rest)


def _softmax(group: _Group, read: Callable[[Point], Expr]) -> Terms:
    code = group.code
    powers = code.scratch(Array((group.size, group.steps, group.lanes), group.dtype))
    (top,) = group.reduced("max", 1, lambda point, *_: [code.hold(read(point))])

    def power(point: Point, place: tuple[Expr, ...], of: Number) -> list[Expr]:
        code.store(powers, place, value := code.hold(fn.exp(read(point) - of(top))))
        return [value]

    factor = code.map(lambda total: fn.like(1, total) / total, *group.reduced("sum", 1, power))
    return lambda _, place, of: [powers(*place) * of(factor)]


def _inverse_root(spec: RowNorm, variance: Expr) -> Expr:
    return fn.like(1, variance) / tir.sqrt(variance + fn.like(spec.epsilon, variance))


def _averages(group: _Group, count: int, terms: Terms) -> list[Vector]:
    (axis,) = group.spec.axes
    length = tir.const(group.spec.shape[axis], group.dtype)
    return [group.code.map(lambda x: x / length, x) for x in group.reduced("sum", count, terms)]


def _rms_norm(group: _Group, read: Callable[[Point], Expr]) -> Terms:
    code = group.code
    (square,) = _averages(group, 1, lambda point, *_: [(x := code.hold(read(point))) * x])
    factor = code.map(lambda x: _inverse_root(group.spec, x), square)
    return lambda point, _, of: [read(point) * of(factor)]


def _l2_norm(group: _Group, read: Callable[[Point], Expr]) -> Terms:
    code, least = group.code, group.spec.epsilon
    (square,) = group.reduced("sum", 1, lambda point, *_: [(x := code.hold(read(point))) * x])
    length = code.map(lambda x: fn.at_least(code.hold(tir.sqrt(x)), least), square)
    return lambda point, _, of: [read(point) / of(length)]


def _layer_norm(group: _Group, read: Callable[[Point], Expr]) -> Terms:
    code = group.code
    (centre,) = _averages(group, 1, lambda point, *_: [read(point)])

    def moments(point: Point, _: object, of: Number) -> list[Expr]:
        return [offset := code.hold(read(point) - of(centre)), offset * offset]

    error, square = _averages(group, 2, moments)
    variance = code.map(lambda e, s: fn.at_least(code.hold(s - e * e), 0), error, square)
    factor = code.map(lambda x: _inverse_root(group.spec, x), variance)
    return lambda point, _, of: [(code.hold(read(point) - of(centre)) - of(error)) * of(factor)]


_METHODS = {
    "l2_norm": _l2_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "softmax": _softmax,
}
"""Each makes the passes over a group that find its statistics, and says how to write it."""


def kernel(spec: RowNorm, machine: Machine) -> Kernel:
    code, source = CpuBuilder(machine), spec.source
    operands = code.arguments(source.formula.operands, "x")
    output = Output(code, spec.epilogue, spec.output)
    with _groups(code, spec) as group:
        value = _METHODS[spec.name](group, lambda point: read_source(source, operands, point))
        group.write(output, value)
    return code.kernel(spec.name, output.array)


@contextmanager
def _groups(code: CpuBuilder, spec: RowNorm) -> Iterator[_Group]:
    (images, _, pixels, *_), work = spec.shape, 4 * math.prod(spec.shape) // spec.output.block
    if spec.axes == (1,):
        size = _AlongLanes.rows(spec)
        with code.grid((images, ceil_div(pixels, size)), work) as (image, i):
            yield _AlongLanes(code, spec, (image, code.number(tile_start(i, size, pixels))))
    else:
        with code.grid((images, pixels, spec.output.blocks), work) as (image, pixel, block):
            yield _AcrossLanes(code, spec, (image, block, pixel))
