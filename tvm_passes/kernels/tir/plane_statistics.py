"""Global pools, instance norm and its gradient, for one lane. A back end adds the loops.

A lane adds up `terms` over a short chunk of the plane, in the `widened` dtype. A chunk's sums are
`merged` into float64 totals, so that the error does not grow with the plane. From the totals come
the `coefficients` with which the plane is written.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..._tvm import Expr, index, tir
from ..specs import Array, Formula, GlobalPool, InstanceNorm, InstanceNormGrad, widened
from . import functions as fn
from .builder import Builder, Memory
from .formulas import Output, read_source
from .indexing import Point, channel_of

Exprs = Sequence[Expr]


class PlaneReduction:
    """Making one declares the kernel's arguments. A `channel` is a point with two coordinates."""

    name: str
    inputs: list[Memory]
    output: Output
    count = 1
    """How many sums it keeps."""
    streams = 1
    """How many values `read` gives."""
    factors = 0
    """How many coefficients. With none the plane is not written, and `record` gives all results."""
    group_size = 1
    kind = "average"
    """Or "max": how sums are combined."""
    records = True
    concludes = False

    def __init__(self, code: Builder, array: Array) -> None:
        self.code, self.array = code, array
        self.dtype = widened(array.dtype)
        self.size = math.prod(array.shape[2:])

    def read(self, point: Point) -> list[Expr]:
        """The value of each input at `point`."""
        raise NotImplementedError

    def centre(self, channel: Point, elements: Exprs) -> list[Expr]:
        """The value that a chunk subtracts from its terms, given some of its first input."""
        return []

    def terms(self, inputs: Exprs, centre: Exprs) -> Exprs:
        return inputs

    def merged(self, channel: Point, sums: Exprs, rows: Expr, centre: Exprs) -> Exprs:
        """What a chunk of `rows` elements adds to the totals."""
        return sums

    def record(self, channel: Point, totals: Exprs) -> None:
        """Called once for each plane."""

    def coefficients(self, channel: Point, totals: Exprs) -> Exprs:
        raise NotImplementedError

    def write(self, point: Point, inputs: Exprs, coefficients: Exprs) -> None:
        raise NotImplementedError

    def conclude(self, channel: Expr) -> None:
        """Called for each channel, if it `concludes`, once every plane is recorded."""

    def averaged(self, total: Expr) -> Expr:
        return total * fn.like(1 / (self.size * self.group_size), total)

    @property
    def writes(self) -> bool:
        return self.factors > 0

    def total_dtype(self, chunks: int) -> str:
        return "float64"


class _GlobalPool(PlaneReduction):
    def __init__(self, spec: GlobalPool, code: Builder) -> None:
        super().__init__(code, spec.source.array)
        self.spec, self.name, self.kind = spec, spec.name, spec.kind
        self.inputs = code.arguments(spec.source.formula.operands, "x")
        self.output = Output(code, spec.epilogue, self.array, spec.shape)

    def total_dtype(self, chunks: int) -> str:
        return self.dtype if chunks == 1 or self.kind == "max" else "float64"

    def read(self, point: Point) -> list[Expr]:
        return [read_source(self.spec.source, self.inputs, point)]

    def record(self, channel: Point, totals: Exprs) -> None:
        point = Point((*channel.coordinates, *[0] * len(self.spec.shape[2:])))
        self.output.write(point, self.averaged(totals[0]) if self.kind == "average" else totals[0])


def recentred(code: Builder, sums: Exprs, count: Expr, shift: Expr) -> Exprs:
    """The sums of `x + shift` and of its square, from those of `x` and its square."""
    shift = code.hold(shift)
    moved = code.hold(sums[0] + count * shift)
    return moved, sums[1] + (sums[0] + moved) * shift


