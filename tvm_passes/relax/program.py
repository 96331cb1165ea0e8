"""A Relax module as the input of `compile`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import tvm
from tvm import relax

from ..errors import Error
from ..fold.plan import Options
from ..fold.report import Report
from ..signature import Input, Signature
from .batch_norm import rewrite_batch_norms
from .graph import Graph, rule_pass
from .params import bind_attached_params
from .rows import why_rows_mix
from .values import dtype, ints


class RelaxProgram:
    def __init__(self, module: tvm.IRModule) -> None:
        if "main" not in module or not isinstance(module["main"], relax.Function):
            raise Error("the module has no Relax function named 'main'")
        self._module = rule_pass("ProtectInputs", _on_copies)(bind_attached_params(module))
        main = self._module["main"]
        outputs = tuple(f"output_{i}" for i in range(_count_tensors(main.ret_ty)))
        self.signature = Signature(tuple(map(_input, main.params)), outputs)

    def report(self, signature: Signature, options: Options) -> Report:
        return self.folded(signature, options)[1]

    def folded(self, signature: Signature, options: Options) -> tuple[tvm.IRModule, Report]:
        module = self._module.clone()
        sizes: dict[tvm.ir.Var, int] = {}
        for param, port in zip(module["main"].params, signature.inputs, strict=True):
            for size, n in zip(param.ty.shape.values, port.shape or (), strict=True):
                if isinstance(size, tvm.ir.Var) and n is not None:
                    known = next((m for var, m in sizes.items() if var.same_as(size)), None)
                    if known is None:
                        sizes[size] = n
                    elif known != n:
                        raise Error(f"dimension {size.name!r} is given as both {known} and {n}")
        if sizes:
            module["main"] = module["main"].bind_symbolic_vars(sizes)
        return rewrite_batch_norms(module, options)

    def why_rows_mix(self, signature: Signature, batched: Collection[str]) -> str | None:
        return why_rows_mix(self._module["main"], signature, batched)


def _on_copies(graph: Graph, var: relax.Var) -> relax.Expr | None:
    """An input may be the caller's own array, so a call that works in place gets copies."""
    if not (call := graph.call(var, "call_tir_inplace", "call_inplace_packed")):
        return None
    callee, *args = call.args
    fields = list(args[0].fields) if call.name == "call_tir_inplace" else args
    for i in ints(call.attrs.inplace_indices):
        if i >= 0:
            # TVM would make a view of anything that only copies.
            fields[i] = relax.op.maximum(fields[i], fields[i])
    if call.name == "call_tir_inplace":
        args[0] = relax.Tuple(fields)
    return relax.Call(call.op, [callee, *args], call.attrs, graph.values[var].ty_args)


def _input(param: relax.Var) -> Input:
    ty = param.ty
    if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
        raise Error(f"parameter {param.name!r} of 'main' is not a tensor with a declared shape")
    sizes = (int(n) if isinstance(n, tvm.tirx.IntImm) else None for n in ty.shape.values)
    return Input(str(param.name), dtype(param), tuple(sizes))


def _count_tensors(ty: Any) -> int:
    if isinstance(ty, tvm.ir.TupleType):
        return sum(map(_count_tensors, ty.fields))
    if not isinstance(ty, relax.TensorType):
        raise Error(f"'main' returns a {ty}, which is not a tensor")
    return 1
