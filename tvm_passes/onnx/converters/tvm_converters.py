"""The few of TVM's own ONNX converters that are used.

An operator is listed only if a test compares it with a reference over its attributes, dtypes and
opsets, on constants, on empty tensors and on shapes that depend on the data.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from ..._tvm import onnx as tvm_onnx
from ..inference import sizes_of, typed
from ..node import Node, Value, as_expr, as_operand

ALLOWED = (
    *("Abs", "Add", "And", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Ceil", "Cos"),
    *("Erf", "Exp", "Floor", "Greater", "GreaterOrEqual", "LeakyRelu", "Less"),
    *("LessOrEqual", "Log", "Mul", "Neg", "Not", "Or", "Reciprocal", "Relu", "Round"),
    *("Sigmoid", "Sin", "Softsign", "Sqrt", "Sub", "Tanh", "Transpose", "Where", "Xor"),
)


def convert(
    node: Node, proto: onnx.NodeProto, expected: Mapping[str, onnx.TypeProto]
) -> list[Value]:
    inputs = (x if x is None else as_expr(x) for x in node.values)
    result = node.result(tvm_onnx.convert(node.builder, proto, inputs, node.opset))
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
