"""TensorIR's blocks and schedules, under one name on both versions of TVM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import tvm
from tvm import te

from . import PrimFunc, tir, version
from .nodes import on_stack

Block: TypeAlias = Any
Loop: TypeAlias = Any
Schedule: TypeAlias = Any
BlockNode: Any = version.BlockNode
ScheduleError, rooted = version.scheduling.schedule.ScheduleError, version.rooted

_LOWER_BLOCKS = tvm.transform.Sequential(
    [
        version.scheduling.transform.LowerInitBlock(),
        version.scheduling.transform.PlanAndUpdateBufferAllocationLocation(),
        version.scheduling.transform.ConvertBlocksToOpaque(),
        version.scheduling.transform.CompactBufferAllocation(),
        version.scheduling.transform.LowerMatchBuffer(),
        version.scheduling.transform.LowerOpaqueBlock(),
    ]
)


def blocks_of(s: Schedule) -> list[Block]:
    """The outermost ones."""
    return list(s.get_child_blocks(version.get_block(s, "root")))


def prim_func(tensors: Sequence[te.Tensor]) -> PrimFunc:
    return te.create_prim_func(list(tensors), index_dtype_override="int64")


def schedule_of(func: PrimFunc) -> Schedule:
    return version.scheduling.Schedule(func, error_render_level="fast")


def unrooted(body: Any) -> Any:
    """A function's body, less its root block if it has one."""
    return body.block.body if hasattr(body, "block") else body


def statements_of(func: PrimFunc) -> list[Any]:
    """Those at its top level, in order."""
    body = unrooted(func.body)
    return list(body.seq) if isinstance(body, tir.SeqStmt) else [body]


def lower_blocks(func: PrimFunc, small_on_stack: bool = True) -> PrimFunc:
    """A scheduled function as plain loops."""
    # These passes are ours, and no business of the caller's instruments or `disabled_pass`.
    with tvm.transform.PassContext():
        func = _LOWER_BLOCKS(tvm.IRModule({"main": func}))["main"]
    return on_stack(func) if small_on_stack else func
