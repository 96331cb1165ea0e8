"""What the host does for a model on a GPU: checks at run time, and sizes that depend on data."""

from __future__ import annotations

from collections.abc import Iterator

import tvm
from tvm import relax

from ..._tvm import operator, tir
from ...kernels.guard import MESSAGE, guard
from ..graph import map_blocks, own_functions, tidied
from ..values import dtype

_FIRST_GPU = 2, 0
"""As DLPack numbers it."""
_MADE_ON_HOST = ("nonzero", "shape_to_tensor", "unique")


def _on_gpu(x: relax.Expr) -> relax.Expr:
    if isinstance(x.ty, tvm.ir.TupleType):
        normalized = relax.BlockBuilder().normalize
        return relax.Tuple([_on_gpu(normalized(x[i])) for i in range(len(x.ty.fields))])
    return relax.call_pure_packed("vm.builtin.to_device", x, *_FIRST_GPU, ty_args=x.ty)


def share_with_host() -> tvm.transform.Pass:
    """A guard's verdict is copied to the host, which waits for it, and the host's results back."""

    def transform(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        builder = relax.BlockBuilder(module)

        def rewrite(block: relax.BindingBlock) -> Iterator[relax.Binding]:
            for binding in block.bindings:
                call = binding.value
                message = operator(call) == "call_tir" and module[call.args[0]].attrs.get(MESSAGE)
                if message:
                    vector = relax.op.reshape(relax.op.astype(call.args[1][0], "int64"), [1])
                    ty = relax.ShapeType([faults := tir.Var("faults", "int64")])
                    copied = relax.call_pure_packed(
                        "vm.builtin.tensor_to_shape", vector, ty_args=relax.ShapeType(ndim=1)
                    )
                    yield relax.MatchCast(relax.Var("verdict", ty), copied, ty)
                    kernel = guard(dtype(binding.var), str(message), on_gpu=True)
                    name = builder.add_func(kernel, "tvm_passes_guard")
                    binding = relax.VarBinding(
                        binding.var, relax.call_tir(name, [faults], binding.var.ty)
                    )
                elif operator(call) in _MADE_ON_HOST:
                    yield relax.VarBinding(on_host := relax.Var("on_host", binding.var.ty), call)
                    binding = relax.VarBinding(binding.var, _on_gpu(on_host))
                yield binding

        changed = {name: map_blocks(function, rewrite) for name, function in own_functions(module)}
        return tidied(builder.get(), changed)

    return tvm.transform.module_pass(transform, opt_level=0, name="tvm_passes.ShareWithHost")
