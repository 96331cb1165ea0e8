"""Recurrent layers. A block of threads takes a sequence, and a thread takes a unit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..._tvm import Expr
from ...sizes import ceil_div
from ..kernel import Kernel
from ..specs import Recurrent
from ..specs.recurrent import LANES
from ..tir.recurrent import Recurrence
from .builder import GpuBuilder
from .gpu import Gpu


def kernel(spec: Recurrent, gpu: Gpu) -> Kernel:
    loops, count = Recurrence(code := GpuBuilder(gpu), spec, 1), spec.blocks * LANES
    with code.launch(loops.tasks, threads := min(gpu.block, count)) as (number, thread):

        @contextmanager
        def units() -> Iterator[Sequence[Expr]]:
            with code.loop(ceil_div(count, threads)) as turn:
                unit = turn * threads + thread
                with code.when(unit < count):
                    yield unit // LANES, unit % LANES
            code.barrier()

        loops.task(number, units)
    return code.kernel(spec.kind.lower(), loops.out.array)
