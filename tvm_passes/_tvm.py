"""The parts of TVM's tensor-level API whose names differ between its releases."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import s_tir, te
from tvm import tirx as tir

from .errors import Error

Expr: TypeAlias = Any
"""A scalar expression, or a Python number that stands for one."""
Block: TypeAlias = s_tir.schedule.SBlockRV
Loop: TypeAlias = s_tir.schedule.LoopRV
PrimFunc: TypeAlias = tir.PrimFunc
Schedule: TypeAlias = s_tir.Schedule
ScheduleError = s_tir.schedule.ScheduleError
BlockNode: TypeAlias = s_tir.SBlock
Call = tvm.ir.Call
Load = tvm.ir.TensorLoad

_STACK_ELEMENTS = 4096
_LOWER_BLOCKS = tvm.transform.Sequential(
    [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
    ]
)


@tvm_ffi.register_error
class TvmPassesError(Error):
    """TVM rebuilds an exception that leaves a pass from the name of its class."""


@contextmanager
def keeping_errors() -> Iterator[None]:
    """Around the body of a pass, so that an `Error` is still one when the caller gets it."""
    try:
        yield
    except Error as error:
        raise TvmPassesError(str(error)) from error


def dtype_of(expr: Expr) -> str:
    return str(expr.ty.dtype)


def operator(value: Any) -> str | None:
    """The last part of the name of the operator that `value` calls: "conv2d", "exp"."""
    if isinstance(value, Call) and isinstance(value.op, tvm.ir.Op):
        return str(value.op.name).rpartition(".")[2]
    return None


def index(value: Expr) -> Expr:
    """`value` as a 64-bit index. TVM narrows indices again wherever 32 bits are enough."""
    return tir.const(value, "int64") if isinstance(value, int) else value


def prim_func(tensors: Sequence[te.Tensor]) -> PrimFunc:
    return te.create_prim_func(list(tensors), index_dtype_override="int64")


def schedule_of(func: PrimFunc) -> Schedule:
    return Schedule(func, error_render_level="fast")


def get_block(schedule: Schedule, name: str) -> Block:
    return schedule.get_sblock(name)


def map_nodes(
    root: Any,
    kind: type | tuple[type, ...],
    replace: Callable[[Any], Any],
    *,
    outermost_first: bool = False,
) -> Any:
    """`root` with `replace` applied to each node of a kind."""
    return tvm_ffi.structural_map(root, (kind, replace), order="pre" if outermost_first else "post")


def contains(
    root: Any, kind: type | tuple[type, ...], test: Callable[[Any], bool] = lambda _: True
) -> bool:
    """Whether `root` has a node of a kind that passes `test`."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return any(map(test, found))


def variables_in(expr: Expr) -> list[Expr]:
    return list(tir.analysis.undefined_vars(expr))


def lower_blocks(func: PrimFunc) -> PrimFunc:
    """A scheduled function as plain loops, with its small buffers on the stack.

    TVM takes a buffer of 1 kB or more from its workspace allocator, and LLVM cannot keep such a
    buffer in registers. The mark that keeps it on the stack exists only once blocks are lowered.
    """

    def on_stack(node: tir.AllocBuffer) -> tir.AllocBuffer:
        sizes = (int(n) if isinstance(n, tir.IntImm) else math.inf for n in node.buffer.shape)
        if math.prod(sizes) > _STACK_ELEMENTS:
            return node
        marks = {**node.annotations, "disable_lower_builtin": tir.const(True)}
        return tir.AllocBuffer(node.buffer, marks)

    lowered = _LOWER_BLOCKS(tvm.IRModule({"main": func}))["main"]
    return map_nodes(lowered, tir.AllocBuffer, on_stack)


def redirect_output(
    func: PrimFunc,
    shape: Sequence[int],
    place: Callable[..., tuple[Sequence[Expr], Expr]],
) -> PrimFunc:
    """Give `func` an output of `shape`. `place` maps a store's index to (new index, condition)."""
    *inputs, old = func.params
    new = tir.decl_buffer([index(n) for n in shape], old.dtype, "output", layout=None)

    def move(store: tir.BufferStore) -> tir.Stmt:
        if not store.buffer.same_as(old):
            return store
        where, condition = place(*store.indices)
        moved = tir.BufferStore(new, store.value, [index(i) for i in where])
        return moved if condition is True else tir.IfThenElse(condition, moved, None)

    body = map_nodes(func.body, tir.BufferStore, move)
    return PrimFunc([*inputs, new], body, attrs=func.attrs)


def sealed(func: PrimFunc) -> PrimFunc:
    """A lowered `func`, with the root block that Relax wants, marked to be left as it is."""
    marks = {"op_pattern": 8, "tirx.is_scheduled": True}
    root = s_tir.SBlockRealize([], True, BlockNode([], [], [], "root", func.body))
    return func.with_body(root).with_attr(marks).without_attr("global_symbol")
