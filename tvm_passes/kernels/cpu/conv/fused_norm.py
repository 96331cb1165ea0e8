"""Winograd's convolution and the instance norm after it, for one image.

The moments of each patch are taken as it is written. The norm then makes one pass, in place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import add

from ...._tvm import Expr, index, tir
from ....sizes import ceil_div
from ...kernel import Kernel
from ...specs import Array, Conv, FusedLayers, InstanceNorm, Source
from ...tir.builder import Vector
from ...tir.indexing import Lane, Point
from ...tir.plane_statistics import Normalization, recentred
from ..builder import CpuBuilder
from ..machine import Machine
from ..tasks import TASK_ROW
from . import winograd
from .winograd_plan import Plan, plan_for

_TOTALS = 4
"""Kept for each band and channel: the first value, the count, and two moments about that value."""


def kernel(spec: FusedLayers, machine: Machine) -> Kernel | None:
    conv, norm = spec.first, spec.second
    if not isinstance(norm, InstanceNorm) or conv.shape[0] > 1 or max(conv.window.dilations) > 1:
        return None
    if norm.group_size > 1 or {conv.epilogue.dtype, norm.epilogue.dtype} != {"float32"}:
        return None
    return _Loops(conv, norm, plan, machine).kernel() if (plan := plan_for(conv, machine)) else None


class _Loops:
    def __init__(self, conv: Conv, norm: InstanceNorm, plan: Plan, machine: Machine) -> None:
        self.code = code = CpuBuilder(machine)
        self.conv = winograd.Loops(code, conv, plan)
        self.array, self.lanes = self.conv.output, plan.tile.lanes
        norm = replace(norm, source=Source.of(self.array))
        self.reduction = Normalization(norm, code, in_place=True)
        shape = (self.array.blocks, self.conv.bands, _TOTALS, self.lanes)
        self.totals = code.scratch(Array(shape, "float64"))

    def kernel(self) -> Kernel:
        code, reduction, blocks, lanes = self.code, self.reduction, self.array.blocks, self.lanes
        self.conv.compute(reduction.output.memory, self._measure)
        factors = code.scratch(Array((blocks, reduction.factors, lanes), "float32"))
        with code.grid((blocks,), self.totals.array.size // lanes) as (block,):
            for k, factor in enumerate(self._coefficients(block)):
                with code.lanes(lanes) as v:
                    code.store(factors, (block, k, v), factor[v])
        spatial = self.array.shape[2:]
        pixels, work = math.prod(spatial), self.array.size // lanes
        grid = code.grid((ceil_div(pixels, TASK_ROW), blocks), work)
        with grid as (part, block), code.loop(code.share(pixels, TASK_ROW, part)) as i:

            def point(lane: Expr) -> Point:
                return Point((0, Lane(block, lane, lanes), part * TASK_ROW + i), spatial)

            code.fetch_ahead([reduction.output.memory], point(index(0)), to_write=True)
            with code.lanes(lanes) as v:
                given = [factors(block, k, v) for k in range(reduction.factors)]
                reduction.write(point(v), reduction.read(point(v)), given)
        return self.conv.kernel("winograd_instance_norm")

    def _slots(self, block: Expr, band: Expr) -> list[Vector]:
        start = (block * self.conv.bands + band) * _TOTALS
        starts = ((start + k) * self.lanes for k in range(_TOTALS))
        return [Vector(self.totals.buffer, self.lanes, each) for each in starts]

    def _measure(self, band: Expr, is_first: Expr, block: Expr, corner: Sequence[Expr]) -> None:
        """A patch's moments are taken about its first value, and moved to the band's in float64."""
        code, reduction, lanes, sides = self.code, self.reduction, self.lanes, self.conv.sides

        def read(at: Sequence[Expr], v: Expr) -> list[Expr]:
            return reduction.read(self.conv.point(corner, block, at, v))

        (centre,) = code.vectors(lanes, lambda v: read([0] * len(sides), v))
        sums = [code.filled(lanes, 0, "float32") for _ in range(reduction.count)]
        with (
            code.loops(*sides[:-1]) as row,
            code.unrolled(sides[-1]) as i,
            code.when_all(self.conv.inside(corner, (*row, i))),
        ):
            terms = code.vectors(lanes, lambda v: reduction.terms(read((*row, i), v), [centre[v]]))
            for total, term in zip(sums, terms, strict=True):
                code.update(total, add, term)
        axes = zip(corner[1:], sides, self.array.shape[2:], strict=True)
        elements = index(math.prod(tir.min(size - i, index(side)) for i, side, size in axes))
        count = code.hold(elements.astype("int32").astype("float64"))

        origin, *totals = self._slots(block, band)
        with code.when(is_first):
            code.update(origin, lambda _, x: x.astype("float64"), centre)
            for total in totals:
                code.update(total, lambda _: tir.const(0, "float64"))
        with code.lanes(lanes) as v:
            shift = centre[v].astype("float64") - origin[v]
            moments = recentred(code, [x[v].astype("float64") for x in sums], count, shift)
            for total, value in zip(totals, (count, *moments), strict=True):
                code.set(total, v, total[v] + value)

    def _coefficients(self, block: Expr) -> list[Vector]:
        code, reduction, lanes = self.code, self.reduction, self.lanes
        totals = [code.filled(lanes, 0, "float64") for _ in range(reduction.count)]
        with code.loop(self.conv.bands) as band, code.lanes(lanes) as v:
            origin, count, *sums = (slot[v] for slot in self._slots(block, band))
            moved = reduction.merged(Point((0, Lane(block, v, lanes))), sums, count, [origin])
            for total, value in zip(totals, moved, strict=True):
                code.set(total, v, total[v] + value)

        def of_lane(v: Expr) -> Sequence[Expr]:
            return reduction.coefficients(Point((0, Lane(block, v, lanes))), [x[v] for x in totals])

        return code.vectors(lanes, of_lane)
