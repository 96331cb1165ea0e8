"""A lowered `main`, cut in two: what finds the memory and the weights, and what computes in them.

Our runtime calls only the second, with an arena that it keeps, the caller's outputs, and weights
that are mapped or shared. TVM's runtime calls `main`, which allocates as it always does.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import tvm
from tvm import relax
from tvm.relax.op import vm

from .._tvm import tir
from .._tvm.nodes import Allocation, calls_runtime, contains, is_scratch, operator
from .._tvm.relax import fresh_outputs, is_bookkeeping, view_of
from .._tvm.runtime import bytes_of
from ..sizes import size_in_bytes
from .manifest import Direct, Entry, Type
from .weights import Weight, digest_of

WEIGHT_FUNCTION = "tvm_passes_weight"
"""In a library. It takes a weight's number, and gives a tensor over the library's own pages."""
_LEAST_WEIGHT = 1 << 10
"""Bytes. Smaller constants stay with the bytecode."""


def only_launches(module: tvm.IRModule) -> bool:
    """Whether every call of a `main` for a GPU launches the same kernels, in memory of the same
    sizes, and has no other work for the host."""

    def is_fixed(value: relax.Expr) -> bool:
        if not isinstance(value, relax.Call):
            return not isinstance(value, relax.If | relax.Function)
        if isinstance(value.op, tvm.ir.GlobalVar):
            func = module[value.op]
            is_kernel = isinstance(func, tir.PrimFunc) and not calls_runtime(func)
            return is_kernel and not contains(func, Allocation, is_scratch)
        if operator(value) == "alloc_storage":
            return bool(_storage_bytes(value))
        return is_bookkeeping(value)

    main = module["main"]
    bindings = (binding for block in main.body.blocks for binding in block.bindings)
    return all(_types(main.ret_ty)) and all(is_fixed(binding.value) for binding in bindings)


def split(
    module: tvm.IRModule, name: str, output_count: int, takes_weights: bool = True
) -> tuple[relax.Function, Direct, dict[str, Weight]]:
    """The function that computes, what it takes, and its weights. On a GPU those stay constants of
    the virtual machine, which copies them there."""
    main = module["main"]
    types = [*_types(main.ret_ty)]
    types = types if len(types) == output_count else [None] * output_count
    sizes = {
        binding.var: size
        for block in main.body.blocks
        for binding in block.bindings
        if (size := _storage_bytes(binding.value))
    }
    given = {
        i: storage
        for i, storage in fresh_outputs(main, output_count).items()
        if (kind := types[i]) and sizes.get(storage) == size_in_bytes(kind[1], kind[0])
    }
    others = [storage for storage in sizes if storage not in set(given.values())]
    memory = {each: _vector(each.name, sizes[each]) for each in (*given.values(), *others)}
    rewriter = _Rewriter(module, memory, takes_weights)
    body = rewriter.sequence(main.body)
    params = [*main.params, *memory.values(), *rewriter.params.values()]
    function = relax.Function(params, body, main.ret_ty, main.is_pure, main.attrs)
    taken = tuple(given), tuple(sizes[each] for each in others), tuple(rewriter.params)
    is_pooled = bool(rewriter.sizes_left) and None not in rewriter.sizes_left
    return function, Direct(name, tuple(types), *taken, is_pooled), rewriter.weights


def _vector(name: str, size: int) -> relax.Var:
    return relax.Var(name, relax.TensorType([size], "uint8"))


def _types(ty: Any) -> Iterator[Type | None]:
    if isinstance(ty, tvm.ir.TupleType):
        for field in ty.fields:
            yield from _types(field)
    elif isinstance(ty, relax.TensorType) and (shape := _fixed(ty.shape)) is not None:
        yield str(ty.dtype), shape
    else:
        yield None


def _fixed(shape: Any) -> tuple[int, ...] | None:
    is_fixed = isinstance(shape, relax.ShapeExpr) and all(
        isinstance(n, tir.IntImm) for n in shape.values
    )
    return tuple(map(int, shape.values)) if is_fixed else None


def _storage_bytes(value: relax.Expr) -> int | None:
    """If `value` allocates a fixed number of them."""
    if operator(value) != "alloc_storage" or (shape := _fixed(value.args[0])) is None:
        return None
    return size_in_bytes(shape, value.args[2].value)


class _Rewriter:
    def __init__(
        self, module: tvm.IRModule, memory: Mapping[relax.Var, relax.Var], takes_weights: bool
    ) -> None:
        self.module, self.memory, self.takes_weights = module, memory, takes_weights
        self.sizes_left: set[int | None] = set()
        """Of what the function still allocates."""
        self.params: dict[str, relax.Var] = {}
        self.weights: dict[str, Weight] = {}
        self._digests: dict[tuple[int, Type], str] = {}

    def sequence(self, body: relax.SeqExpr) -> relax.SeqExpr:
        bindings = []
        for binding in (binding for block in body.blocks for binding in block.bindings):
            var, value = binding.var, binding.value
            if var in self.memory or (operator(value) == "kill_object" and self._is_given(value)):
                continue
            is_plain = isinstance(binding, relax.VarBinding)
            bindings.append(relax.VarBinding(var, self._value(value)) if is_plain else binding)
        return relax.SeqExpr([relax.BindingBlock(bindings)], body.body)

    def _is_given(self, call: relax.Expr) -> bool:
        return call.args[0] in self.memory

    def _value(self, value: relax.Expr) -> relax.Expr:
        if isinstance(value, relax.If):
            return relax.If(
                value.cond, *map(self.sequence, (value.true_branch, value.false_branch))
            )
        if operator(value) == "alloc_tensor" and self._is_given(value):
            storage, offset, shape, dtype, *_ = value.args
            return view_of(self.memory[storage], shape, dtype, offset)
        if operator(value) == "alloc_storage":
            self.sizes_left.add(_storage_bytes(value))
        elif isinstance(callee := getattr(value, "op", None), tvm.ir.GlobalVar) and isinstance(
            self.module[callee], tir.PrimFunc
        ):
            return relax.Call(callee, [*map(self._argument, value.args)])
        return value

    def _argument(self, x: relax.Expr) -> relax.Expr:
        tensor = x.value if isinstance(x, tvm.ir.GenericConst) else None
        if not self.takes_weights or not isinstance(tensor, tvm.runtime.Tensor):
            return x
        kind = str(tensor.dtype), tuple(map(int, tensor.shape))
        if (
            not tensor.shape
            or tensor.dtype.bits < 8
            or size_in_bytes(kind[1], kind[0]) < _LEAST_WEIGHT
        ):
            return x
        # The slices of a batch pass one tensor many times.
        content = bytes_of(tensor)
        if (place := (content.ctypes.data, kind)) not in self._digests:
            self._digests[place] = digest_of(content, kind)
        self.weights.setdefault(digest := self._digests[place], Weight(content, kind))
        return self.params.setdefault(digest, relax.Var("weight", x.ty))


def allocating_main(
    entry: Entry, callee: tvm.ir.GlobalVar, function: relax.Function, numbers: Mapping[str, int]
) -> relax.Function:
    """For TVM's runtime. `numbers` has the place of each weight in the library."""
    assert entry.direct
    inputs, weights = len(entry.signature.inputs), entry.direct.weights
    params = [relax.Var(param.name, param.ty) for param in function.params[:inputs]]
    bindings: list[relax.Binding] = []

    def bound(value: relax.Expr) -> relax.Var:
        bindings.append(relax.VarBinding(relax.Var("value", relax.AnyType()), value))
        return bindings[-1].var

    args = list(params)
    for memory in function.params[inputs : len(function.params) - len(weights)]:
        storage = bound(vm.alloc_storage(memory.ty.shape, 0, "uint8"))
        args.append(bound(vm.alloc_tensor(storage, 0, memory.ty.shape, "uint8")))
    for digest in weights:
        number = tir.const(numbers[digest], "int64")
        args.append(bound(relax.Call(relax.ExternFunc(WEIGHT_FUNCTION), [number])))
    result = bound(relax.Call(callee, args))
    body = relax.SeqExpr([relax.BindingBlock(bindings)], result)
    main = relax.Function(params, body, function.ret_ty, False)
    return main.with_attr("global_symbol", entry.function)
