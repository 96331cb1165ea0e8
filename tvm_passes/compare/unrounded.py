"""A quantized ONNX model as the float32 one that it stands for, to judge it by.

Its activations are no longer rounded. They are still clipped to their ranges, since a quantizer
drops a ReLU that the range already implies. The weights stay as they are.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from ..onnx.operator_form import CONTRIB, QUANTIZING, to_qdq
from ..onnx.read import signature_of
from ..onnx.spec import WRITTEN_AS, is_standard, opset_of
from ..onnx.value_info import ValueInfo

_PASSING_ON = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Pad"),
    *("Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze"),
)
"""Operators that a quantized tensor may go through, and that take floats as well."""
_BOUNDS_ARE_INPUTS = 11


def quantizes(model: ir.Model) -> bool:
    """Whether it rounds activations, so that its results depend on the last bit of a sum."""
    variable = {value for value in model.graph.inputs if value.const_value is None}
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if not variable.isdisjoint(node.inputs):
            if node.op_type.startswith(
                ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm")
            ):
                return True
            variable.update(node.outputs)
    return False


def node_by_node(model: ir.Model) -> ir.Model:
    """A copy in QDQ form. ONNX Runtime's own `QLinearConv` saturates on a CPU without VNNI."""
    to_qdq(model := model.clone())
    return _for_onnx_runtime(model)


def unrounded(model: ir.Model) -> ir.Model:
    """A copy whose quantized tensors, outputs too, are floats in the same steps and ranges."""
    to_qdq(model := model.clone())
    _Unrounding(model).run()
    return _for_onnx_runtime(model)


def _for_onnx_runtime(model: ir.Model) -> ir.Model:
    """It wants a name for each node, and has the new kind of node in its own domain."""
    for i, node in enumerate(ir.traversal.RecursiveGraphIterator(model.graph)):
        node.name = str(i)
        if node.op_type in QUANTIZING and WRITTEN_AS in node.metadata_props:
            node.domain, model.opset_imports[CONTRIB] = CONTRIB, 1
    return model


class _Unrounding:
    def __init__(self, model: ir.Model) -> None:
        self.graph, self.opset = model.graph, opset_of(model)
        self.info = ValueInfo(model, signature_of(model))
        self.floats: dict[ir.Value, ir.Value] = {}
        """For a quantized tensor, its twin."""
        self.count = 0

    def run(self) -> None:
        """The old nodes stay for any reader that needs bytes."""
        for node in list(self.graph):
            op, first = node.op_type, next(iter(node.inputs), None)
            if not is_standard(node) or first is None:
                continue
            if op == "QuantizeLinear" and self.is_variable(first):
                self.quantize(node)
            elif op == "DynamicQuantizeLinear":
                _, scale, zero = node.outputs
                self.floats[node.outputs[0]] = self.add(
                    "Add", self.add("Div", first, scale), self.real(zero)
                )
            elif first not in self.floats:
                continue
            elif op == "DequantizeLinear":
                self.dequantize(node)
            elif op in ("ConvInteger", "MatMulInteger"):
                self.layer(node)
            elif op == "Cast":
                self.cast(node)
            elif op in _PASSING_ON and (op != "MaxPool" or len(node.outputs) == 1):
                self.pass_on(node)
        for i, output in enumerate(self.graph.outputs):
            self.graph.outputs[i] = self.floats.get(output, output)
        self.graph.sort()

    def is_variable(self, x: ir.Value) -> bool:
        return self.info.constant(x) is None

    def node(
        self, op: str, inputs: Any, attributes: Any = None, outputs: int = 1
    ) -> list[ir.Value]:
        self.graph.append(node := ir.node(op, inputs, attributes, num_outputs=outputs))
        for value in node.outputs:
            self.count += 1
            value.name = f"tvm_passes.unrounded:{self.count}"
        return list(node.outputs)

    def add(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.node(op, inputs, attributes)[0]

    def constant(self, values: Any, dtype: type = np.float32) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.asarray(values, dtype)))

    def real(self, x: ir.Value) -> ir.Value:
        return self.floats.get(x) or self.add("Cast", x, to=ir.DataType.FLOAT)

    def parameters(self, node: ir.Node) -> list[ir.Value] | None:
        """The scale and the zero point, in floats, if there is one of each for the whole tensor."""
        given = [x for x in node.inputs[1:] if x is not None]
        if (
            self.info.shapes.get(given[0]) not in ((), (1,))
            or self.info.dtypes.get(given[0]) != ir.DataType.FLOAT
        ):
            return None
        return [given[0], self.real(given[1]) if given[1:] else self.constant(0)]

    def quantize(self, node: ir.Node) -> None:
        x, dtype = node.inputs[0], self.info.dtypes.get(node.inputs[-1] or node.outputs[0])
        dtype = self.info.dtypes.get(node.outputs[0], dtype)
        if x is None or not dtype or not dtype.is_integer() or not (given := self.parameters(node)):
            return
        steps = self.add("Add", self.add("Div", self.real(x), given[0]), given[1])
        low, high = float(dtype.min), float(dtype.max)
        if self.opset < _BOUNDS_ARE_INPUTS:
            self.floats[node.outputs[0]] = self.add("Clip", steps, min=low, max=high)
        else:
            self.floats[node.outputs[0]] = self.add("Clip", steps, *map(self.constant, (low, high)))

    def dequantize(self, node: ir.Node) -> None:
        if node.inputs[0] and (given := self.parameters(node)):
            centred = self.add("Sub", self.floats[node.inputs[0]], given[1])
            self.replace(node, self.add("Mul", centred, given[0]))

    def layer(self, node: ir.Node) -> None:
        x, w, *zeros = (each and self.real(each) for each in node.inputs)
        assert x
        assert w
        x_zero, w_zero = [*zeros, None, None][:2]
        if w_zero and node.op_type == "ConvInteger":
            rank = len(self.info.shapes[node.inputs[1]])  # type: ignore[index]
            w_zero = self.add("Reshape", w_zero, self.constant([-1, *[1] * (rank - 1)], np.int64))
        centred = [
            self.add("Sub", a, zero) if zero else a for a, zero in ((x, x_zero), (w, w_zero))
        ]
        op = node.op_type.removesuffix("Integer")
        (self.floats[node.outputs[0]],) = self.node(op, centred, node.attributes)

    def cast(self, node: ir.Node) -> None:
        x, to = node.inputs[0], node.attributes.get_int("to")
        assert x
        if to == ir.DataType.FLOAT:
            self.replace(node, self.add("Identity", self.floats[x]))
        elif to == self.info.dtypes.get(x):
            self.floats[node.outputs[0]] = self.floats[x]

    def pass_on(self, node: ir.Node) -> None:
        data = {"Concat": range(len(node.inputs)), "Pad": (0, 2)}.get(node.op_type, (0,))
        inputs = [self.real(x) if x and i in data else x for i, x in enumerate(node.inputs)]
        twins = self.node(node.op_type, inputs, node.attributes, len(node.outputs))
        self.floats.update(zip(node.outputs, twins, strict=True))

    def replace(self, node: ir.Node, value: ir.Value) -> None:
        node.outputs[0].replace_all_uses_with(value, replace_graph_outputs=True)
