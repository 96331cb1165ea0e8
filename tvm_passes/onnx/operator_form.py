"""A quantized model in operator form, rewritten in QDQ form.

Each such operator dequantizes its inputs, computes in floats and quantizes the result, so it
becomes those nodes. They keep its name and remember its type, for messages. The `com.microsoft`
operators are those that ONNX Runtime's quantizer writes for a CNN.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ..errors import reported_as
from .spec import WRITTEN_AS, is_standard, name_of, opset_of

CONTRIB = "com.microsoft"
QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_SOFTMAX_ON_ONE_AXIS = 13


@dataclass(frozen=True)
class _Operator:
    """A quantized input is three inputs of the node: the bytes, the scale and the zero point."""

    computes: str
    inputs: tuple[int, ...]
    """Where each quantized input starts."""
    output: int
    """Where the output's scale is."""
    bias: int | None = None
    axes: Mapping[int, int] = field(default_factory=dict)
    """By input: the axis along which it may have a vector of scales."""


STANDARD = {
    "QLinearConv": _Operator("Conv", (0, 3), 6, 8, {3: 0}),
    "QLinearMatMul": _Operator("MatMul", (0, 3), 6, axes={0: -2, 3: -1}),
}
OF_ONNX_RUNTIME = {
    "QGemm": _Operator("Gemm", (0, 3), 7, 6),
    "QLinearAdd": _Operator("Add", (0, 3), 6),
    "QLinearAveragePool": _Operator("AveragePool", (0,), 3),
    "QLinearConcat": _Operator("Concat", (), 0),
    "QLinearGlobalAveragePool": _Operator("GlobalAveragePool", (0,), 3),
    "QLinearLeakyRelu": _Operator("LeakyRelu", (0,), 3),
    "QLinearMul": _Operator("Mul", (0, 3), 6),
    "QLinearSigmoid": _Operator("Sigmoid", (0,), 3),
    "QLinearSoftmax": _Operator("Softmax", (0,), 3),
    "QLinearWhere": _Operator("Where", (1, 4), 7),
}


def to_qdq(model: ir.Model) -> None:
    """Changes `model`. The new nodes that quantize are of a recent opset, whatever its own."""
    is_changed = False
    for node in list(ir.traversal.RecursiveGraphIterator(model.graph)):
        table = STANDARD if is_standard(node) else OF_ONNX_RUNTIME if node.domain == CONTRIB else {}
        if node.domain == CONTRIB and node.op_type in QUANTIZING:
            node.domain, node.metadata_props[WRITTEN_AS] = "", node.op_type
        elif node.op_type in table:
            with reported_as(f"cannot import {node.op_type} {name_of(node)!r}"):
                _Rewrite(node, opset_of(model)).replace(table[node.op_type])
            is_changed = True
    if is_changed:
        names = {node: node.name for node in ir.traversal.RecursiveGraphIterator(model.graph)}
        NameFixPass()(model)
        for node, name in names.items():
            node.name = name


class _Rewrite:
    def __init__(self, node: ir.Node, opset: int) -> None:
        self.node, self.opset = node, opset
        self.attributes = dict(node.attributes)
        self.new: list[ir.Node] = []

    def optional(self, i: int | None) -> ir.Value | None:
        return self.node.inputs[i] if i is not None and i < len(self.node.inputs) else None

    def input(self, i: int) -> ir.Value:
        if (value := self.optional(i)) is None:
            raise ValueError(f"its input {i} is missing")
        return value

    def add(self, op: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> ir.Value:
        about = {WRITTEN_AS: self.node.op_type}
        self.new.append(
            ir.node(op, inputs, attributes, name=name_of(self.node), metadata_props=about)
        )
        value = self.new[-1].outputs[0]
        value.name = f"{self.node.outputs[0].name}:{len(self.new)}"
        return value

    def scale(self, i: int) -> ir.Value:
        """Some may be float16, but the result is defined by sums of whole numbers."""
        is_float32 = (scale := self.input(i)).dtype == ir.DataType.FLOAT
        return scale if is_float32 else self.add("Cast", [scale], to=ir.DataType.FLOAT)

    def real(self, i: int, axis: int | None) -> ir.Value:
        given = self.input(i), self.scale(i + 1), self.optional(i + 2)
        return self.add("DequantizeLinear", given, **({} if axis is None else {"axis": axis}))

    def bias(self, i: int) -> ir.Value:
        """It counts steps of the product of the two scales, and of a Gemm's alpha."""
        step = self.add("Mul", [self.scale(1), self.scale(4)])
        if (alpha := self.node.attributes.get_float("alpha", 1)) != 1:
            factor = self.add("Constant", [], value=ir.tensor(np.float32(alpha)))
            step = self.add("Mul", [step, factor])
        return self.add("DequantizeLinear", [self.input(i), step], axis=-1)

    def quantized(self, y: ir.Value, i: int, like: int) -> ir.Value:
        """With no zero point, the output has the type of the input whose zero point is `like`."""
        if (zero := self.optional(i + 1)) is None:
            given = (self.optional(k) for k in (like, like - 2))
            if (dtype := next((x.dtype for x in given if x and x.dtype), None)) is None:
                raise ValueError("it has no zero points, which would say the type of its output")
            zero = self.add("Constant", [], value=ir.tensor(np.zeros((), dtype.numpy())))
        return self.add("QuantizeLinear", [y, self.scale(i), zero])

    def replace(self, operator: _Operator) -> None:
        node, kind, axes = self.node, operator.computes, dict(operator.axes)
        if len(node.outputs) != 1:
            raise ValueError(f"it has {len(node.outputs)} outputs")
        if self.setting("channels_last", 0):
            raise ValueError("it is channels-last: use the model as it was before it was optimised")
        is_old = self.setting("opset", self.opset) < _SOFTMAX_ON_ONE_AXIS
        if is_old != (self.opset < _SOFTMAX_ON_ONE_AXIS):
            raise ValueError("it is for another opset than the model")
        if kind == "Softmax":
            self.attributes.setdefault("axis", ir.AttrInt64("axis", -1))
        if kind == "Gemm":
            axes[3] = 0 if node.attributes.get_int("transB") else 1
        starts = operator.inputs or range(2, max(len(node.inputs), 3), 3)
        inputs = [self.input(0)] * (kind == "Where") + [self.real(i, axes.get(i)) for i in starts]
        if operator.bias is not None and self.optional(operator.bias):
            inputs.append(self.bias(operator.bias))
        y = self.add(kind, inputs, **self.attributes)
        if kind != "Gemm" or self.optional(operator.output):
            y = self.quantized(y, operator.output, starts[0] + 2)
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], self.new, node.outputs, [y]
        )

    def setting(self, name: str, default: int) -> int:
        """An attribute that the operator on floats does not have."""
        return self.attributes.pop(name).value if name in self.attributes else default
