"""Kernels as plain C functions that allocate nothing and start no thread.

A kernel is cut into stages: each of its outermost parallel loops, and what lies between them. The
caller splits a stage's tasks and passes in its large buffers, which get lifetimes of their own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import tvm
from tvm import tirx as tir
from tvm.target import Target
from tvm_ffi import structural_equal, structural_hash

from ..._tvm import PrimFunc
from ..._tvm.codegen import c_functions
from ..._tvm.nodes import ON_STACK, map_nodes, nodes_of, operator, variables_in
from ..._tvm.schedule import lower_blocks
from ...errors import Error
from ...kernels.guard import REPORT


@dataclass(frozen=True, eq=False)
class Stage:
    """In C it takes `shared`, `private` and `sizes`, and then its first task and their count."""

    func: PrimFunc
    tasks: int
    shared: tuple[Any, ...]
    """Arguments of the kernel, and buffers that it allocated for all its threads."""
    private: tuple[Any, ...]
    """Buffers of which each thread needs its own."""
    sizes: tuple[Any, ...]
    """The kernel's variables for sizes that depend on the data."""


def _size_variables(kernel: PrimFunc) -> tuple[Any, ...]:
    """Those that a kernel takes as numbers, or in the shapes of its buffers."""
    sizes = (p.shape if tir.is_buffer_var(p) else [p] for p in kernel.params)
    return tuple(dict.fromkeys(x for shape in sizes for n in shape for x in variables_in(n)))


def _statements(body: Any) -> Iterator[Any]:
    if isinstance(body, tir.SeqStmt):
        for each in body.seq:
            yield from _statements(each)
    else:
        yield body


def _with_kind(loop: Any, kind: tir.ForKind) -> Any:
    parts = loop.thread_binding, loop.annotations, loop.step
    return tir.For(loop.loop_var, loop.min, loop.extent, kind, loop.body, *parts)


def _serial(loop: Any) -> Any:
    return _with_kind(loop, tir.ForKind.SERIAL) if loop.kind == tir.ForKind.PARALLEL else loop


def _tasks(statement: Any) -> int:
    if not isinstance(statement, tir.For) or statement.kind != tir.ForKind.PARALLEL:
        return 1
    return int(statement.extent) if isinstance(statement.extent, tir.IntImm) else 1


def split(kernel: PrimFunc) -> list[Stage]:
    statements = list(_statements(lower_blocks(kernel).body))
    allocations = [s for s in statements if isinstance(s, tir.AllocBuffer)]
    statements = [s for s in statements if not isinstance(s, tir.AllocBuffer)]
    runs = [statements]
    # A value that is named outside every loop could not reach the next function.
    if not any(isinstance(s, tir.Bind | tir.DeclBuffer) for s in statements):
        groups = groupby(statements, lambda s: id(s) if _tasks(s) > 1 else None)
        runs = [list(group) for _, group in groups]
    used = [set(nodes_of(run, tvm.ir.Var)) for run in runs]

    stages, buffers = [], [*filter(tir.is_buffer_var, kernel.params)]
    for run, variables in zip(runs, used, strict=True):
        tasks = _tasks(run[0]) if len(run) == 1 else 1
        shared, own = [b for b in buffers if b in variables], []
        for allocation in allocations:
            if allocation.buffer in variables:
                if tasks == 1 and sum(allocation.buffer in other for other in used) == 1:
                    own.append(allocation)
                else:
                    shared.append(allocation.buffer)
        stages.append(_stage(kernel, tir.stmt_seq(*own, *run), tasks, shared))
    return stages


class Kernels:
    """Those of a bundle. Equal kernels have the same stages, so their code is generated once."""

    def __init__(self) -> None:
        self._by_hash: dict[int, list[tuple[PrimFunc, list[Stage]]]] = {}

    def add(self, kernel: PrimFunc) -> tuple[PrimFunc, list[Stage]]:
        """The first kernel to equal this one, and the stages, which are in that one's variables."""
        if _size_variables(kernel):
            # These may be the variables of one `main`, which mean nothing in another.
            return kernel, split(kernel)
        kernel = kernel.without_attr("global_symbol")
        alike = self._by_hash.setdefault(structural_hash(kernel), [])
        for known in alike:
            if structural_equal(known[0], kernel):
                return known
        alike.append((kernel, split(kernel)))
        return alike[-1]


def _stage(kernel: PrimFunc, body: Any, tasks: int, shared: list[Any]) -> Stage:
    private = []

    def passed_in(allocation: Any) -> Any:
        if ON_STACK in allocation.annotations:
            return allocation
        private.append(allocation.buffer)
        return tir.Evaluate(0)

    body = map_nodes(map_nodes(body, tir.For, _serial), tir.AllocBuffer, passed_in)
    body = _with_kind(body, tir.ForKind.PARALLEL) if tasks > 1 else body
    sizes = _size_variables(kernel)
    func = tir.PrimFunc([*shared, *private, *sizes], body, attrs=kernel.attrs)
    return Stage(func, tasks, tuple(shared), tuple(private), sizes)


def _callable_from_c(func: PrimFunc) -> PrimFunc:
    first, count = tir.Var("first", "int32"), tir.Var("count", "int32")

    def share(loop: Any) -> Any:
        """The bounds change nothing, but let TVM and LLVM simplify the loop's divisions."""
        if loop.kind != tir.ForKind.PARALLEL:
            return loop
        i, kind = tir.Var("i", "int32"), loop.loop_var.ty.dtype
        task = tir.min(tir.max(first + i, 0), int(loop.extent) - 1).astype(kind) + loop.min
        body = tir.stmt_seq(tir.Bind(loop.loop_var, task), loop.body)
        return tir.For(i, 0, count, tir.ForKind.SERIAL, body)

    def on_stack(allocation: Any) -> Any:
        if not all(isinstance(n, tir.IntImm) for n in allocation.buffer.shape):
            raise Error("a C bundle cannot hold an operator that allocates as it goes")
        marks = {**allocation.annotations, ON_STACK: tir.const(True)}
        return tir.AllocBuffer(allocation.buffer, marks)

    def silent(statement: Any) -> Any:
        """A guard only returns -1 here: there is no runtime to take its message."""
        call = statement.value
        is_report = operator(call) == "call_extern" and call.args[0].value == REPORT
        return tir.Evaluate(0) if is_report else statement

    buffers = [*filter(tir.is_buffer_var, func.params)]
    sizes = list(func.params)[len(buffers) :]
    pointers = [tvm.ir.Var(b.name, b.data.ty) for b in buffers]
    views = [tir.DeclBuffer(b, data=p) for b, p in zip(buffers, pointers, strict=True)]
    body = map_nodes(map_nodes(func.body, tir.For, share), tir.AllocBuffer, on_stack)
    body = map_nodes(body, tir.Evaluate, silent)
    # TVM's hand-written operators leave each buffer's offset to its caller.
    offsets = [b.elem_offset for b in buffers if isinstance(b.elem_offset, tvm.ir.Var)]
    zeros = [tir.Bind(offset, tir.const(0, offset.ty.dtype)) for offset in offsets]
    body = tir.stmt_seq(*zeros, *views, body, tir.Return(tir.const(0, "int32")))
    return tir.PrimFunc(
        [*pointers, *sizes, first, count], body, tvm.ir.PrimType("int32"), func.attrs
    )


def generate(stages: dict[Stage, str], target: Target) -> tvm.runtime.Module:
    """The code of stages, each under its name."""
    funcs = {name: stage.func.with_attr("global_symbol", name) for stage, name in stages.items()}
    return c_functions(tvm.IRModule(funcs), target, _callable_from_c)
