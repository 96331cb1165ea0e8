"""The kernels by themselves, for someone else's TE or Relax code, on either version of TVM.

Each function takes and returns `te.Tensor`s laid out as `[N, C, *spatial]`, of fixed or symbolic
sizes. What it returns is an ordinary TE compute, right under any schedule. `schedule` puts the fast
kernel in its place, and `te_schedule` schedules the compute itself.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

from tvm import te
from tvm.target import Target

from ._tvm import Expr, PrimFunc
from .deploy import profile
from .errors import Error
from .kernels.backends import Backend
from .kernels.specs import (
    FLOATS,
    Array,
    Axis,
    Copy,
    Formula,
    GlobalPool,
    InstanceNorm,
    InstanceNormGrad,
    Source,
    Spec,
    widened,
)
from .kernels.specs.attributes import Attributes
from .kernels.specs.formula import Step
from .kernels.specs.pool import POOL_DTYPES, pool_spec, sliding_axes
from .kernels.te import calls, definitions, windows
from .kernels.te.elements import are_equal, larger, plain, sizes, smaller

__all__ = [
    "avg_pool",
    "global_avg_pool",
    "global_max_pool",
    "instance_norm",
    "instance_norm_grad",
    "max_pool",
    "scale_shift",
    "schedule",
    "te_schedule",
]

_WINDOW = ("auto_pad", "ceil_mode", "dilations", "pads", "strides")
_SERIAL = itertools.count()


def _shape(what: str, x: te.Tensor, rank: int = 3, dtypes: Sequence[str] = FLOATS) -> list[Expr]:
    """Of a tensor that is checked. A size that is fixed is a Python number."""
    if not isinstance(x, te.Tensor):
        raise Error(f"{what} must be a te.Tensor, not {type(x).__name__}")
    shape = [plain(n) for n in sizes(x)]
    if any(isinstance(n, int) and n <= 0 for n in shape):
        raise Error(f"{what} must have a shape that is not empty, not {_spelled(shape)}")
    if len(shape) < rank:
        raise Error(f"{what} must have rank {rank} or more, not {len(shape)}")
    if str(x.dtype) not in dtypes:
        raise Error(f"{what} must be one of {', '.join(dtypes)}, not {x.dtype}")
    return shape


def _spelled(shape: Sequence[Expr]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def _check_shape(what: str, x: te.Tensor, *shape: Expr) -> None:
    """A symbolic size must be the same expression, since nothing checks it at run time."""
    if not are_equal(given := _shape(what, x, 0), shape):
        raise Error(f"{what} must have the shape {_spelled(shape)}, not {_spelled(given)}")


def _array(x: te.Tensor) -> Array:
    return Array(tuple(int(n) for n in x.shape), str(x.dtype))


def _record(
    spec: Callable[[], Spec], inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor]
) -> None:
    """Only fixed shapes have a spec, and so a kernel."""
    calls.record(spec() if calls.are_fixed(inputs) else None, inputs, outputs)


def _global_pool(name: str, kind: str, x: te.Tensor, keepdims: bool) -> te.Tensor:
    _shape(f"the input of {name}", x, dtypes=POOL_DTYPES[kind])
    y = definitions.global_pool(x, kind, bool(keepdims))
    epilogue = Formula.keeping(str(x.dtype))
    _record(lambda: GlobalPool(Source.of(_array(x)), kind, bool(keepdims), epilogue), [x], [y])
    return y


def global_avg_pool(x: te.Tensor, keepdims: bool = True) -> te.Tensor:
    """The mean of each plane: `[N, C]`, followed by ones if `keepdims`."""
    return _global_pool("global_avg_pool", "average", x, keepdims)


def global_max_pool(x: te.Tensor, keepdims: bool = True) -> te.Tensor:
    """The maximum of each plane: `[N, C]`, followed by ones if `keepdims`."""
    return _global_pool("global_max_pool", "max", x, keepdims)


def _pool(
    name: str, kind: str, x: te.Tensor, kernel_shape: Any, given: dict[str, Any], own: str
) -> tuple[te.Tensor, tuple[Axis, ...]]:
    shape = _shape(f"the input of {name}", x, dtypes=POOL_DTYPES[kind])
    if unknown := sorted(given.keys() - {*_WINDOW, own}):
        raise Error(f"{name} has no attribute {unknown[0]!r}, only {', '.join(_WINDOW)} and {own}")
    attributes = Attributes(name, {**given, "kernel_shape": kernel_shape}.get)
    spatial = tuple(shape[2:])
    kernel = attributes.sizes("kernel_shape", len(spatial), 1)
    window = attributes.window(spatial, kernel, smaller, larger)
    axes, count_pads = sliding_axes(spatial, window), bool(given.get("count_include_pad"))
    y = windows.pool(x, kind, axes, count_pads)
    _record(lambda: pool_spec(_array(x), kind, axes, count_pads), [x], [y])
    return y, axes


def avg_pool(x: te.Tensor, kernel_shape: Sequence[int], **attributes: Any) -> te.Tensor:
    """ONNX's AveragePool, with its attributes."""
    return _pool("avg_pool", "average", x, kernel_shape, attributes, "count_include_pad")[0]


