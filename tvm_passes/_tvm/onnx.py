"""Calling one converter of TVM's ONNX importer, without that importer."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

CONVERTERS = onnx_frontend._get_convert_map()


def convert(
    builder: relax.BlockBuilder,
    proto: onnx.NodeProto,
    inputs: Iterable[relax.Expr | None],
    opset: int,
) -> relax.Expr:
    formals = onnx.defs.get_schema(proto.op_type, opset).attributes
    given = {name: each.default_value for name, each in formals.items() if each.default_value.name}
    given |= {attribute.name: attribute for attribute in proto.attribute}
    attributes = onnx_frontend.ONNXGraphImporter._parse_attr(None, given.values())
    attributes["tvm_custom"] = {"name": proto.name, "num_outputs": len(proto.output)}
    converter = CONVERTERS[proto.op_type].get_converter(opset)
    return converter(builder, onnx_frontend.onnx_input(inputs), attributes, [{}, {}])
