"""TVM 0.27."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir as scheduling
from tvm import sym
from tvm import tirx as tir
from tvm.target import codegen

__all__ = ["scheduling", "tir"]

BlockNode = scheduling.SBlock
Allocation = tir.AllocBuffer
NO_ALIAS = "tirx.noalias"
Analyzer = sym.Analyzer
Call = tvm.ir.Call
llvm_intrinsic = tir.call_llvm_pure_intrin
Load = tvm.ir.TensorLoad
register_error = tvm_ffi.register_error
is_valid_cpu = codegen.llvm_is_valid_cpu
get_block = scheduling.Schedule.get_sblock


def dtype_of(expr: Any) -> str:
    return str(expr.ty.dtype)


def map_nodes(
    root: Any,
    kind: type | tuple[type, ...],
    replace: Callable[[Any], Any],
    *,
    outermost_first: bool = False,
) -> Any:
    """`root` with `replace` applied to each node of a kind."""
    return tvm_ffi.structural_map(root, (kind, replace), order="pre" if outermost_first else "post")


def nodes_of(root: Any, kind: type | tuple[type, ...]) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def opaque(value: Any) -> Any:
    """The same integer, in a form that TVM's analysis of indices cannot see into."""
    return tir.BitwiseOr(value, tir.const(0, dtype_of(value)))


def buffer(shape: Sequence[Any], dtype: str, name: str, scope: str = "") -> Any:
    return tir.decl_buffer(list(shape), dtype, name, scope=scope, layout=None)


def prefetch(element: Any, to_write: bool, level: int = 1) -> Any:
    """Into the cache of that level. The element need not exist."""
    arguments = tir.address_of(element), int(to_write), 4 - level, 1
    return tir.Evaluate(tir.call_intrin("void", "tirx.prefetch", *arguments))


def barrier() -> Any:
    """For the threads of a block on a GPU."""
    return tir.Evaluate(tir.op.tvm_storage_sync("shared"))


def allocating(buffers: Sequence[Any], body: Any) -> Any:
    """Each must have one axis: TVM would allocate only the last."""
    assert all(len(each.shape) == 1 for each in buffers)
    return tir.stmt_seq(*map(tir.AllocBuffer, buffers), body)


def annotated(node: Any, marks: Callable[[Sequence[Any]], dict[str, Any]]) -> Any:
    """An allocation, with the annotations that `marks` gives for its shape."""
    return tir.AllocBuffer(node.buffer, {**node.annotations, **marks(node.buffer.shape)})


def arguments(func: Any) -> list[Any]:
    """The buffers that a PrimFunc takes."""
    return list(func.params)


def loaded(load: Any) -> Any:
    """The buffer that a load reads."""
    return load.source


def rooted(body: Any) -> Any:
    return scheduling.SBlockRealize([], True, BlockNode([], [], [], "root", body))


def sealed(func: Any) -> Any:
    """A lowered `func`, with the root block that Relax wants, marked to be left as it is."""
    marks = {"op_pattern": 8, "tirx.is_scheduled": True}
    return func.with_body(rooted(func.body)).with_attr(marks).without_attr("global_symbol")
