"""What the fallback schedules for llvm and for cuda share. A stage is one TE compute's block."""

from __future__ import annotations

import math
from contextlib import suppress

from ..._tvm import Expr, PrimFunc, dtype_of, tir
from ..._tvm.nodes import Load, map_nodes
from ..._tvm.schedule import Block, BlockNode, Schedule, ScheduleError, blocks_of


def is_made_by_te(func: PrimFunc) -> bool:
    return hasattr(func.body, "block") and func.body.block.name_hint == "root"


def of(s: Schedule) -> list[Block]:
    """The stages that have fixed, whole loops."""
    return [
        block
        for block in blocks_of(s)
        if s.get(block).iter_vars
        and len(s.get_loops(block)) == len(s.get(block).iter_vars)
        and all(_is_positive(s.get(loop).extent) for loop in s.get_loops(block))
    ]


def work(s: Schedule, block: Block) -> int:
    return math.prod(int(axis.dom.extent) for axis in s.get(block).iter_vars)


def _is_worth_inlining(s: Schedule, block: Block) -> bool:
    """Whether its one consumer would compute each element about once."""
    consumers = s.get_consumers(block)
    if len(consumers) != 1 or not all(
        isinstance(axis.dom.extent, tir.IntImm) for axis in s.get(consumers[0]).iter_vars
    ):
        return False
    is_copy = isinstance(getattr(s.get(block).body, "value", None), Load)
    return is_copy or work(s, consumers[0]) <= 2 * work(s, block)


def inline_cheap(s: Schedule) -> None:
    for block in of(s):
        if _is_worth_inlining(s, block):
            with suppress(ScheduleError):
                s.compute_inline(block)


def start_outside_loops(s: Schedule) -> None:
    """TVM sets a reduction's start in its first iteration, which a symbolic loop may not have."""
    for block in blocks_of(s):
        axes = [axis for axis in s.get(block).iter_vars if axis.iter_type == tir.IterVar.CommReduce]
        if s.get(block).init is not None and not all(_is_positive(a.dom.extent) for a in axes):
            s.decompose_reduction(block, s.get_loops(block)[-len(axes)])


def without_scope_marks(func: PrimFunc) -> PrimFunc:
    """TVM's scatters carry a mark that its own code generator warns about."""
    return map_nodes(func, tir.AttrStmt, lambda m: m.body if m.attr_key == "pragma_scope" else m)


def _is_positive(extent: Expr) -> bool:
    return isinstance(extent, tir.IntImm) and extent.value > 0


def from_infinity(block: BlockNode) -> BlockNode:
    """TE starts a maximum from the lowest finite number, which is wrong for a row of `-inf`."""
    store = block.body if block.name_hint.endswith("_init") else block.init
    start = store.value if isinstance(store, tir.BufferStore) else None
    if not isinstance(start, tir.FloatImm):
        return block
    if abs(start.value) != tir.max_value(dtype_of(start)).value:
        return block
    infinity = tir.const(math.copysign(math.inf, start.value), dtype_of(start))
    new = tir.BufferStore(store.buffer, infinity, store.indices)
    return map_nodes(block, tir.BufferStore, lambda old: new if old.same_as(store) else old)