def max_pool(
    x: te.Tensor, kernel_shape: Sequence[int], *, return_indices: bool = False, **attributes: Any
) -> te.Tensor | tuple[te.Tensor, te.Tensor]:
    """ONNX's MaxPool, with its attributes. With `return_indices`, `(y, indices)`."""
    y, axes = _pool("max_pool", "max", x, kernel_shape, attributes, "storage_order")
    if not return_indices:
        return y
    return y, windows.pool_indices(x, y, axes, bool(attributes.get("storage_order")))


def scale_shift(x: te.Tensor, scale: te.Tensor, shift: te.Tensor, axis: int = 1) -> te.Tensor:
    """`x * scale + shift`, with two vectors that run along `axis`."""
    shape = _shape("the input of scale_shift", x, 1)
    if not -len(shape) <= axis < len(shape):
        raise Error(f"scale_shift has axis {axis}, but an input of rank {len(shape)}")
    axis %= len(shape)
    _check_shape("the scale", scale, shape[axis])
    _check_shape("the shift", shift, shape[axis])
    inputs, y = [x, scale, shift], definitions.scale_shift(x, scale, shift, axis)
    _record(lambda: _scale_shift_spec(axis, *map(_array, inputs)), inputs, [y])
    return y


def _scale_shift_spec(axis: int, array: Array, *vectors: Array) -> Copy:
    size, inner = array.shape[axis], math.prod(array.shape[axis + 1 :])
    # Axes that the vectors do not tell apart are one, so that rows are long.
    shape = (math.prod(array.shape[:axis]), size, *[inner] * (inner > 1))
    along = (size, *[1] * (inner > 1))
    operands = (Array(shape, array.dtype), *(Array(along, v.dtype) for v in vectors))
    wide = max(widened(operand.dtype) for operand in operands)
    steps = (
        *(Step("operand", operand.dtype, value=i) for i, operand in enumerate(operands)),
        *(Step("cast", wide, (i,)) for i in range(3)),
        Step("multiply", wide, (3, 4)),
        Step("add", wide, (6, 5)),
        Step("cast", array.dtype, (7,)),
    )
    return Copy(Source(Formula(operands, steps), shape), 1)


def instance_norm(
    x: te.Tensor,
    scale: te.Tensor,
    bias: te.Tensor,
    epsilon: float = 1e-5,
    return_stats: bool = False,
    stats_dtype: str | None = None,
) -> te.Tensor | tuple[te.Tensor, te.Tensor, te.Tensor]:
    """With `return_stats`, `(y, mean, inv_std)`. The two are `[N*C]`, of `stats_dtype` or x's."""
    channels, own = _shape("the input of instance_norm", x)[1], str(x.dtype)
    _check_shape("the scale", scale, channels)
    _check_shape("the bias", bias, channels)
    if not 0 <= epsilon < math.inf:
        raise Error(f"instance_norm has the epsilon {epsilon:g}")
    if (dtype := str(stats_dtype or own)) not in FLOATS[FLOATS.index(own) :]:
        raise Error(f"stats_dtype must be a float as wide as {own}, not {stats_dtype}")
    outputs = definitions.instance_norm(x, scale, bias, float(epsilon), dtype)

    def spec() -> InstanceNorm:
        operands = Source.of(_array(x)), _array(scale), _array(bias)
        stats = dtype if return_stats else None
        return InstanceNorm(*operands, float(epsilon), Formula.keeping(own), 1, stats)

    _record(spec, [x, scale, bias], outputs if return_stats else outputs[:1])
    return outputs if return_stats else outputs[0]


