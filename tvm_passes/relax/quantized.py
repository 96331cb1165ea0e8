"""Reading quantized tensors and integer layers from Relax."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from tvm import relax

from ..kernels.specs import BYTES
from .graph import Call, Graph
from .op_names import CONVS, TRANSPOSED_CONVS
from .values import dtype, is_static, shape

LAYERS = (*CONVS, *TRANSPOSED_CONVS, "matmul")
WEIGHTS = ("int8", "int16")
"""The dtypes of constant weights less their zero point, which for uint8 takes nine bits."""


@dataclass(frozen=True)
class Encoding:
    """How an 8-bit tensor stands for `(q - zero) * scale`."""

    dtype: str
    scale: float
    zero: int

    def in_dtype(self, other: str) -> Encoding:
        """The one that has the same real values."""
        return Encoding(
            other, self.scale, self.zero + np.iinfo(other).min - np.iinfo(self.dtype).min
        )


def per_tensor(graph: Graph, var: relax.Expr) -> Encoding | None:
    """If `var` quantizes float32 to bytes, or the reverse, by one constant scale: by what."""
    if not (call := graph.call(var, "quantize", "dequantize")):
        return None
    real, stored = (call.args[0], var) if call.name == "quantize" else (var, call.args[0])
    scale, zero = map(graph.constant, call.args[1:])
    if not is_static(real, ["float32"]) or not is_static(stored, BYTES):
        return None
    if scale is None or zero is None or not scale.size == 1 == zero.size:
        return None
    limits = np.iinfo(dtype(stored))
    if not 0 < scale.item() < math.inf or zero.item() not in range(limits.min, limits.max + 1):
        return None
    return Encoding(dtype(stored), scale.item(), int(zero.item()))


@dataclass(frozen=True, eq=False)
class Centred:
    """An 8-bit tensor less its zero point: a number, or a byte that is known only at run time."""

    bytes: relax.Expr
    zero: int | relax.Expr

    @staticmethod
    def of(graph: Graph, x: relax.Expr) -> Centred | None:
        def narrow(wide: relax.Expr) -> relax.Expr | None:
            cast = graph.call(wide, "astype") if is_static(wide, ("int16", "int32")) else None
            return cast.args[0] if cast and is_static(cast.args[0], BYTES) else None

        if not (less := graph.call(x, "subtract")):
            return None if (q := narrow(x)) is None else Centred(q, 0)
        if (q := narrow(less.args[0])) is None or less.args[1].ty.ndim:
            return None
        if (known := graph.constant(less.args[1])) is not None:
            limits = np.iinfo(dtype(q))
            return Centred(q, int(known)) if limits.min <= known <= limits.max else None
        zero = narrow(less.args[1])
        return Centred(q, zero) if zero is not None and dtype(zero) == dtype(q) else None


def channel_axis(layer: Call) -> int:
    return layer.ty.ndim - 1 if layer.name == "matmul" else 1


def by_channel(layer: Call, values: np.ndarray) -> np.ndarray | None:
    """`values`, which broadcast to the layer's result, as a vector, unless they vary otherwise."""
    axis, sizes = channel_axis(layer), shape(layer)
    if values.ndim > len(sizes):
        return None
    own = (1,) * (len(sizes) - values.ndim) + values.shape
    return np.broadcast_to(values.ravel(), sizes[axis]) if values.size == own[axis] else None


@dataclass(frozen=True, eq=False)
class IntegerLayer:
    """`layer(bytes - zero, weights) + bias` in int32, with constant weights and bias."""

    call: Call
    input: relax.Expr
    """The bytes or, if their zero point is not a constant, the difference."""
    zero: int
    bias: np.ndarray

    @staticmethod
    def of(graph: Graph, var: relax.Var) -> IntegerLayer | None:
        add = graph.call(var, "add")
        sums, bias = (add.args[0], graph.constant(add.args[1])) if add else (var, np.int32(0))
        if not is_static(sums, ["int32"]) or not (call := graph.call(sums, *LAYERS)):
            return None
        if bias is None or (vector := by_channel(call, np.asarray(bias))) is None:
            return None
        (x, w), weights = call.args, graph.constant(call.args[1])
        if weights is None or not is_static(w, WEIGHTS) or not (centred := Centred.of(graph, x)):
            return None
        if dtype(w) != "int8" and not -255 <= weights.min() <= weights.max() <= 255:
            return None
        if add and (graph.only_user(sums) is None or shape(var) != shape(sums)):
            return None
        if isinstance(centred.zero, int):
            return IntegerLayer(call, centred.bytes, centred.zero, vector)
        return IntegerLayer(call, x, 0, vector)
