"""The gradient of `relax.nn.instance_norm`, which TVM lacks, for `relax.transform.Gradient`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import relax, te

from . import ops
from ._tvm import keeping_errors
from .errors import Error
from .kernels import registry
from .kernels.specs import widened
from .kernels.te import calls, definitions
from .relax.claim.symbolic import call_of, placeholder
from .relax.lower.fallback import KERNEL
from .relax.values import dtype, ints, is_static


def _emit(
    builder: relax.BlockBuilder,
    compute: Callable[..., Sequence[te.Tensor]],
    *args: relax.Expr | float | str | bool,
) -> list[relax.Expr]:
    """A plain TE compute, which any pipeline can build. Ours finds its kernel by the attribute."""
    attrs: dict[str, object] = {"op_pattern": 8}

    def noted(*inputs: object) -> list[te.Tensor]:
        """TVM calls this before it reads `attrs`."""
        outputs = list(compute(*inputs))
        if spec := calls.spec_of(outputs[0]):
            attrs[KERNEL] = registry.key_of(spec)
        return outputs

    result = builder.emit_te(
        noted, *args, primfunc_attrs=attrs, primfunc_name_hint=compute.__name__
    )
    return [builder.emit(relax.TupleGetItem(result, i)) for i in range(len(result.ty.fields))]


def _emit_symbolic(
    builder: relax.BlockBuilder, x: relax.Expr, scale: relax.Expr, dy: relax.Expr, epsilon: float
) -> list[relax.Expr]:
    """The statistics and the gradients as one function, which our pipeline gives its schedule."""
    data = placeholder(x)
    inputs = data, placeholder(scale, [data.shape[1]]), placeholder(dy, list(data.shape))
    _, *stats = definitions.instance_norm(data, None, None, epsilon, widened(dtype(x)))
    computes = calls.Computes("gradient", inputs, definitions.instance_norm_grad(*inputs, *stats))
    result = builder.emit(call_of(builder, computes, [x, scale, dy], [x.ty, scale.ty, scale.ty]))
    return [builder.emit(relax.TupleGetItem(result, i)) for i in range(3)]


@keeping_errors()
def gradient(
    _: relax.Var, call: relax.Expr, dy: relax.Var, builder: relax.BlockBuilder
) -> list[relax.Expr]:
    (x, gamma, beta), a, op = call.args, call.attrs, relax.op
    rank = x.ty.ndim
    channel, spatial = a.channel_axis % rank, sorted(axis % rank for axis in ints(a.axes))
    if rank < 3 or sorted([0, channel, *spatial]) != list(range(rank)):
        raise Error("instance_norm has a gradient only over all its axes but batch and channels")

    def permuted(value: relax.Expr, order: Sequence[int]) -> relax.Expr:
        return value if channel == 1 else builder.emit(op.permute_dims(value, list(order)))

    order = [0, channel, *spatial]
    x, dy = permuted(x, order), permuted(dy, order)
    scale, wide = gamma if a.scale else builder.emit(op.ones_like(gamma)), widened(dtype(x))
    if is_static(x):
        _, *stats = _emit(builder, ops.instance_norm, x, scale, beta, a.epsilon, True, wide)
        dx, dgamma, dbeta = _emit(builder, ops.instance_norm_grad, x, scale, dy, *stats)
    else:
        dx, dgamma, dbeta = _emit_symbolic(builder, x, scale, dy, float(a.epsilon))
    return [
        permuted(dx, [order.index(axis) for axis in range(rank)]),
        dgamma if a.scale else op.zeros_like(gamma),
        op.astype(dbeta, dtype(beta)) if a.center else op.zeros_like(beta),
    ]
