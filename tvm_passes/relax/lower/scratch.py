"""On a GPU, a kernel's scratch becomes an argument, which is planned with the other tensors.

TVM would take it from a pool of the calling thread's. That pool knows nothing of streams, and moves
its buffers, whose addresses a CUDA graph has recorded.
"""

from __future__ import annotations

from collections.abc import Iterator

import tvm
from tvm import relax

from ..._tvm import PrimFunc, tir
from ..._tvm.nodes import is_scratch
from ..._tvm.schedule import rooted, statements_of
from ..graph import map_blocks, module_pass, own_functions


def _lifted(func: PrimFunc) -> tuple[PrimFunc, list[tir.Buffer]]:
    """Only an allocation of a fixed size, outside every loop."""
    kept, buffers = [], []
    for each in statements_of(func):
        if is_scratch(each) and all(isinstance(n, tir.IntImm) for n in each.buffer.shape):
            buffers.append(each.buffer)
        else:
            kept.append(each)
    body = rooted(tir.stmt_seq(*kept))
    return tir.PrimFunc([*func.params, *buffers], body, attrs=func.attrs), buffers


def lift_scratch() -> tvm.transform.Pass:
    """For a module whose calls have their outputs as arguments. A public kernel is left alone."""

    def transform(module: tvm.IRModule) -> tvm.IRModule:
        kernels = ((var, f) for var, f in module.functions_items() if isinstance(f, tir.PrimFunc))
        lifted = {var: _lifted(f) for var, f in kernels if "global_symbol" not in f.attrs}
        scratch = {var: buffers for var, (_, buffers) in lifted.items() if buffers}
        # A function's variable has its type, so each gets a new one of the same name.
        module = module.clone()
        for var in scratch:
            del module[var]
        builder = relax.BlockBuilder(module)
        names = {var: builder.add_func(lifted[var][0], var.name_hint) for var in scratch}

        def rewrite(block: relax.BindingBlock) -> Iterator[relax.Binding]:
            for binding in block.bindings:
                call = binding.value
                if isinstance(call, relax.Call) and call.op in scratch:
                    more = [
                        relax.op.builtin.alloc_tensor(relax.ShapeExpr(x.shape), str(x.dtype), 0)
                        for x in scratch[call.op]
                    ]
                    binding = relax.VarBinding(binding.var, names[call.op](*call.args, *more))
                yield binding

        for name, function in own_functions(module):
            builder.update_func(name, builder.normalize(map_blocks(function, rewrite)))
        return builder.get()

    return module_pass("LiftScratch", transform)
