"""The loops of a resize along one axis, or of a roll. Plain rows are left to LLVM to vectorise."""

from __future__ import annotations

from ..._tvm import Expr
from ..kernel import Kernel
from ..specs import Array, Resample, widened
from ..tir.formulas import Output, read_source
from ..tir.indexing import Point
from .builder import CpuBuilder
from .machine import Machine


def kernel(spec: Resample, machine: Machine) -> Kernel:
    code, source, taps = CpuBuilder(machine), spec.source, range(spec.indices.shape[0])
    operands = code.arguments(source.formula.operands, "x")
    indices = code.argument(spec.indices, "indices")
    weights = spec.weights and code.argument(spec.weights, "weights")
    output = Output(code, spec.epilogue, Array(spec.shape, source.dtype, source.block))
    array = output.array
    work = array.size // machine.lanes(widened(source.dtype)) * len(taps)
    with code.grid(array.stored_shape[:4], work) as (*outer, i):
        places = [code.number(indices(tap, i).astype("int64")) for tap in taps]
        with code.loop(array.shape[4]) as after, code.lanes(array.block) as lane:

            def point(place: Expr) -> Point:
                return Point.of(array, (*outer, place, after, lane)[: len(array.stored_shape)])

            terms = [read_source(source, operands, point(place)) for place in places]
            if weights:
                terms = [x * weights(tap, i) for tap, x in enumerate(terms)]
            output.write(point(i), sum(terms[1:], terms[0]))
    return code.kernel(spec.name, array)
