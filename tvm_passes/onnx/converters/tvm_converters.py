"""The few of TVM's own ONNX converters that are used.

An operator is listed only if a test compares it with a reference over its attributes, dtypes and
opsets, on constants, on empty tensors and on shapes that depend on the data.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from tvm.relax.frontend.onnx import onnx_frontend

from ..inference import sizes_of, typed
from ..node import Node, Value, as_expr, as_operand

ALLOWED = (
    *("Abs", "Add", "And", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Ceil", "Cos"),
    *("Erf", "Exp", "Floor", "Greater", "GreaterOrEqual", "LeakyRelu", "Less"),
    *("LessOrEqual", "Log", "Mul", "Neg", "Not", "Or", "Reciprocal", "Relu", "Round"),
    *("Sigmoid", "Sin", "Softsign", "Sqrt", "Sub", "Tanh", "Transpose", "Where", "Xor"),
)
CONVERTERS = {name: onnx_frontend._get_convert_map()[name] for name in ALLOWED}


def convert(
    node: Node, proto: onnx.NodeProto, expected: Mapping[str, onnx.TypeProto]
) -> list[Value]:
    formals = onnx.defs.get_schema(proto.op_type, node.opset).attributes
    given = {name: each.default_value for name, each in formals.items() if each.default_value.name}
    given |= {attribute.name: attribute for attribute in proto.attribute}
    attributes = onnx_frontend.ONNXGraphImporter._parse_attr(None, given.values())
    attributes["tvm_custom"] = {"name": proto.name, "num_outputs": len(proto.output)}
    inputs = onnx_frontend.onnx_input(x if x is None else as_expr(x) for x in node.values)
    converter = CONVERTERS[proto.op_type].get_converter(node.opset)
    result = node.result(converter(node.builder, inputs, attributes, [{}, {}]))
    results = list(result) if isinstance(result, tuple) else [result]
    _check_types(node, results, expected)
    return results


def _check_types(node: Node, results: list[Value], expected: Mapping[str, onnx.TypeProto]) -> None:
    """A converter that ignores an attribute or an older opset often shows it in a shape."""
    for output, result in zip(node.source.outputs, results, strict=False):
        have, want = as_operand(result), expected.get(output.name or "")
        is_read = output.uses() or output.is_graph_output()
        if not is_read or have is None or want is None or not want.tensor_type.elem_type:
            continue
        own = sizes_of(typed(have))
        sizes = sizes_of(want)
        if sizes is None or not all(isinstance(n, int) for n in (*sizes, *(own or ()))):
            want = onnx.helper.make_tensor_type_proto(want.tensor_type.elem_type, own)
        made, wanted = map(onnx.helper.printable_type, (typed(have), want))
        if made != wanted:
            problem = f"TVM makes {output.name!r} a {made}, not a {wanted}"
            raise node.error(f"cannot be imported: {problem}")
