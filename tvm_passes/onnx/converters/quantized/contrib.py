"""The `com.microsoft` operators that ONNX Runtime's quantizer writes for a CNN."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir
from tvm import relax

from ...node import Node, Value
from .. import quantization, reductions, shapes
from ..layers import products, windows
from .operands import bias, given, quantized, real

op = relax.op
Converter = Callable[[Node], Value]


@dataclass(frozen=True)
class Operator:
    convert: Converter
    inputs: str
    """A letter for each, in capitals if it is needed. A final "+" repeats the last three."""
    attributes: tuple[str, ...] = ()


def _unary(compute: Converter) -> Converter:
    return lambda node: quantized(node, compute(given(node, real(node, 0))), 3, 0)


def _binary(compute: Callable[[relax.Expr, relax.Expr], relax.Expr]) -> Converter:
    return lambda node: quantized(node, node.emit(compute(real(node, 0), real(node, 3))), 6, 0)


def _pool(compute: Converter) -> Converter:
    def in_either_order(node: Node) -> Value:
        if not node.attribute("channels_last"):
            return node.named(compute(node))
        spatial = range(1, node.rank(0) - 1)
        x = node.let(op.permute_dims(node.input(0), [0, node.rank(0) - 1, *spatial]))
        return op.permute_dims(compute(given(node, x)), [0, *(i + 1 for i in spatial), 1])

    return _unary(in_either_order)


def _leaky_relu(node: Node) -> Value:
    return op.nn.leakyrelu(node.input(0), node.attribute("alpha", 0.01))


def _softmax(node: Node) -> Value:
    return reductions.softmax(replace(node, opset=node.attribute("opset", node.opset)))


def _concat(node: Node) -> Value:
    parts = [real(node, i) for i in range(2, len(node.values), 3)]
    return quantized(node, shapes.concatenated(node, parts, node.attribute("axis", 1)), 0, 2)


def _where(node: Node) -> Value:
    return quantized(node, op.where(node.input(0), real(node, 1), real(node, 4)), 7, 1)


def _gemm(node: Node) -> Value:
    """The bias is in steps of the two scales and `alpha`. With no scale for it, the result is float."""
    weights = real(node, 3, 0 if node.attribute("transB") else 1)
    shift = bias(node, 6, (1, 4), node.attribute("alpha", 1))
    y = products.gemm(given(node, real(node, 0), weights, shift))
    return quantized(node, y, 7, 0) if node.has(7) else y


_WINDOW = "auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides"
OPERATORS = {
    "DequantizeLinear": Operator(quantization.dequantize, "XSz", ("axis",)),
    "QGemm": Operator(_gemm, "XSZXSZbsz", ("alpha", "transA", "transB")),
    "QLinearAdd": Operator(_binary(op.add), "XSzXSzSz"),
    "QLinearAveragePool": Operator(_pool(windows.average_pool), "XSzSz", (*_WINDOW, "channels_last")),
    "QLinearConcat": Operator(_concat, "SZXSZ+", ("axis",)),
    "QLinearGlobalAveragePool": Operator(_pool(windows.global_average_pool), "XSZSZ", ("channels_last",)),
    "QLinearLeakyRelu": Operator(_unary(_leaky_relu), "XSzSz", ("alpha",)),
    "QLinearMul": Operator(_binary(op.multiply), "XSzXSzSz"),
    "QLinearSigmoid": Operator(_unary(lambda node: op.sigmoid(node.input(0))), "XSzSz"),
    "QLinearSoftmax": Operator(_unary(_softmax), "XSzSZ", ("axis", "opset")),
    "QLinearWhere": Operator(_where, "CXSZXSZSZ"),
    "QuantizeLinear": Operator(quantization.quantize, "XSz", ("axis",)),
}


def has(node: ir.Node) -> bool:
    return node.domain == "com.microsoft" and node.op_type in OPERATORS


def check(node: ir.Node) -> None:
    """What ONNX's checker does for its own operators."""
    operator, inputs = OPERATORS[node.op_type], list(node.inputs)
    letters = operator.inputs.removesuffix("+")
    while letters != operator.inputs and len(letters) < len(inputs):
        letters += letters[-3:]
    if len(inputs) > len(letters) or len(node.outputs) != 1:
        raise ValueError(f"it has {len(inputs)} inputs and {len(node.outputs)} outputs")
    for i, letter in enumerate(letters):
        if letter.isupper() and (i >= len(inputs) or inputs[i] is None):
            raise ValueError(f"its input {i} is missing")
    if unknown := [name for name in node.attributes if name not in operator.attributes]:
        raise ValueError(f"it has the unknown attribute {unknown[0]!r}")
