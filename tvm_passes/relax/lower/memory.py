"""The arena on TVM's virtual machine: a call allocates it, from a pool, and its outputs."""

from __future__ import annotations

import tvm
from tvm import relax

from ... import arena
from ..._tvm import PrimFunc, tir
from ..graph import module_pass, own_functions
from ..values import dtype, nbytes, static_shape
from .memory_use import Lowered, view_offset


def plan_memory() -> tvm.transform.Pass:
    def transform(module: tvm.IRModule) -> tvm.IRModule:
        planned = module.clone()
        kernels: dict[tvm.ir.GlobalVar, PrimFunc] = {}
        for name, function in own_functions(module):
            lowered = Lowered(function, module)
            planned[name] = _in_arena(lowered)
            calls = (binding.value for binding in lowered.bindings)
            kernels |= {call.op: f for call in calls if (f := lowered.kernel(call)) is not None}
        for name, kernel in kernels.items():
            planned[name] = _at_any_offset(kernel)
        return relax.transform.Normalize()(planned)

    return module_pass("PlanMemory", transform)


def _in_arena(lowered: Lowered) -> relax.Function:
    inner = (var for var in lowered.allocations if var not in lowered.exposed)
    blocks = {var: arena.Block(nbytes(var)) for var in inner}
    calls = (b.value for b in lowered.bindings if lowered.kernel(b.value) is not None)
    owners = (map(lowered.owners.get, call.args) for call in calls)
    offsets = arena.place(arena.lifetimes([blocks[x] for x in xs if x in blocks] for xs in owners))
    if not offsets:
        return lowered.with_bindings(lowered.bindings)

    memory = relax.op.memory.alloc_storage(
        relax.ShapeExpr([arena.end_of(offsets)]), 0, "global", "uint8"
    )
    bindings = [relax.VarBinding(storage := relax.Var("arena", relax.AnyType()), memory)]
    for binding in lowered.bindings:
        var, value = binding.var, binding.value
        start = view_offset(value) if static_shape(var.ty) is not None else None
        if (block := blocks.get(var if start is None else value.args[0])) in offsets:
            offset = offsets[block] + (start or 0)
            tensor = relax.op.memory.alloc_tensor(storage, offset, var.ty.shape, dtype(var))
            binding = relax.VarBinding(var, tensor)
        bindings.append(binding)
    return lowered.with_bindings(bindings)


def _at_any_offset(kernel: PrimFunc) -> PrimFunc:
    """A tensor in the arena is its start and an offset, which TVM's kernels take to be zero."""
    params, views = [], []
    for param in kernel.params:
        if tir.is_buffer_var(param) and not isinstance(param.elem_offset, tvm.ir.Var):
            offset = tir.Var("offset", "int64")
            given = tir.decl_buffer(
                param.shape, param.dtype, param.name, elem_offset=offset, layout=None
            )
            first = given[tuple(tir.const(0, "int64") for _ in param.shape)]
            views.append(tir.DeclBuffer(param, data=tir.address_of(first)))
            param = given
        params.append(param)
    return tir.PrimFunc(params, tir.stmt_seq(*views, kernel.body), attrs=kernel.attrs)
