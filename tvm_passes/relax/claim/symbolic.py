"""Give pools and instance norms of symbolic shape our TE computes, and later their schedules."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tvm
from tvm import relax, te

from ..._tvm import Expr, tir
from ..._tvm.schedule import prim_func
from ...kernels import registry
from ...kernels.specs import FLOATS
from ...kernels.specs.attributes import Attributes
from ...kernels.specs.pool import POOL_DTYPES, sliding_axes
from ...kernels.te import definitions, windows
from ...kernels.te.calls import Computes
from ...kernels.te.elements import larger, plain, smaller
from ..graph import Call, Graph, function_pass, with_values
from ..lower.fallback import KERNEL
from ..op_names import ADAPTIVE_POOLS, AVERAGE_POOLS, MAX_POOLS
from ..values import are_spatial, dtype, ints, spatial_letters, static_shape

Found = tuple[Sequence[te.Tensor], te.Tensor]
"""A placeholder for each of a call's arguments, and its result."""


def claim_symbolic() -> tvm.transform.Pass:
    def rewrite(graph: Graph, builder: relax.BlockBuilder) -> relax.Function | None:
        new = {}
        for var, call in graph.calls.items():
            dtypes = POOL_DTYPES["max"] if call.name in MAX_POOLS else FLOATS
            if call.name not in _READERS or not is_symbolic(x := call.args[0]):
                continue
            if dtype(x) in dtypes and (found := _READERS[call.name](call, placeholder(x))):
                computes = Computes(call.name, tuple(found[0]), (found[1],))
                new[var] = call_of(builder, computes, call.args, var.ty)
        return with_values(graph.function, new) if new else None

    return function_pass("ClaimSymbolic", rewrite)


def is_symbolic(x: relax.Expr) -> bool:
    """Whether the shape is known, as expressions that are not all numbers. No number is 0."""
    is_known = isinstance(x.ty, relax.TensorType) and isinstance(x.ty.shape, relax.ShapeExpr)
    if not is_known or static_shape(x.ty) is not None:
        return False
    return all(n.value > 0 for n in x.ty.shape.values if isinstance(n, tir.IntImm))


def placeholder(x: relax.Expr, shape: Sequence[Expr] | None = None) -> te.Tensor:
    """Unless `shape` is given, each symbolic size is a new variable, which the kernel reads off."""
    sizes = (n if isinstance(n, tir.IntImm) else te.var("n", "int64") for n in x.ty.shape.values)
    return te.placeholder(list(shape or sizes), dtype(x))


def call_of(
    builder: relax.BlockBuilder, computes: Computes, args: Sequence[relax.Expr], result: object
) -> relax.Expr:
    """A call of a plain function, which any pipeline can build. Ours schedules it by its key."""
    marks = {"op_pattern": 8, KERNEL: registry.key_of(computes)}
    func = prim_func(computes.arguments).with_attr(marks).without_attr("global_symbol")
    return relax.call_tir(builder.add_func(func, f"tvm_passes_te_{computes.name}"), args, result)


def _is_channels_first(call: Call, x: te.Tensor) -> bool:
    return call.attrs.layout == call.attrs.out_layout == "NC" + spatial_letters(x.ndim - 2)


def _pool(call: Call, x: te.Tensor) -> Found | None:
    if not _is_channels_first(call, x):
        return None
    a, spatial = call.attrs, tuple(plain(n) for n in list(x.shape)[2:])
    given = {"strides": ints(a.strides), "dilations": ints(a.dilation), "pads": ints(a.padding)}
    attributes = Attributes(call.name, (given | {"ceil_mode": a.ceil_mode}).get)
    axes = sliding_axes(spatial, attributes.window(spatial, ints(a.pool_size), smaller, larger))
    kind = "max" if call.name in MAX_POOLS else "average"
    return [x], windows.pool(x, kind, axes, bool(a.count_include_pad))


def _adaptive_pool(call: Call, x: te.Tensor) -> Found | None:
    is_global = call.attrs.output_size is not None and set(ints(call.attrs.output_size)) == {1}
    if not is_global or not _is_channels_first(call, x):
        return None
    return [x], definitions.global_pool(x, "average", True)


def _global_pool(call: Call, x: te.Tensor) -> Found | None:
    if not are_spatial(call.attrs.axis, call.args[0]):
        return None
    kind = "max" if call.name == "max" else "average"
    return [x], definitions.global_pool(x, kind, bool(call.attrs.keepdims))


def _norm(call: Call, x: te.Tensor) -> Found | None:
    (data, *vectors), a = call.args, call.attrs
    if not are_spatial(a.axes, data) or a.channel_axis % x.ndim != 1:
        return None
    if not all(dtype(v) in FLOATS and isinstance(v.ty.shape, relax.ShapeExpr) for v in vectors):
        return None
    scale, bias = (placeholder(vector, [x.shape[1]]) for vector in vectors)
    used = scale if a.scale else None, bias if a.center else None
    y, *_ = definitions.instance_norm(x, *used, float(a.epsilon), str(x.dtype))
    return [x, scale, bias], y


_READERS: dict[str, Callable[[Call, te.Tensor], Found | None]] = {
    **dict.fromkeys(MAX_POOLS + AVERAGE_POOLS, _pool),
    **dict.fromkeys(ADAPTIVE_POOLS, _adaptive_pool),
    **dict.fromkeys(("mean", "max"), _global_pool),
    "instance_norm": _norm,
}
"""Each takes a call and a placeholder for its first argument, and returns None to leave it."""
