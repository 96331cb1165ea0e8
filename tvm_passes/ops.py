"""The kernels by themselves, for someone else's TE or Relax code, on either version of TVM.

Each function takes and returns `te.Tensor`s laid out as `[N, C, *spatial]`. What it returns is an
ordinary TE compute, right under any schedule; `schedule` puts the fast kernel in its place.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

from tvm import te
from tvm.target import Target

from ._tvm import PrimFunc, tir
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
    widened,
)
from .kernels.specs.attributes import Attributes
from .kernels.specs.formula import Step
from .kernels.specs.pool import pool_spec, sliding_axes
from .kernels.te import calls, definitions

__all__ = [
    "avg_pool",
    "global_avg_pool",
    "global_max_pool",
    "instance_norm",
    "instance_norm_grad",
    "max_pool",
    "scale_shift",
    "schedule",
]

_ORDERED = (*FLOATS, "int8", "uint8")
_WINDOW = ("auto_pad", "ceil_mode", "dilations", "pads", "strides")
_SERIAL = itertools.count()


def _array(what: str, x: te.Tensor, rank: int = 3, dtypes: Sequence[str] = FLOATS) -> Array:
    if not isinstance(x, te.Tensor):
        raise Error(f"{what} must be a te.Tensor, not {type(x).__name__}")
    if not all(isinstance(n, tir.IntImm) and int(n) > 0 for n in x.shape):
        raise Error(f"{what} must have a fixed shape that is not empty, not {list(x.shape)}")
    if len(x.shape) < rank:
        raise Error(f"{what} must have rank {rank} or more, not {len(x.shape)}")
    if str(x.dtype) not in dtypes:
        raise Error(f"{what} must be one of {', '.join(dtypes)}, not {x.dtype}")
    return Array(tuple(int(n) for n in x.shape), str(x.dtype))


def _shaped(what: str, x: te.Tensor, *shape: int) -> Array:
    if (array := _array(what, x, 0)).shape != shape:
        raise Error(f"{what} must have the shape {shape}, not {array.shape}")
    return array


def _global_pool(name: str, kind: str, x: te.Tensor, keepdims: bool) -> te.Tensor:
    array = _array(f"the input of {name}", x, dtypes=_ORDERED if kind == "max" else FLOATS)
    y = definitions.global_pool(x, kind, bool(keepdims))
    spec = GlobalPool(Source.of(array), kind, bool(keepdims), Formula.keeping(array.dtype))
    calls.record(spec, [x], [y])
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
    array = _array(f"the input of {name}", x, dtypes=_ORDERED if kind == "max" else FLOATS)
    if unknown := sorted(given.keys() - {*_WINDOW, own}):
        raise Error(f"{name} has no attribute {unknown[0]!r}, only {', '.join(_WINDOW)} and {own}")
    attributes = Attributes(name, {**given, "kernel_shape": kernel_shape}.get)
    spatial = array.shape[2:]
    window = attributes.window(spatial, attributes.sizes("kernel_shape", len(spatial), 1))
    axes, count_pads = sliding_axes(spatial, window), bool(given.get("count_include_pad"))
    y = definitions.pool(x, kind, axes, count_pads)
    calls.record(pool_spec(array, kind, axes, count_pads), [x], [y])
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
    return y, definitions.pool_indices(x, y, axes, bool(attributes.get("storage_order")))


def scale_shift(x: te.Tensor, scale: te.Tensor, shift: te.Tensor, axis: int = 1) -> te.Tensor:
    """`x * scale + shift`, with two vectors that run along `axis`."""
    array = _array("the input of scale_shift", x, 1)
    if not -len(array.shape) <= axis < len(array.shape):
        raise Error(f"scale_shift has axis {axis}, but an input of rank {len(array.shape)}")
    axis %= len(array.shape)
    size, inner = array.shape[axis], math.prod(array.shape[axis + 1 :])
    vectors = _shaped("the scale", scale, size), _shaped("the shift", shift, size)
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
    y = definitions.scale_shift(x, scale, shift, axis)
    calls.record(Copy(Source(Formula(operands, steps), shape), 1), [x, scale, shift], [y])
    return y


def instance_norm(
    x: te.Tensor,
    scale: te.Tensor,
    bias: te.Tensor,
    epsilon: float = 1e-5,
    return_stats: bool = False,
    stats_dtype: str | None = None,
) -> te.Tensor | tuple[te.Tensor, te.Tensor, te.Tensor]:
    """With `return_stats`, `(y, mean, inv_std)`. The two are `[N*C]`, of `stats_dtype` or x's."""
    array = _array("the input of instance_norm", x)
    vectors = _shaped("the scale", scale, array.shape[1]), _shaped("the bias", bias, array.shape[1])
    if not 0 <= epsilon < math.inf:
        raise Error(f"instance_norm has the epsilon {epsilon:g}")
    if (dtype := str(stats_dtype or array.dtype)) not in FLOATS[FLOATS.index(array.dtype) :]:
        raise Error(f"stats_dtype must be a float as wide as {array.dtype}, not {stats_dtype}")
    outputs = definitions.instance_norm(x, scale, bias, float(epsilon), dtype)
    source, epilogue = Source.of(array), Formula.keeping(array.dtype)
    spec = InstanceNorm(
        source, *vectors, float(epsilon), epilogue, 1, dtype if return_stats else None
    )
    calls.record(spec, [x, scale, bias], outputs if return_stats else outputs[:1])
    return outputs if return_stats else outputs[0]


def instance_norm_grad(
    x: te.Tensor, scale: te.Tensor, dy: te.Tensor, mean: te.Tensor, inv_std: te.Tensor
) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    """`(dx, dscale, dbias)`, from the statistics that `instance_norm` returned."""
    array = _array("the input of instance_norm_grad", x)
    images, channels = array.shape[:2]
    spec = InstanceNormGrad(
        array,
        _shaped("the scale", scale, channels),
        _shaped("dy", dy, *array.shape),
        Array((images, channels), _shaped("the mean", mean, images * channels).dtype),
        Array((images, channels), _shaped("inv_std", inv_std, images * channels).dtype),
    )
    outputs = definitions.instance_norm_grad(x, scale, dy, mean, inv_std)
    calls.record(spec, [x, scale, dy, mean, inv_std], outputs)
    return outputs


def schedule(tensors: Sequence[te.Tensor], target: str | os.PathLike[str] | Target) -> PrimFunc:
    """The function of `tensors`, inputs and outputs, to build or to `call_tir`.

    `target` is a TVM target or its kind, or a profile. Computes of your own may be in the graph.
    """
    tensors = list(tensors)
    if not all(isinstance(x, te.Tensor) for x in tensors) or len(set(tensors)) < len(tensors):
        raise Error("schedule takes a list of different te.Tensors: the inputs and the outputs")
    if all(isinstance(x.op, te.PlaceholderOp) for x in tensors):
        raise Error("there is no output among the tensors to schedule")
    is_tvms = isinstance(target, dict) or (
        isinstance(target, str) and target.partition(" ")[0] == "llvm"
    )
    backend = Backend.of(profile.resolve(Target(target) if is_tvms else target))
    func = calls.function(tensors, lambda spec: backend.kernel(spec).func, backend.loops)
    # With no symbol it could not be built, and with a common one it could not join a module.
    return func.with_attr("global_symbol", f"tvm_passes_op{next(_SERIAL)}")
