"""What the host does for a model on a GPU: checks at run time, and sizes that depend on data."""

from __future__ import annotations

from collections.abc import Iterator

import tvm
from tvm import relax

from ..._tvm import tir
from ..._tvm.nodes import operator
from ..._tvm.relax import read_on_host, to_first_gpu
from ...kernels.guard import MESSAGE, guard
from ..graph import map_blocks, module_pass, own_functions, tidied
from ..values import dtype

_MADE_ON_HOST = ("nonzero", "shape_to_tensor", "unique")


def _on_gpu(x: relax.Expr) -> relax.Expr:
    if isinstance(x.ty, tvm.ir.TupleType):
        normalized = relax.BlockBuilder().normalize
        return relax.Tuple([_on_gpu(normalized(x[i])) for i in range(len(x.ty.fields))])
    return to_first_gpu(x)


def share_with_host() -> tvm.transform.Pass:
    """A guard's verdict is copied to the host, which waits for it, and the host's results back."""

    def transform(module: tvm.IRModule) -> tvm.IRModule:
        builder = relax.BlockBuilder(module)

        def rewrite(block: relax.BindingBlock) -> Iterator[relax.Binding]:
            for binding in block.bindings:
                call = binding.value
                message = operator(call) == "call_tir" and module[call.args[0]].attrs.get(MESSAGE)
                if message:
                    vector = relax.op.reshape(relax.op.astype(call.args[1][0], "int64"), [1])
                    ty = relax.ShapeType([faults := tir.Var("faults", "int64")])
                    yield relax.MatchCast(relax.Var("verdict", ty), read_on_host(vector), ty)
                    kernel = guard(dtype(binding.var), str(message), on_gpu=True)
                    name = builder.add_func(kernel, "tvm_passes_guard")
                    call = relax.call_tir(name, [faults], binding.var.ty)
                    binding = relax.VarBinding(binding.var, call)
                elif operator(call) in _MADE_ON_HOST:
                    yield relax.VarBinding(on_host := relax.Var("on_host", binding.var.ty), call)
                    binding = relax.VarBinding(binding.var, _on_gpu(on_host))
                yield binding

        changed = {name: map_blocks(function, rewrite) for name, function in own_functions(module)}
        return tidied(builder.get(), changed)

    return module_pass("ShareWithHost", transform)
