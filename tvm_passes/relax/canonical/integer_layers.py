"""Convolutions and dense layers with quantized weights, as sums of whole numbers and then a scale.

With `x = (p - zero) * s` and `w = q * t`, where `t` has a value for each output channel:

    layer(x, w) + bias = (layer(p - zero, q) + bias / (s * t)) * (s * t)

The bracket is exact in int32. If only the weights are quantized, it is `layer(x, q) * t` in floats.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from ...fold.affine import along
from ...kernels.specs import BYTES
from ...kernels.specs.number_types import largest_sums
from ..constants import to_relax
from ..graph import Call, Graph, function_pass, map_blocks
from ..op_names import RESHAPES, TRANSPOSED_CONVS
from ..quantized import LAYERS, Centred, by_channel, channel_axis, per_tensor
from ..values import ints, is_static, shape

op = relax.op
_LEAST_SHIFTED = 32
"""Output channels. With fewer, a sum of each window costs more than 16-bit weights do."""
_SAME_SCALE = 1e-6
"""A bias's scale is the product of the other two, rounded to float32."""


def integer_layers() -> tvm.transform.Pass:
    def rewrite(graph: Graph, _: relax.BlockBuilder) -> relax.Function:
        return map_blocks(graph.function, _Layers(graph).rewrite)

    return function_pass("IntegerLayers", rewrite)


@dataclass(frozen=True, eq=False)
class Stored:
    """A constant as `values * scales`. The values are whole, and less their zero point."""

    values: np.ndarray
    scales: np.ndarray
    """Of the same shape, with a stride of 0 where they do not vary."""

    @staticmethod
    def of(graph: Graph, x: relax.Expr) -> Stored | None:
        """Through the transposes, reshapes and factors that exporters put after it."""
        call = graph.call(x, "dequantize", "multiply", "permute_dims", *RESHAPES)
        if not call or not is_static(x, ["float32"]):
            return None
        if call.name == "dequantize":
            q, scale, zero = map(graph.constant, call.args)
            if q is None or scale is None or zero is None or q.dtype.name not in (*BYTES, "int32"):
                return None
            sizes = along(call.attrs.axis % q.ndim, q.ndim) if q.ndim else ()
            wide = "int64" if q.dtype == np.int32 else "int16"
            scales = np.broadcast_to(scale.astype(np.float64).reshape(sizes), q.shape)
            return Stored(q.astype(wide) - zero.astype(wide).reshape(sizes), scales)
        if not (inner := Stored.of(graph, call.args[0])):
            return None
        if call.name == "multiply":
            factor = graph.constant(call.args[1])
            return (
                Stored(inner.values, inner.scales * factor)
                if factor is not None and not factor.ndim
                else None
            )
        if call.name == "permute_dims":
            order = call.attrs.axes and ints(call.attrs.axes)
            return Stored(inner.values.transpose(order), inner.scales.transpose(order))
        return Stored(inner.values.reshape(shape(x)), inner.scales.reshape(shape(x)))


def _rows(layer: Call, weights: np.ndarray) -> np.ndarray:
    """The weights of each output channel, as a row."""
    if layer.name == "matmul":
        return weights.T
    if layer.name in TRANSPOSED_CONVS:
        weights = weights.reshape(int(layer.attrs.groups), -1, *weights.shape[1:]).swapaxes(1, 2)
    return weights.reshape(shape(layer)[1], -1)


def _is_canonical(layer: Call) -> bool:
    if layer.name == "matmul":
        return layer.args[1].ty.ndim == 2
    order = "IO" if layer.name in TRANSPOSED_CONVS else "OI"
    a = layer.attrs
    return (a.data_layout[:2], a.out_layout[:2], a.kernel_layout[:2]) == ("NC", "NC", order)


def _vector(layer: Call, values: np.ndarray, to: str) -> relax.Expr:
    rank = layer.ty.ndim
    sizes = (-1,) if layer.name == "matmul" else along(1, rank)
    return to_relax(values.astype(to).reshape(sizes))


def _again(layer: Call, x: relax.Expr, weights: np.ndarray, to: str) -> relax.Expr:
    """The same operator on other operands, with a result of the dtype `to`."""
    is_narrow = weights.min() >= -128 and weights.max() <= 127
    w, a = to_relax(weights.astype("int8" if is_narrow else "int16")), layer.attrs
    if layer.name == "matmul":
        return op.matmul(x, w, out_dtype=to)
    names = "strides", "padding", "dilation", *["output_padding"] * (layer.name in TRANSPOSED_CONVS)
    window = {name: ints(getattr(a, name)) for name in names}
    return getattr(op.nn, layer.name)(x, w, groups=a.groups, out_dtype=to, **window)


