"""When the CPU's kernels share work among threads, and the plainest schedule that does."""

from __future__ import annotations

import math

from ..._tvm import PrimFunc, get_block, lower_blocks, schedule_of, tir
from ..specs.array import ceil_div
from ..tir.divisions import with_safe_divisions
from .machine import Machine

PARALLEL_WORK = 1 << 12
"""Vector operations below which waking a second thread costs more than it saves."""
MIN_LANES = 4
"""The narrowest vector that is worth using."""
TASK_ROW = 1024
"""Longer rows are cut up, so that one long signal is shared among threads too."""


def parallel_loops(func: PrimFunc) -> PrimFunc:
    """One TE compute, with its rows shared among threads. LLVM vectorises what it can."""
    s = schedule_of(func)
    (block,) = s.get_child_blocks(get_block(s, "root"))
    axes = list(zip(s.get_loops(block), s.get(block).iter_vars, strict=True))
    outer = [loop for loop, axis in axes if axis.iter_type == tir.IterVar.DataPar][:-1]
    if outer and math.prod(int(axis.dom.extent) for _, axis in axes) >= MIN_LANES * PARALLEL_WORK:
        s.parallel(s.fuse(*outer))
    return with_safe_divisions(lower_blocks(s.mod["main"]))


def keeps_cores_busy(tasks: int, machine: Machine) -> bool:
    """Whether equal tasks, dealt out evenly, leave the cores little time idle."""
    return tasks / (ceil_div(tasks, machine.cores) * machine.cores) > 0.85