def instance_norm_grad(
    x: te.Tensor, scale: te.Tensor, dy: te.Tensor, mean: te.Tensor, inv_std: te.Tensor
) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    """`(dx, dscale, dbias)`, from the statistics that `instance_norm` returned."""
    shape = _shape("the input of instance_norm_grad", x)
    images, channels = shape[:2]
    _check_shape("the scale", scale, channels)
    _check_shape("dy", dy, *shape)
    _check_shape("the mean", mean, images * channels)
    _check_shape("inv_std", inv_std, images * channels)

    def spec() -> InstanceNormGrad:
        stats = (Array((images, channels), str(each.dtype)) for each in (mean, inv_std))
        return InstanceNormGrad(_array(x), _array(scale), _array(dy), *stats)

    outputs = definitions.instance_norm_grad(x, scale, dy, mean, inv_std)
    _record(spec, [x, scale, dy, mean, inv_std], outputs)
    return outputs


def _backend(target: str | os.PathLike[str] | Target) -> Backend:
    is_tvms = isinstance(target, dict) or (
        isinstance(target, str) and target.partition(" ")[0] == "llvm"
    )
    return Backend.of(profile.resolve(Target(target) if is_tvms else target))


def _checked(tensors: Any, usage: str) -> list[te.Tensor]:
    # The arrays of TVM 0.19 have a length, but are not `Iterable`.
    is_several = isinstance(tensors, Iterable | Sized)
    tensors = list(tensors) if is_several else [tensors]
    if not all(isinstance(x, te.Tensor) for x in tensors) or len(set(tensors)) < len(tensors):
        raise Error(usage)
    if all(isinstance(x.op, te.PlaceholderOp) for x in tensors):
        raise Error("there is no output among the tensors to schedule")
    return tensors


def schedule(tensors: Sequence[te.Tensor], target: str | os.PathLike[str] | Target) -> PrimFunc:
    """The function of `tensors`, inputs and outputs, to build or to `call_tir`.

    `target` is a TVM target or its kind, or a profile. Computes of your own may be in the graph.
    Fixed shapes get the fast kernels, and symbolic ones the schedules of `te_schedule`.
    """
    usage = "schedule takes a list of different te.Tensors: the inputs and the outputs"
    tensors, backend = _checked(tensors, usage), _backend(target)
    calls.check_inputs(tensors)
    if calls.are_fixed(calls.all_tensors(tensors)):
        func = calls.function(tensors, lambda spec: backend.kernel(spec).func, backend.loops)
    else:
        func = backend.te_schedule(tensors).function()
    # With no symbol it could not be built, and with a common one it could not join a module.
    return func.with_attr("global_symbol", f"tvm_passes_op{next(_SERIAL)}")


def te_schedule(
    outputs: te.Tensor | Sequence[te.Tensor], target: str | os.PathLike[str] | Target
) -> Any:
    """A `te.Schedule` on TVM 0.19, and an `s_tir.Schedule` on 0.27, for fixed or symbolic shapes.

    The function in an `s_tir.Schedule` takes the placeholders, in the order of the operators' own
    arguments, and then the outputs. For another order, list the placeholders among `outputs`.
    """
    usage = "te_schedule takes a te.Tensor, or a list of different ones"
    tensors = _checked(outputs, usage)
    unlisted = [x for x in calls.placeholders(tensors) if x not in tensors]
    return _backend(target).te_schedule([*unlisted, *tensors]).schedule
