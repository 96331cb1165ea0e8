"""Recurrent layers. A thread takes a sequence, and a vector takes a block of units."""

from __future__ import annotations

from functools import partial

from ..._tvm import tir
from ..kernel import Kernel
from ..specs import Recurrent
from ..specs.recurrent import LANES
from ..tir.recurrent import Recurrence
from .builder import CpuBuilder
from .machine import Machine


def kernel(spec: Recurrent, machine: Machine) -> Kernel:
    loops = Recurrence(code := CpuBuilder(machine), spec, LANES)
    with code.loop(loops.tasks, tir.ForKind.PARALLEL) as number:
        loops.task(number, partial(code.loops, spec.blocks, 1))
    return code.kernel(spec.kind.lower(), loops.out.array)
