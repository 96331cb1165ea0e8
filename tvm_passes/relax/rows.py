"""A proof that a Relax function treats each row of a batch by itself, whatever the batch size N.

Every tensor must have a fixed shape, and then be the same for every batch, or else the shape
`(N, fixed sizes)`. Relax's types say which. What is left to show of a call is that its operator
does not read across axis 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import tvm
from tvm import relax

from .._tvm import tir
from .._tvm.nodes import operator
from ..signature import Signature
from .graph import Call
from .op_names import ADAPTIVE_POOLS, AVERAGE_POOLS, CONVS, MAX_POOLS, RESHAPES, TRANSPOSED_CONVS
from .values import ints, static_shape

_UNARY = (
    *("abs", "astype", "ceil", "clip", "cos", "erf", "exp", "floor", "gelu", "gelu_tanh"),
    *("leakyrelu", "log", "logical_not", "negative", "relu", "round", "rsqrt", "selu", "sigmoid"),
    *("sign", "silu", "sin", "softplus", "sqrt", "square", "tanh", "ones_like", "zeros_like"),
)
_BROADCASTING = (
    *("add", "broadcast_to", "divide", "equal", "greater", "greater_equal", "less", "less_equal"),
    *("logical_and", "logical_or", "maximum", "minimum", "multiply", "not_equal", "power"),
    *("subtract", "where"),
)
_REDUCTIONS = ("max", "mean", "min", "prod", "std", "sum", "variance")
_WINDOWS = (*MAX_POOLS, *AVERAGE_POOLS, *ADAPTIVE_POOLS, "resize2d", "resize3d")
_SHAPED = ("reshape", "broadcast_to")
"""Their second argument is the shape of their result, and so may have N in it."""


def _every(call: Call) -> range:
    return range(call.args[0].ty.ndim)


def _not_batch(layout: str) -> list[int]:
    return [axis for axis, letter in enumerate(layout) if letter != "N"]


def _quantized(call: Call) -> list[int]:
    return [call.attrs.axis] if any(x.ty.ndim for x in call.args[1:]) else []


_TOUCHED: dict[str, Callable[[Call], Iterable[Any]]] = {
    **dict.fromkeys((*_UNARY, *RESHAPES), lambda _: ()),
    **dict.fromkeys((*CONVS, *TRANSPOSED_CONVS), lambda call: _not_batch(call.attrs.data_layout)),
    **dict.fromkeys(_WINDOWS, lambda call: _not_batch(call.attrs.layout)),
    **dict.fromkeys(_REDUCTIONS, lambda call: call.attrs.axis or _every(call)),
    **dict.fromkeys(
        ("argmax", "argmin", "log_softmax", "prelu", "softmax", "split", "take"),
        lambda call: [call.attrs.axis or 0],
    ),
    **dict.fromkeys(("layer_norm", "rms_norm"), lambda call: call.attrs.axes),
    **dict.fromkeys(
        ("group_norm", "instance_norm"), lambda call: [call.attrs.channel_axis, *call.attrs.axes]
    ),
    **dict.fromkeys(("quantize", "dequantize"), _quantized),
    "batch_norm": lambda call: _every(call) if call.attrs.training else [call.attrs.axis],
    "pad": lambda call: [i // 2 for i, n in enumerate(call.attrs.pad_width) if n],
    "pixel_shuffle": lambda _: (-3, -2, -1),
    "strided_slice": lambda call: call.args[1].fields,
}
"""The axes of its first argument that an operator reads across or changes. A reshape needs none,
since from `(N, ...)` to `(N, ...)` each row stays where it is."""
_KNOWN = {*_TOUCHED, *_BROADCASTING, "concat", "matmul", "permute_dims"}


def why_rows_mix(
    main: relax.Function, signature: Signature, batched: Collection[str]
) -> str | None:
    """See `Program.why_rows_mix`."""
    batch = tir.Var("N", "int64")
    sizes: dict[tvm.ir.Var, int | None] = {}
    for param, port in zip(main.params, signature.inputs, strict=True):
        for axis, (size, n) in enumerate(zip(param.ty.shape.values, port.shape or (), strict=True)):
            is_variable = isinstance(size, tir.Var)
            is_batch = axis == 0 and port.name in batched
            if is_batch != (n is None) or (is_batch and not is_variable):
                return f"the batch is not the only open dimension of input {port.name!r}"
            if is_variable and sizes.setdefault(size, n) != n:
                return f"dimension {size.name!r} of input {port.name!r} is tied to another"
    try:
        main = main.bind_symbolic_vars({var: batch if n is None else n for var, n in sizes.items()})
    except Exception:  # TVM infers each type again, and has many ways to refuse one.
        return "the model is not valid for these shapes"
    proof = _Proof(batch)
    for param in main.params:
        if not (_is_fixed(param) or proof.has_rows(param.ty)):
            return f"the batch is not the only open dimension of input {param.name!r}"
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        if reason := proof.why_not(binding):
            kind = operator(binding.value) or type(binding.value).__name__
            return f"{kind} {binding.var.name!r} {reason}"
    for name, ty in zip(signature.outputs, _tensors(main.body.body.ty), strict=True):
        if not proof.has_rows(ty):
            return f"output {name!r} does not have the batch as its first axis"
    return None


def _tensors(ty: Any) -> Iterator[Any]:
    if isinstance(ty, tvm.ir.TupleType):
        for field in ty.fields:
            yield from _tensors(field)
    else:
        yield ty


def _is_fixed(arg: relax.Expr) -> bool:
    """Whether an argument is the same for every batch."""
    if isinstance(arg, relax.Tuple | relax.ShapeExpr):
        return all(map(_is_fixed, arg.fields if isinstance(arg, relax.Tuple) else arg.values))
    is_number = isinstance(arg, tir.IntImm | tir.FloatImm)
    return is_number or all(static_shape(ty) is not None for ty in _tensors(arg.ty))


def _row_size(ty: Any) -> int:
    return math.prod(ints(ty.shape.values[1:]))


class _Proof:
    def __init__(self, batch: tvm.ir.Var) -> None:
        self.batch = batch

    def has_rows(self, ty: Any) -> bool:
        if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
            return False
        first, *others = [*ty.shape.values] or [None]
        return self.batch.same_as(first) and all(isinstance(n, tir.IntImm) for n in others)

    def why_not(self, binding: relax.Binding) -> str | None:
        value, ty = binding.value, binding.var.ty
        names = relax.Var | relax.Tuple | relax.TupleGetItem | tvm.ir.GenericConst
        if isinstance(binding, relax.VarBinding) and isinstance(value, names):
            return None
        if not isinstance(binding, relax.VarBinding) or operator(value) not in _KNOWN:
            return "is not known to keep rows apart"
        call = Call.of(value, ty)
        if all(map(_is_fixed, call.args)):
            return None if _is_fixed(binding.var) else "has a result whose shape is not fixed"
        # The other results of a BatchNorm are its statistics, unchanged.
        results = [ty.fields[0]] if call.name == "batch_norm" else [*_tensors(ty)]
        if reason := self.why_call_mixes(call):
            return reason
        if not all(map(self.has_rows, results)):
            return "does not keep the batch as the first axis of a fixed shape"
        return None

    def why_call_mixes(self, call: Call) -> str | None:
        x, *others = call.args[:1] if call.name in _SHAPED else call.args
        if call.name in (*_BROADCASTING, "matmul"):
            return self.why_broadcast_mixes(call, [x, *others])
        if not all(map(self.has_rows, _tensors(x.ty))) or not all(map(_is_fixed, others)):
            return "combines the batch with a fixed number of rows, or takes an option from it"
        rank = next(_tensors(x.ty)).ndim
        if call.name == "permute_dims":
            return None  # The type of its result says whether the batch has moved.
        if call.name == "reshape" and self.has_rows(call.ty):
            return None if _row_size(x.ty) == _row_size(call.ty) else "cuts across rows"
        touched = [call.attrs.axis or 0] if call.name == "concat" else _TOUCHED[call.name](call)
        if {0, -rank}.isdisjoint(ints(touched)):
            return None
        is_training = call.name == "batch_norm" and call.attrs.training
        reduces = is_training or call.name in _REDUCTIONS
        return "reduces over the batch" if reduces else "works along the batch"

    def why_broadcast_mixes(self, call: Call, operands: list[relax.Expr]) -> str | None:
        if call.name == "matmul":
            a, b = operands
            if min(a.ty.ndim, b.ty.ndim) < 2:
                return "is not known to keep rows apart when it multiplies a vector"
            if b.ty.ndim == 2:
                if not _is_fixed(b):
                    return "reduces over the batch"
                operands = [a]
        for x in operands:
            is_aligned = x.ty.ndim == call.ty.ndim
            if (sizes := static_shape(x.ty)) is None:
                if not (is_aligned and self.has_rows(x.ty)):
                    return "combines each row with other rows"
            elif is_aligned and sizes[:1] != (1,):
                return "combines the batch with a fixed number of rows"
        return None
