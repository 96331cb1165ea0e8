"""A vectorised, parallel schedule for any function that TE made."""

from __future__ import annotations

import math
from contextlib import suppress

from ..._tvm import Expr, PrimFunc, dtype_of, opaque, tir
from ..._tvm.nodes import Call, Load, contains, map_nodes, operator, variables_in
from ..._tvm.schedule import (
    Block,
    BlockNode,
    Loop,
    Schedule,
    ScheduleError,
    blocks_of,
    lower_blocks,
    schedule_of,
)
from ..cpu.machine import Machine
from ..cpu.tasks import MIN_LANES, PARALLEL_WORK, TASK_ROW
from ..tir import functions as fn
from ..tir.divisions import with_safe_divisions
from ..tir.floats import with_exact_floats
from ..tir.lets import without_lets
from . import stages

_POLYNOMIALS = {"exp": fn.exp, "erf": fn.erf, "tanh": fn.tanh, "sigmoid": fn.sigmoid}
_SCALAR_ONLY = ("sinh", "cosh")
"""TVM fails to compile a vector of these. A library function it calls once for each lane."""


def schedule(func: PrimFunc, machine: Machine) -> PrimFunc:
    """Stages that are hand-written loops, or that have symbolic extents, stay as they are."""
    if not stages.is_made_by_te(func):
        return func
    stages.inline_cheap(s := schedule_of(func))
    for block in stages.of(s):
        with suppress(ScheduleError):
            _schedule_stage(s, block, machine.lanes("float32"))
    stages.start_outside_loops(s)
    (func,) = s.mod.functions.values()
    func = map_nodes(stages.without_scope_marks(func), tir.For, _one_launch)
    func = map_nodes(func, tir.For, _with_true_flags)
    func = with_safe_divisions(_with_our_arithmetic(with_exact_floats(func)))
    return without_lets(lower_blocks(func)) if contains(func, tir.Let) else func


def _one_launch(loop: tir.For) -> tir.For:
    """TVM's scatters wake the threads again for each row, however short."""
    inner = loop.body
    if loop.kind != tir.ForKind.SERIAL or getattr(inner, "kind", None) != tir.ForKind.PARALLEL:
        return loop
    row = tir.For(inner.loop_var, inner.min, inner.extent, loop.kind, inner.body)
    return tir.For(loop.loop_var, loop.min, loop.extent, loop.kind, row)


def _with_true_flags(loop: tir.For) -> tir.For:
    """TVM loads a vector of bools as bits, but a bool that all lanes share as a byte, and LLVM
    refuses to mix the two. A comparison makes each a bit."""

    def compared(load: Expr) -> Expr:
        return tir.NE(opaque(load.astype("int32")), 0) if dtype_of(load) == "bool" else load

    return map_nodes(loop, Load, compared) if loop.kind == tir.ForKind.VECTORIZED else loop


def _extent(s: Schedule, loop: Loop) -> int:
    return int(s.get(loop).extent)


def _vector(extent: int, lanes: int) -> int:
    """A width that divides `extent` and is worth a vector, or 1."""
    if extent <= 2 * lanes:
        return extent
    widths = [n for n in range(MIN_LANES, 2 * lanes + 1) if extent % n == 0]
    return max(widths, key=lambda n: (math.gcd(n, 2 * lanes), n), default=1)


def _schedule_stage(s: Schedule, block: Block, lanes: int) -> None:
    node = s.get(block)
    axes = list(zip(s.get_loops(block), node.iter_vars, strict=True))
    spatial = [loop for loop, axis in axes if axis.iter_type == tir.IterVar.DataPar]
    reduced = [loop for loop, axis in axes if axis.iter_type == tir.IterVar.CommReduce]
    if len(spatial) + len(reduced) < len(axes):
        return
    parallel = stages.work(s, block) >= PARALLEL_WORK * lanes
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
    tiles, inner = s.split(column, [None, width if width > 1 else min(extent, TASK_ROW)])
    s.reorder(*outer, tiles, *reduced, inner)
    if width > 1:
        s.vectorize(inner)
    if parallel:
        # Fusing costs a division per task, so the loop over a short row stays out of it.
        is_short = not reduced and extent <= TASK_ROW
        s.parallel(s.fuse(*outer) if is_short else s.fuse(*outer, tiles))
    if reduced:
        s.decompose_reduction(block, reduced[0])


def _across_terms(
    s: Schedule, block: Block, spatial: list[Loop], reduced: list[Loop], lanes: int, parallel: bool
) -> None:
    """Each lane reduces a share of one output's terms, and the lanes are reduced at the end."""
    extent = _extent(s, reduced[-1])
    width = _vector(extent, lanes)
    if extent > 2 * lanes and width > 1 and len(s.get(block).writes) == 1:
        # TVM's rfactor fails if a stage beside this one has no loop.
        for other in blocks_of(s):
            if not s.get_loops(other):
                s.add_unit_loop(other)
        _, inner = s.split(reduced[-1], [None, width])
        partial = s.rfactor(inner, -1)
        loops = s.get_loops(partial)
        s.vectorize(loops[-1])
        if spatial and parallel:
            s.parallel(s.fuse(*loops[: len(spatial)]))
        s.decompose_reduction(partial, loops[len(spatial)])
    if spatial and parallel:
        s.parallel(s.fuse(*s.get_loops(block)[: len(spatial)]))


def parallel_loops(func: PrimFunc) -> PrimFunc:
    """One TE compute, with its rows shared among threads. LLVM vectorises what it can."""
    s = schedule_of(func)
    (block,) = blocks_of(s)
    axes = list(zip(s.get_loops(block), s.get(block).iter_vars, strict=True))
    outer = [loop for loop, axis in axes if axis.iter_type == tir.IterVar.DataPar][:-1]
    if outer and math.prod(int(axis.dom.extent) for _, axis in axes) >= MIN_LANES * PARALLEL_WORK:
        s.parallel(s.fuse(*outer))
    return with_safe_divisions(lower_blocks(s.mod["main"]))


def _with_our_arithmetic(func: PrimFunc) -> PrimFunc:
    """Vectorised functions, and NaN as our kernels keep it. A schedule needs TVM's own maximum,
    so this comes after."""
    func = map_nodes(map_nodes(func, Call, _vectorisable), BlockNode, stages.from_infinity)
    return map_nodes(func, (tir.Max, tir.Min), _keeping_nan)


def _vectorisable(call: Expr) -> Expr:
    name = operator(call)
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