class _Layers:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.biased: dict[relax.Var, relax.Var] = {}
        """From the add of a bias to the layer that now includes it."""
        self.bindings: list[relax.Binding] = []

    def rewrite(self, block: relax.BindingBlock) -> Iterator[relax.Binding]:
        for binding in block.bindings:
            var, layer = binding.var, self.graph.call(binding.var, *LAYERS)
            value = self.biased.get(var)
            if layer and isinstance(block, relax.DataflowBlock) and _is_canonical(layer):
                if is_static(var, ["int32"]):
                    value = self.of_integers(var, layer)
                elif is_static(var, ["float32"]) and is_static(layer.args[0], ["float32"]):
                    value = self.of_floats(var, layer)
            yield from self.bindings
            self.bindings.clear()
            yield binding if value is None else relax.VarBinding(var, value)

    def of_integers(self, var: relax.Var, layer: Call) -> relax.Expr | None:
        x, weights = Centred.of(self.graph, layer.args[0]), self.graph.constant(layer.args[1])
        if not x or weights is None or not -255 <= weights.min() <= weights.max() <= 255:
            return None
        return self.sums(var, layer, x, weights, np.zeros(shape(var)[channel_axis(layer)]))

    def of_floats(self, var: relax.Var, layer: Call) -> relax.Expr | None:
        graph, (x, w) = self.graph, layer.args
        if not (weights := Stored.of(graph, w)) or weights.values.dtype != np.int16:
            return None
        scales = _rows(layer, weights.scales)
        if (scales != scales[:, :1]).any():
            return None
        encoding = per_tensor(graph, x) if graph.call(x, "dequantize") else None
        scale = scales[:, 0] * (encoding.scale if encoding else 1)
        limits = np.finfo(np.float32)
        if not (limits.tiny <= np.abs(scale)).all() or not (np.abs(scale) <= limits.max).all():
            return None
        if not encoding:
            return self.sums(var, layer, x, weights.values, None) * _vector(layer, scale, "float32")
        largest = largest_sums(encoding.dtype, encoding.zero, _rows(layer, weights.values))
        if (room := np.iinfo(np.int32).max - largest).min() < 0:
            return None
        # A bias that outweighs every sum cancels nothing, and is as well added in floats.
        bias, most = self.bias(var, layer, scale), np.minimum(largest, room)
        whole = np.clip(bias, -most, most)
        centred = Centred(graph.calls[x].args[0], encoding.zero)
        y = op.astype(self.sums(var, layer, centred, weights.values, whole), "float32")
        y *= _vector(layer, scale, "float32")
        return y + _vector(layer, (bias - whole) * scale, "float32") if (bias != whole).any() else y

    def bias(self, var: relax.Var, layer: Call, scale: np.ndarray) -> np.ndarray:
        """Take over the add that follows, if its other operand counts steps of `scale`."""
        user = self.graph.only_user(var)
        add = None if user is None else self.graph.call(user, "add")
        for x in add.args if add else ():
            if (stored := Stored.of(self.graph, x)) and stored.values.dtype == np.int64:
                values, scales = (
                    by_channel(layer, each) for each in (stored.values, stored.scales)
                )
                if (
                    values is not None
                    and scales is not None
                    and np.allclose(scales, scale, _SAME_SCALE, 0)
                ):
                    self.biased[user] = var
                    return values
        return np.zeros(len(scale), np.int64)

    def sums(
        self,
        var: relax.Var,
        layer: Call,
        x: Centred | relax.Expr,
        weights: np.ndarray,
        bias: np.ndarray | None,
    ) -> relax.Expr:
        """uint8 weights less their zero point need nine bits. So they are shifted to fit eight,
        and each channel gets its shift times the sum of the window, one more channel's work."""
        rows, to = _rows(layer, weights), "int32" if isinstance(x, Centred) else "float32"
        low, high = rows.min(1), rows.max(1)
        shifts = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)
        is_whole = layer.name == "matmul" or layer.attrs.groups == 1
        if (
            not shifts.any()
            or not is_whole
            or len(rows) < _LEAST_SHIFTED
            or (high - low).max() > 255
        ):
            return self.named(var, layer, x, weights, bias, to)
        axis = int(layer.name == "matmul" or layer.name in TRANSPOSED_CONVS)
        sizes = list(shape(var))
        sizes[channel_axis(layer)] = 1
        windows = relax.DataflowVar(var.name, relax.TensorType(sizes, to))
        ones = np.ones_like(weights.take([0], axis))
        self.bindings.append(relax.VarBinding(windows, _again(layer, _operand(x), ones, to)))
        shifted = weights - shifts.reshape(along(axis, weights.ndim))
        return self.named(var, layer, x, shifted, bias, to) + windows * _vector(layer, shifts, to)

    def named(
        self,
        var: relax.Var,
        layer: Call,
        x: Centred | relax.Expr,
        weights: np.ndarray,
        bias: np.ndarray | None,
        to: str,
    ) -> relax.Var:
        """The layer under the name that it had, by which a profile shows it."""
        value = _again(layer, _operand(x), weights, to)
        sums = relax.DataflowVar(var.name, relax.TensorType(shape(var), to))
        biased = value if bias is None else value + _vector(layer, bias, to)
        self.bindings.append(relax.VarBinding(sums, biased))
        return sums


def _operand(x: Centred | relax.Expr) -> relax.Expr:
    if not isinstance(x, Centred):
        return x
    zero = (
        to_relax(np.array(x.zero, np.int16))
        if isinstance(x.zero, int)
        else op.astype(x.zero, "int16")
    )
    return op.astype(x.bytes, "int16") - zero
