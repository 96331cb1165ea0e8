"""A vectorised, parallel schedule for any function that TE made."""

from __future__ import annotations

import math
from contextlib import suppress

from ..._tvm import (
    Block,
    BlockNode,
    Call,
    Expr,
    Load,
    Loop,
    PrimFunc,
    Schedule,
    ScheduleError,
    contains,
    dtype_of,
    get_block,
    lower_blocks,
    map_nodes,
    schedule_of,
    tir,
    variables_in,
)
from .. import functions as fn
from ..divisions import with_safe_divisions
from ..machine import Machine
from .lets import without_lets
from .loops import PARALLEL_WORK, TASK_ROW

_POLYNOMIALS = {"exp": fn.exp, "erf": fn.erf, "tanh": fn.tanh, "sigmoid": fn.sigmoid}
_SCALAR_ONLY = ("sinh", "cosh")
"""TVM fails to compile a vector of these. A library function it calls once for each lane."""
_MIN_LANES = 4


def schedule(func: PrimFunc, machine: Machine) -> PrimFunc:
    """Stages that are hand-written loops, or that have symbolic extents, stay as they are."""
    if not hasattr(func.body, "block") or func.body.block.name_hint != "root":
        return func
    s = schedule_of(map_nodes(func, BlockNode, _from_infinity))
    for block in _stages(s):
        if _is_worth_inlining(s, block):
            with suppress(ScheduleError):
                s.compute_inline(block)
    for block in _stages(s):
        with suppress(ScheduleError):
            _schedule_stage(s, block, machine.lanes("float32"))
    (func,) = s.mod.functions.values()
    func = map_nodes(map_nodes(func, Call, _vectorisable), (tir.Max, tir.Min), _keeping_nan)
    func = with_safe_divisions(func)
    return without_lets(lower_blocks(func)) if contains(func, tir.Let) else func


def _stages(s: Schedule) -> list[Block]:
    blocks = s.get_child_blocks(get_block(s, "root"))
    return [
        block
        for block in blocks
        if s.get(block).iter_vars
        and len(s.get_loops(block)) == len(s.get(block).iter_vars)
        and all(isinstance(s.get(loop).extent, tir.IntImm) for loop in s.get_loops(block))
    ]


def _extent(s: Schedule, loop: Loop) -> int:
    return int(s.get(loop).extent)


def _work(s: Schedule, block: Block) -> int:
    return math.prod(int(axis.dom.extent) for axis in s.get(block).iter_vars)


def _is_worth_inlining(s: Schedule, block: Block) -> bool:
    """Whether its one consumer would compute each element about once."""
    consumers = s.get_consumers(block)
    if len(consumers) != 1 or not all(
        isinstance(axis.dom.extent, tir.IntImm) for axis in s.get(consumers[0]).iter_vars
    ):
        return False
    is_copy = isinstance(getattr(s.get(block).body, "value", None), Load)
    return is_copy or _work(s, consumers[0]) <= 2 * _work(s, block)


def _vector(extent: int, lanes: int) -> int:
    """A width that divides `extent` and is worth a vector, or 1."""
    if extent <= 2 * lanes:
        return extent
    widths = [n for n in range(_MIN_LANES, 2 * lanes + 1) if extent % n == 0]
    return max(widths, key=lambda n: (math.gcd(n, 2 * lanes), n), default=1)


def _schedule_stage(s: Schedule, block: Block, lanes: int) -> None:
    node = s.get(block)
    axes = [(loop, a) for loop, a in zip(s.get_loops(block), node.iter_vars, strict=True)]
    spatial = [loop for loop, axis in axes if axis.iter_type == tir.IterVar.DataPar]
    reduced = [loop for loop, axis in axes if axis.iter_type == tir.IterVar.CommReduce]
    if len(spatial) + len(reduced) < len(axes):
        return
    parallel = _work(s, block) >= PARALLEL_WORK * lanes
    long = [(loop, axis) for loop, axis in axes if _extent(s, loop) > 1]
    columns = [(loop, axis) for loop, axis in long if axis.iter_type == tir.IterVar.DataPar][-1:]
    if not reduced or (columns and _runs_along(node, columns[0][1].var)):
        _across_outputs(s, block, spatial, reduced, [loop for loop, _ in columns], lanes, parallel)
    else:
        _across_terms(s, block, spatial, reduced, lanes, parallel)


