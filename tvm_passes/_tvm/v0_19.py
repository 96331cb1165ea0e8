"""TVM 0.19. Each name does what it does in `v0_27.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import tir
from tvm import tir as scheduling
from tvm.target import Target, codegen

__all__ = ["scheduling", "tir"]

BlockNode = tir.Block
Allocation = tir.Allocate
NO_ALIAS = "tir.noalias"
Analyzer = tvm.arith.Analyzer
Call = tir.Call
Load = tir.BufferLoad
register_error = tvm.error.register_error
get_block = tir.Schedule.get_block


def type_if_inferred(expr: Any) -> Any:
    """A Relay expression's `checked_type`, which raises if there is none, or else None."""
    return expr._checked_type_


def is_valid_cpu(name: str, triple: str) -> bool:
    return name in codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple}))


def dtype_of(expr: Any) -> str:
    return str(expr.dtype)


def map_nodes(
    root: Any,
    kind: type | tuple[type, ...],
    replace: Callable[[Any], Any],
    *,
    outermost_first: bool = False,
) -> Any:
    def again(node: Any) -> Any:
        return map_nodes(node, kind, replace, outermost_first=outermost_first)

    def before(node: Any) -> Any:
        """TVM does not look inside a node that is replaced on the way down."""
        return None if (new := replace(node)).same_as(node) else again(new)

    if isinstance(root, tir.PrimFunc):
        return root.with_body(again(root.body))
    if not isinstance(root, tir.Stmt):
        return again(tir.Evaluate(root)).value
    kinds = kind if isinstance(kind, tuple) else [kind]
    # Constants belong to TVM's common IR, so their type keys have no prefix.
    names = [("" if issubclass(k, tir.expr.ConstExpr) else "tir.") + k.__name__ for k in kinds]
    hooks = (before, None) if outermost_first else (None, replace)
    return tir.stmt_functor.ir_transform(root, *hooks, names)


def nodes_of(root: Any, kind: type | tuple[type, ...]) -> list[Any]:
    found: list[Any] = []
    tir.stmt_functor.post_order_visit(root, found.append)
    return [node for node in found if isinstance(node, kind)]


def opaque(value: Any) -> Any:
    return tir.call_intrin(value.dtype, "tir.bitwise_or", value, tir.const(0, value.dtype))


def llvm_intrinsic(dtype: str, name: str, *args: Any) -> Any:
    return tir.call_llvm_pure_intrin(dtype, name, tir.const(len(args), "uint32"), *args)


def buffer(shape: Sequence[Any], dtype: str, name: str, scope: str = "") -> Any:
    """A small buffer goes on the stack, and so in registers, only if its scope says "global"."""
    return tir.decl_buffer(list(shape), dtype, name, scope=scope or "global")


def prefetch(element: Any, to_write: bool, level: int = 1) -> Any:
    arguments = tir.address_of(element), int(to_write), 4 - level, 1
    return tir.Evaluate(tir.call_intrin("int32", "tir.prefetch", *arguments))


def barrier() -> Any:
    return tir.Evaluate(tir.call_intrin("int32", "tir.tvm_storage_sync", "shared"))


def allocating(buffers: Sequence[Any], body: Any) -> Any:
    for each in buffers:
        body = tir.Allocate(each.data, each.dtype, each.shape, tir.const(True), body)
    return body


def annotated(node: Any, marks: Callable[[Sequence[Any]], dict[str, Any]]) -> Any:
    parts = node.buffer_var, node.dtype, node.extents, node.condition, node.body
    return tir.Allocate(*parts, {**node.annotations, **marks(node.extents)})


def arguments(func: Any) -> list[Any]:
    return [func.buffer_map[param] for param in func.params]


def loaded(load: Any) -> Any:
    return load.buffer


def rooted(body: Any) -> Any:
    return tir.BlockRealize([], True, BlockNode([], [], [], "root", body))


def sealed(func: Any) -> Any:
    """For `te.extern`. Relay's lowering declares each buffer again, and then finds it twice."""
    func = map_nodes(func, tir.DeclBuffer, lambda declaration: declaration.body)
    return map_nodes(map_nodes(func, tir.For, _unshared_vectors), tir.Cast, _unshared_float)


# TVM 0.19 gives a repeated expression a name with debug information, which a recent LLVM rejects
# for anything but an integer. It does not share an expression that has a call in it.


def _unshared_float(cast: Any) -> Any:
    value = cast.value.astype("int32") if cast.value.dtype == "bool" else cast.value
    is_index = value.dtype in ("int32", "int64") and cast.dtype.startswith("float")
    return tir.Cast(cast.dtype, opaque(value)) if is_index else cast


def _unshared_vectors(loop: Any) -> Any:
    def unshared(node: Any) -> Any:
        is_index = node.a.dtype in ("int32", "int64") and not nodes_of(node, tir.Call)
        varies = is_index and any(var.same_as(loop.loop_var) for var in nodes_of(node, tir.Var))
        return type(node)(opaque(node.a), node.b) if varies else node

    def unshared_mask(select: Any) -> Any:
        mask = map_nodes(select.condition, (tir.LT, tir.LE, tir.GT, tir.GE, tir.EQ), unshared)
        return tir.Select(mask, select.true_value, select.false_value)

    if loop.kind != tir.ForKind.VECTORIZED:
        return loop
    not_linear = (tir.Min, tir.Max, tir.FloorDiv, tir.FloorMod)
    return map_nodes(map_nodes(loop, not_linear, unshared), tir.Select, unshared_mask)
