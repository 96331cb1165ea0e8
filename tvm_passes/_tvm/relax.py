"""The private parts of Relax and of its virtual machine that we rely on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as cpu_pipeline
from tvm.relax.backend.cuda import pipeline as cuda_pipeline
from tvm.target import Target

from .nodes import map_nodes, operator

PHASES = {"llvm": cpu_pipeline, "cuda": cuda_pipeline}
"""For each kind of target, a module with the phases of TVM's default pipeline."""
_BOOKKEEPING = (
    *("alloc_tensor", "kill_object", "null_value", "vm.builtin.reshape"),
    *("vm.builtin.check_tensor_info", "vm.builtin.match_shape"),
)


def is_bookkeeping(call: relax.Call) -> bool:
    """Whether a call that is lowered for the virtual machine touches no tensor's elements."""
    return (operator(call) or getattr(call.op, "global_symbol", "")) in _BOOKKEEPING


def from_host(x: relax.Expr, ty: tvm.ir.Type) -> relax.Expr:
    """A copy on the virtual machine's device. `to_device` would need that one's number now."""
    return relax.call_dps_packed("runtime.TVMTensorCopyFromTo", [x], ty)


def read_on_host(vector: relax.Expr) -> relax.Expr:
    """A vector of one int64, on any device, as a shape. The host waits for it."""
    ty = relax.ShapeType(ndim=1)
    return relax.call_pure_packed("vm.builtin.tensor_to_shape", vector, ty_args=ty)


def is_builtin(name: str) -> bool:
    """Whether a function that the virtual machine calls is its own, and no kernel."""
    return name.startswith(("vm.builtin.", "runtime."))


def fresh_outputs(main: relax.Function, count: int) -> dict[int, relax.Var]:
    """Which of the `count` outputs of `main`, as lowered for the virtual machine, each call
    allocates for that output alone, with that storage. An input, a constant or a repeated output
    is not fresh."""
    storages: dict[relax.Expr, list[relax.Var | None]] = {}

    def storages_of(value: relax.Expr) -> list[relax.Var | None]:
        """One for each tensor in `value`. None if it is not known."""
        callee = getattr(value.op, "global_symbol", "") if isinstance(value, relax.Call) else ""
        if isinstance(value, relax.Tuple):
            return [storage for field in value.fields for storage in storages_of(field)]
        if operator(value) == "alloc_tensor" or callee == "vm.builtin.reshape":
            return storages_of(value.args[0])
        return storages.get(value, [None])

    for var, value in ((b.var, b.value) for block in main.body.blocks for b in block.bindings):
        storages[var] = [var] if operator(value) == "alloc_storage" else storages_of(value)
    outputs = storages_of(main.body.body)
    fresh = {i: x for i, x in enumerate(outputs) if x is not None and outputs.count(x) == 1}
    return fresh if len(outputs) == count else {}


def view_of(
    tensor: relax.Expr, shape: relax.Expr, dtype: relax.Expr, offset: relax.Expr
) -> relax.Expr:
    """In a function that is lowered for the virtual machine. `offset` is in bytes."""
    return relax.Call(
        relax.ExternFunc("runtime.TVMTensorCreateView"), [tensor, shape, dtype, offset]
    )


def renamed(
    function: Any, own: tvm.ir.GlobalVar, names: Mapping[tvm.ir.GlobalVar, tvm.ir.GlobalVar]
) -> Any:
    """The function that a module has as `own`, for one where functions have other `names`."""
    function = map_nodes(function, tvm.ir.GlobalVar, lambda var: names.get(var, var))
    has_symbol = function.attrs and "global_symbol" in function.attrs
    return function.with_attr("global_symbol", names[own].name_hint) if has_symbol else function


def external_modules(attrs: Any) -> tuple[list[tvm.runtime.Module], dict[str, Any]]:
    """The code and the constants that other compilers have left in a module's attributes."""
    attrs = dict(attrs) if attrs else {}
    return list(attrs.get("external_mods", ())), dict(attrs.get("const_name_to_constant", {}))


def with_bytecode(
    functions: tvm.IRModule,
    kernels: Sequence[tvm.runtime.Module],
    constants: Mapping[str, Any],
    target: Target,
) -> tvm.runtime.Module:
    """An executable for the virtual machine, from lowered `functions` and compiled `kernels`.

    Running an executable marks each of its constants. Saved after that, it logs a line for each,
    and so does every process that loads it. So one is made for running, and another for saving.
    """
    bytecode = relax.ExecBuilder()
    relax._ffi_api.VMCodeGen(bytecode, functions)
    first, *rest = kernels or [None]
    return relax._ffi_api.VMLink(bytecode, target, first, rest, constants)


def sequence(builder: relax.BlockBuilder, emit: Callable[[], relax.Expr]) -> relax.SeqExpr:
    """What `emit` adds to `builder`, and the value that it returns, as a branch or a body."""
    builder._begin_binding_block()
    try:
        # A result that has a name keeps it.
        result = emit()
        result = result if isinstance(result, relax.Var) else builder.emit(result)
    finally:
        block = builder._end_block()
    return relax.SeqExpr([block], result)