def _runs_along(node: BlockNode, var: Expr) -> bool:
    """Whether some input is contiguous in `var`."""
    for read in node.reads:
        moving = [r.min for r in read.region if not isinstance(r.min, tir.IntImm)]
        if moving and any(var.same_as(other) for other in variables_in(moving[-1])):
            return True
    return False


def _across_outputs(
    s: Schedule,
    block: Block,
    spatial: list[Loop],
    reduced: list[Loop],
    columns: list[Loop],
    lanes: int,
    parallel: bool,
) -> None:
    """Each lane is an output. A row that no vector divides is left to LLVM's loop vectoriser."""
    if not columns:
        return
    (column,) = columns
    outer, extent = [loop for loop in spatial if not loop.same_as(column)], _extent(s, column)
    width = _vector(extent, lanes)
    if width == 1:
        tiles, inner = s.split(column, [None, min(extent, TASK_ROW)])
    else:
        tiles, inner = s.split(column, [None, width])
    s.reorder(*outer, tiles, *reduced, inner)
    if width > 1:
        s.vectorize(inner)
    # Fusing costs a division per task, so the loop over a short row stays out of it.
    if parallel:
        s.parallel(
            s.fuse(*outer, tiles) if reduced or extent > TASK_ROW or not outer else s.fuse(*outer)
        )
    if reduced:
        s.decompose_reduction(block, reduced[0])


def _across_terms(
    s: Schedule, block: Block, spatial: list[Loop], reduced: list[Loop], lanes: int, parallel: bool
) -> None:
    """Each lane reduces a share of one output's terms, and the lanes are reduced at the end."""
    extent = _extent(s, reduced[-1])
    width = _vector(extent, lanes)
    if extent > 2 * lanes and width > 1 and len(s.get(block).writes) == 1:
        _, inner = s.split(reduced[-1], [None, width])
        partial = s.rfactor(inner, -1)
        loops = s.get_loops(partial)
        s.vectorize(loops[-1])
        if spatial and parallel:
            s.parallel(s.fuse(*loops[: len(spatial)]))
        s.decompose_reduction(partial, loops[len(spatial)])
    elif spatial and parallel:
        s.parallel(s.fuse(*spatial))


def _vectorisable(call: Expr) -> Expr:
    name = str(getattr(call.op, "name", "")).rpartition(".")[2]
    if name in _SCALAR_ONLY:
        wide = call.args[0].astype("float64")
        return tir.call_pure_extern("float64", name, wide).astype(dtype_of(call))
    if name in _POLYNOMIALS and dtype_of(call) == "float32":
        return _POLYNOMIALS[name](*call.args)
    return call


def _keeping_nan(node: Expr) -> Expr:
    """TVM's own maximum keeps or drops a NaN by which side it is on."""
    if dtype_of(node) not in ("float32", "float64"):
        return node
    intrinsic = "llvm.maximum" if isinstance(node, tir.Max) else "llvm.minimum"
    return tir.call_llvm_pure_intrin(dtype_of(node), intrinsic, node.a, node.b)


def _from_infinity(block: BlockNode) -> BlockNode:
    """TE starts a maximum from the lowest finite number, which is wrong for a row of `-inf`."""
    start = getattr(block.init, "value", None)
    if not isinstance(start, tir.FloatImm) or not isinstance(block.body.value, tir.Max | tir.Min):
        return block
    infinity = tir.const(math.copysign(math.inf, start.value), dtype_of(start))
    init = tir.BufferStore(block.init.buffer, infinity, block.init.indices)
    return map_nodes(block, tir.BufferStore, lambda old: init if old.value.same_as(start) else old)