class Normalization(PlaneReduction):
    """A chunk's moments are taken around the mean of a few of its elements, so that a large mean
    cancels before anything is squared. They move to the group's first element in float64."""

    count, factors = 2, 3

    def __init__(self, spec: InstanceNorm, code: Builder, in_place: bool = False) -> None:
        super().__init__(code, spec.source.array)
        self.spec, self.name, self.group_size = spec, spec.name, spec.group_size
        inputs = [] if in_place else code.arguments(spec.source.formula.operands, "x")
        self.scale, self.bias = code.arguments([spec.scale, spec.bias], "affine")
        self.output = Output(code, spec.epilogue, self.array, spec.shape)
        self.inputs = inputs or [self.output.memory]
        stats = [Array(spec.shape[:2], spec.stats_dtype)] * 2 if spec.stats_dtype else []
        self.stats, self.records = code.arguments(stats, "stats"), bool(stats)

    def read(self, point: Point) -> list[Expr]:
        return [read_source(self.spec.source, self.inputs, point)]

    def centre(self, channel: Point, elements: Exprs) -> list[Expr]:
        return [sum(elements[1:], elements[0]) * fn.like(1 / len(elements), elements[0])]

    def terms(self, inputs: Exprs, centre: Exprs) -> Exprs:
        offset = self.code.hold(inputs[0] - centre[0])
        return offset, offset * offset

    def _origin(self, channel: Point) -> Expr:
        n, c = channel.coordinates
        size = self.group_size
        first = c if size == 1 else channel_of(c, self.array.shape[1]) // size * size
        (value,) = self.read(Point((n, first, index(0)), self.array.shape[2:]))
        return value.astype("float64")

    def merged(self, channel: Point, sums: Exprs, rows: Expr, centre: Exprs) -> Exprs:
        shift = centre[0].astype("float64") - self._origin(channel)
        return recentred(self.code, sums, rows, shift)

    def _statistics(self, channel: Point, totals: Exprs) -> tuple[Expr, Expr]:
        hold, offset = self.code.hold, self.code.hold(self.averaged(totals[0]))
        variance = fn.at_least(hold(self.averaged(totals[1]) - offset * offset), 0)
        deviation = tir.sqrt(variance + fn.like(self.spec.epsilon, variance))
        return hold(self._origin(channel) + offset), hold(fn.like(1, deviation) / deviation)

    def record(self, channel: Point, totals: Exprs) -> None:
        for memory, value in zip(self.stats, self._statistics(channel, totals), strict=True):
            self.code.write(memory, channel, value)

    def coefficients(self, channel: Point, totals: Exprs) -> Exprs:
        """What rounding takes from the mean is put back in the shift."""
        mean, inv_std = self._statistics(channel, totals)
        where = Point(channel.coordinates[1:])
        scale, bias = (vector.read(where).astype("float64") for vector in (self.scale, self.bias))
        gain, rounded = self.code.hold(scale * inv_std), self.code.hold(mean.astype(self.dtype))
        shift = bias - (mean - rounded.astype("float64")) * gain
        return rounded, gain.astype(self.dtype), shift.astype(self.dtype)

    def write(self, point: Point, inputs: Exprs, coefficients: Exprs) -> None:
        mean, gain, shift = coefficients
        self.output.write(point, (inputs[0] - mean) * gain + shift)


class _InstanceNormGrad(PlaneReduction):
    """With `z = (x - mean) * inv_std`: `dx = scale * inv_std * (dy - E[dy] - z * E[dy * z])`.

    The mean that is given was rounded, so the sum of `x - mean` is taken too, to correct it.
    """

    count, streams, factors, concludes = 3, 2, 4, True

    def __init__(self, spec: InstanceNormGrad, code: Builder) -> None:
        super().__init__(code, spec.x)
        self.name = spec.name
        given = code.arguments([spec.x, spec.scale, spec.dy, spec.mean, spec.inv_std], "x")
        x, self.scale, dy, self.mean, self.inv_std = given
        self.inputs = [x, dy]
        self.output = Output(code, Formula.keeping(spec.x.dtype), spec.x)
        self.vectors = code.arguments([spec.scale, spec.scale], "output")
        self.by_image = [code.scratch(Array(spec.x.shape[:2], "float64")) for _ in self.vectors]

    def read(self, point: Point) -> list[Expr]:
        return [memory.read(point).astype(self.dtype) for memory in self.inputs]

    def centre(self, channel: Point, elements: Exprs) -> list[Expr]:
        return [self.mean.read(channel).astype(self.dtype)]

    def terms(self, inputs: Exprs, centre: Exprs) -> Exprs:
        offset = self.code.hold(inputs[0] - centre[0])
        return offset, inputs[1], offset * inputs[1]

    def _moments(self, channel: Point, totals: Exprs) -> tuple[Expr, Expr, Expr]:
        """The error of the mean, `inv_std`, and the sum of `dy * z`."""
        error = self.code.hold(self.averaged(totals[0]))
        inv_std = self.inv_std.read(channel).astype("float64")
        return error, inv_std, self.code.hold((totals[2] - error * totals[1]) * inv_std)

    def record(self, channel: Point, totals: Exprs) -> None:
        values = self._moments(channel, totals)[2], totals[1]
        for memory, value in zip(self.by_image, values, strict=True):
            self.code.write(memory, channel, value)

    def coefficients(self, channel: Point, totals: Exprs) -> Exprs:
        error, inv_std, projection = self._moments(channel, totals)
        gain = self.scale.read(Point(channel.coordinates[1:])).astype("float64") * inv_std
        slope = self.code.hold(self.averaged(projection * inv_std))
        parts = self.averaged(totals[1]) - error * slope, slope, gain
        return [*self.centre(channel, []), *(part.astype(self.dtype) for part in parts)]

    def write(self, point: Point, inputs: Exprs, coefficients: Exprs) -> None:
        (x, dy), (mean, level, slope, gain) = inputs, coefficients
        self.output.write(point, (dy - level - (x - mean) * slope) * gain)

    def conclude(self, channel: Expr) -> None:
        for by_image, vector in zip(self.by_image, self.vectors, strict=True):
            total = self.code.filled(1, 0, "float64")
            with self.code.loop(self.array.shape[0]) as n:
                self.code.set(total, 0, total[0] + by_image(n, channel))
            self.code.write(vector, Point((channel,)), total[0])


ReductionSpec = GlobalPool | InstanceNorm | InstanceNormGrad


def reduction_of(spec: ReductionSpec, code: Builder) -> PlaneReduction:
    match spec:
        case GlobalPool():
            return _GlobalPool(spec, code)
        case InstanceNorm():
            return Normalization(spec, code)
    return _InstanceNormGrad(spec, code)
