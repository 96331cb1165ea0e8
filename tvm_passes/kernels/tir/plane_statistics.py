"""The arithmetic of the kernels in `planes.py`, for one lane. A back end puts loops around it.

A lane adds up `terms` over a short chunk of the plane, in the working dtype. Each chunk's sums are
`merged` into float64 totals, so that the error does not grow with the plane. From the totals come
the `coefficients` with which the plane is written.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..._tvm import Expr, index, tir
from ..specs.array import Array, widened
from ..specs.formula import Formula
from ..specs.reductions import GlobalPool, InstanceNorm, InstanceNormGrad
from . import functions as fn
from .builder import Code, Memory
from .formulas import Output, read_source
from .indexing import Point, channel_of

Exprs = Sequence[Expr]


class Sweep:
    """Making one declares the kernel's arguments. A `channel` is a point with two coordinates."""

    name: str
    inputs: list[Memory]
    output: Output
    count = 1
    """Sums."""
    streams = 1
    """Values that `read` gives."""
    factors = 0
    """Coefficients. With none the plane is not written, and all the results come from `record`."""
    span = 1
    kind = "average"
    """Or "max": how sums are combined."""
    records = True
    concludes = False

    def __init__(self, code: Code, array: Array) -> None:
        self.code, self.array = code, array
        self.dtype = widened(array.dtype)
        self.size = math.prod(array.shape[2:])

    def read(self, point: Point) -> list[Expr]:
        """The inputs there."""
        raise NotImplementedError

    def centre(self, channel: Point, cells: Exprs) -> list[Expr]:
        """What a chunk measures its terms from, given the first input at some of its cells."""
        return []

    def terms(self, inputs: Exprs, centre: Exprs) -> Exprs:
        return inputs

    def merged(self, channel: Point, sums: Exprs, rows: Expr, centre: Exprs) -> Exprs:
        """What a chunk of `rows` cells adds to the totals."""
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
        return total * fn.like(1 / (self.size * self.span), total)

    @property
    def writes(self) -> bool:
        return self.factors > 0

    def total_dtype(self, chunks: int) -> str:
        return "float64"


class _GlobalPool(Sweep):
    def __init__(self, spec: GlobalPool, code: Code) -> None:
        super().__init__(code, spec.source.array)
        self.spec, self.name, self.kind = spec, spec.name, spec.kind
        self.inputs = code.arguments(spec.source.formula.operands, "x")
        self.output = Output(code, spec.epilogue, self.array.like(spec.shape, spec.epilogue.dtype))

    def total_dtype(self, chunks: int) -> str:
        return self.dtype if chunks == 1 or self.kind == "max" else "float64"

    def read(self, point: Point) -> list[Expr]:
        return [read_source(self.spec.source, self.inputs, point)]

    def record(self, channel: Point, totals: Exprs) -> None:
        point = Point((*channel.coordinates, *[0] * len(self.spec.shape[2:])))
        self.output.write(point, totals[0] if self.kind == "max" else self.averaged(totals[0]))


def recentred(code: Code, sums: Exprs, count: Expr, shift: Expr) -> Exprs:
    """The sums of `x + shift` and of its square, from those of `x` and its square."""
    shift = code.hold(shift)
    moved = code.hold(sums[0] + count * shift)
    return moved, sums[1] + (sums[0] + moved) * shift


class Normalizing(Sweep):
    """A chunk's moments are taken around the mean of a few of its cells, so that a large mean
    cancels before anything is squared. They move to the group's first cell in float64."""

    count, factors = 2, 3

    def __init__(self, spec: InstanceNorm, code: Code, in_place: bool = False) -> None:
        super().__init__(code, spec.source.array)
        self.spec, self.name, self.span = spec, spec.name, spec.span
        inputs = [] if in_place else code.arguments(spec.source.formula.operands, "x")
        self.scale, self.bias = code.arguments([spec.scale, spec.bias], "affine")
        self.output = Output(code, spec.epilogue, self.array.like(spec.shape, spec.epilogue.dtype))
        self.inputs = inputs or [self.output.memory]
        stats = [Array(spec.shape[:2], spec.stats_dtype)] * 2 if spec.stats_dtype else []
        self.stats, self.records = code.arguments(stats, "stats"), bool(stats)

    def read(self, point: Point) -> list[Expr]:
        return [read_source(self.spec.source, self.inputs, point)]

    def centre(self, channel: Point, cells: Exprs) -> list[Expr]:
        return [sum(cells[1:], cells[0]) * fn.like(1 / len(cells), cells[0])]

    def terms(self, inputs: Exprs, centre: Exprs) -> Exprs:
        offset = self.code.hold(inputs[0] - centre[0])
        return offset, offset * offset

    def _origin(self, channel: Point) -> Expr:
        n, c = channel.coordinates
        first = c if self.span == 1 else channel_of(c, self.array.shape[1]) // self.span * self.span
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


class _InstanceNormGrad(Sweep):
    """With `z = (x - mean) * inv_std`: `dx = scale * inv_std * (dy - E[dy] - z * E[dy * z])`.

    The mean that is given was rounded, so the sum of `x - mean` is taken too, to correct it.
    """

    count, streams, factors, concludes = 3, 2, 4, True

    def __init__(self, spec: InstanceNormGrad, code: Code) -> None:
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

    def centre(self, channel: Point, cells: Exprs) -> list[Expr]:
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


PlaneSpec = GlobalPool | InstanceNorm | InstanceNormGrad


def sweep_of(spec: PlaneSpec, code: Code) -> Sweep:
    match spec:
        case GlobalPool():
            return _GlobalPool(spec, code)
        case InstanceNorm():
            return Normalizing(spec, code)
    return _InstanceNormGrad(spec, code)
