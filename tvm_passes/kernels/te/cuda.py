"""A schedule for any other function: a thread for each element that a stage writes."""

from __future__ import annotations

from itertools import groupby, takewhile

from ..._tvm import Expr, PrimFunc, dtype_of, tir
from ..._tvm.nodes import Call, contains, is_scratch, map_nodes, operator, substituted
from ..._tvm.schedule import (
    Block,
    BlockNode,
    Schedule,
    blocks_of,
    lower_blocks,
    schedule_of,
    statements_of,
)
from ..cuda.builder import bound, finished, unless_empty
from ..cuda.gpu import Gpu
from ..tir import functions as fn
from ..tir.floats import with_exact_floats
from . import stages


def schedule(func: PrimFunc, gpu: Gpu) -> PrimFunc:
    """A stage that is hand-written loops gets one thread, unless it is one parallel loop."""
    if stages.is_made_by_te(func):
        stages.inline_cheap(s := schedule_of(func))
        for block in blocks_of(s):
            _share(s, block, gpu)
        stages.start_outside_loops(s)
        (func,) = s.mod.functions.values()
    func = with_exact_floats(stages.without_scope_marks(func))
    func = map_nodes(func, BlockNode, stages.from_infinity)
    func = map_nodes(func, (tir.Max, tir.Min), _keeping_nan)
    func = finished(lower_blocks(func, small_on_stack=False))
    return unless_empty(func.with_body(_launched(func, gpu)))


def _share(s: Schedule, block: Block, gpu: Gpu) -> None:
    loops, axes = s.get_loops(block), s.get(block).iter_vars
    if len(loops) != len(axes) or any(s.get(loop).kind != tir.ForKind.SERIAL for loop in loops):
        return
    if any(isinstance(n := axis.dom.extent, tir.IntImm) and not n.value for axis in axes):
        return  # TVM would divide by that 0, or launch one block for none.
    kinds = [axis.iter_type for axis in axes]
    if count := len(list(takewhile(lambda kind: kind == tir.IterVar.DataPar, kinds))):
        blocks, threads = s.split(s.fuse(*loops[:count]), [None, gpu.block])
        s.bind(blocks, "blockIdx.x")
        s.bind(threads, "threadIdx.x")


def _keeping_nan(node: Expr) -> Expr:
    if dtype_of(node) not in ("float32", "float64"):
        return node
    choose = fn.maximum if isinstance(node, tir.Max) else fn.minimum
    return fn.let(node.a, lambda a: fn.let(node.b, lambda b: choose(a, b)))


def _serial(loop: tir.For) -> tir.For:
    return tir.For(loop.loop_var, loop.min, loop.extent, tir.ForKind.SERIAL, loop.body)


def _in_threads(loop: tir.For, gpu: Gpu) -> tir.Stmt:
    """A parallel loop as a kernel, with a thread for each iteration."""
    blocks = (loop.extent + gpu.block - 1) // gpu.block
    block, in_grid = bound("blockIdx.x", blocks.astype("int32"))
    thread, in_block = bound("threadIdx.x", gpu.block)
    i = (block * gpu.block + thread).astype(dtype_of(loop.loop_var))
    body = substituted(map_nodes(loop.body, tir.For, _serial), loop.loop_var, loop.min + i)
    return in_grid(in_block(tir.IfThenElse(i < loop.extent, body, None)))


def _launched(func: PrimFunc, gpu: Gpu) -> tir.Stmt:
    """Each run of statements that would touch the GPU's memory from the host, as a kernel."""

    def is_for_host(statement: tir.Stmt) -> bool:
        return (
            contains(statement, tir.AttrStmt, lambda each: each.attr_key == "thread_extent")
            or contains(statement, Call, lambda call: "packed" in (operator(call) or ""))
            or is_scratch(statement)
        )

    statements: list[tir.Stmt] = []
    for for_host, run in groupby(statements_of(func), is_for_host):
        part = tir.stmt_seq(*run)
        if isinstance(part, tir.For) and part.kind == tir.ForKind.PARALLEL:
            part = _in_threads(part, gpu)
        elif not for_host:
            part = bound("threadIdx.x", 1)[1](map_nodes(part, tir.For, _serial))
        statements.append(part)
    return tir.stmt_seq(*statements)
