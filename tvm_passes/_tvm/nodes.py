"""Finding and replacing the nodes of TVM's IR, under one name on both versions of TVM."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm

from . import Expr, PrimFunc, tir, version

Allocation: Any = version.Allocation
Call, Load, loaded = version.Call, version.Load, version.loaded
map_nodes, nodes_of = version.map_nodes, version.nodes_of
ON_STACK = "disable_lower_builtin"
"""The annotation that keeps an allocation from TVM's workspace allocator."""
_STACK_ELEMENTS = 4096


def operator(value: Any) -> str | None:
    """The last part of the name of the operator that `value` calls: "conv2d", "exp"."""
    if isinstance(value, Call) and isinstance(value.op, tvm.ir.Op):
        return str(value.op.name).rpartition(".")[2]
    return None


def contains(
    root: Any, kind: type | tuple[type, ...], test: Callable[[Any], bool] = lambda _: True
) -> bool:
    """Whether `root` has a node of a kind that passes `test`."""
    return any(map(test, nodes_of(root, kind)))


def calls_runtime(kernel: PrimFunc) -> bool:
    return contains(kernel, Call, lambda call: "packed" in (operator(call) or ""))


def is_scratch(statement: tir.Stmt) -> bool:
    """On TVM 0.27: whether it allocates memory that all of a GPU's threads share."""
    return isinstance(statement, Allocation) and statement.buffer.scope() == "global"


def substituted(body: Expr, name: Expr, value: Expr) -> Expr:
    return map_nodes(body, tir.Var, lambda var: value if var.same_as(name) else var)


def variables_in(expr: Expr) -> list[Expr]:
    return list(tir.analysis.undefined_vars(expr))


def on_stack(func: PrimFunc) -> PrimFunc:
    """Keep the small buffers of a function without blocks on the stack.

    TVM takes a buffer of 1 kB or more from its workspace allocator, and LLVM cannot keep such a
    buffer in registers. A bundle heeds the mark; in a library, 0.27's `StorageRewrite` drops it.
    """

    def marks(shape: Sequence[Expr]) -> dict[str, Expr]:
        size = math.prod(int(n) if isinstance(n, tir.IntImm) else math.inf for n in shape)
        return {ON_STACK: tir.const(True)} if size <= _STACK_ELEMENTS else {}

    return map_nodes(func, Allocation, lambda node: version.annotated(node, marks))
