"""What the host does for a model on a GPU: checks at run time, and sizes that depend on data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import tvm
from tvm import relax, te

from ..._tvm import Expr, tir
from ..._tvm.nodes import operator
from ..._tvm.relax import from_host, read_on_host
from ...kernels.guard import MESSAGE, guard
from ...kernels.tir.selection import NON_ZERO, SMALLEST_ALONG, smallest
from ..graph import map_blocks, module_pass, own_functions, tidied
from ..values import dtype, static_shape

_MADE_ON_HOST = ("nonzero", "shape_to_tensor", "unique")
_MOST_SORTED_ROWS = 65535
"""TVM's sort has a block for each, on an axis of the grid that holds no more."""


def _on_gpu(var: relax.Var, on_host: relax.Expr) -> Iterator[relax.Binding]:
    """Binds `var` to a copy of a tensor, or of a tuple of them, that the host has made."""
    ty, on_host = var.ty, relax.BlockBuilder().normalize(on_host)
    yield relax.VarBinding(made := relax.Var("on_host", on_host.ty), on_host)
    if isinstance(ty, tvm.ir.TupleType):
        fields = [relax.Var("field", each) for each in ty.fields]
        for i, field in enumerate(fields):
            yield from _on_gpu(field, made[i])
        yield relax.VarBinding(var, relax.Tuple(fields))
        return
    if ty.shape is None:
        ty = relax.TensorType([tir.Var("size", "int64") for _ in range(ty.ndim)], ty.dtype)
    yield relax.MatchCast(sized := relax.Var("sized", ty), made, ty)
    yield relax.VarBinding(var, from_host(sized, ty))


def _smallest(builder: relax.BlockBuilder, call: relax.Call, axis: int) -> relax.Expr:
    """In place of a call of the CPU's kernel: TVM's sort for a GPU, or a thread for each row."""
    (keys,), sizes = call.args[1], list(call.ty.shape.values)
    if (shape := static_shape(keys.ty)) and not math.prod(shape):
        return relax.op.zeros(sizes, "int64")
    if shape and static_shape(call.ty):
        k = int(sizes[axis])
        if math.prod(shape) // shape[axis] <= _MOST_SORTED_ROWS:
            return relax.op.topk(keys, k, axis, "indices", largest=False, dtype="int64")
        kernel = smallest(shape, dtype(keys), axis, k, scope="local").without_attr(
            "tirx.is_scheduled"
        )
        return relax.call_tir(builder.add_func(kernel, "top_k"), [keys], call.ty)

    def first(order: te.Tensor, sizes: Sequence[Expr]) -> te.Tensor:
        return te.compute(sizes, lambda *at: order(*at), name="first")

    order = builder.normalize(relax.op.argsort(keys, axis, dtype="int64"))
    return builder.call_te(first, order, sizes)


def share_with_host() -> tvm.transform.Pass:
    """A guard's verdict is copied to the host, which waits for it, and the host's results back."""

    def transform(module: tvm.IRModule) -> tvm.IRModule:
        builder = relax.BlockBuilder(module)

        def rewrite(block: relax.BindingBlock) -> Iterator[relax.Binding]:
            for binding in block.bindings:
                call = binding.value
                marks = module[call.args[0]].attrs if operator(call) == "call_tir" else {}
                if message := marks.get(MESSAGE):
                    vector = relax.op.reshape(relax.op.astype(call.args[1][0], "int64"), [1])
                    ty = relax.ShapeType([faults := tir.Var("faults", "int64")])
                    yield relax.MatchCast(relax.Var("verdict", ty), read_on_host(vector), ty)
                    kernel = guard(dtype(binding.var), str(message), on_gpu=True)
                    name = builder.add_func(kernel, "tvm_passes_guard")
                    call = relax.call_tir(name, [faults], binding.var.ty)
                    binding = relax.VarBinding(binding.var, call)
                elif SMALLEST_ALONG in marks:
                    places = _smallest(builder, call, int(marks[SMALLEST_ALONG]))
                    binding = relax.VarBinding(binding.var, places)
                elif NON_ZERO in marks:
                    yield from _on_gpu(binding.var, relax.op.nonzero(call.args[1][0]))
                    continue
                elif operator(call) in _MADE_ON_HOST:
                    yield from _on_gpu(binding.var, call)
                    continue
                yield binding

        changed = {name: map_blocks(function, rewrite) for name, function in own_functions(module)}
        return tidied(builder.get(), changed)

    return module_pass("ShareWithHost", transform)
