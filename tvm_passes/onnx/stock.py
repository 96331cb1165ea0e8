"""TVM's own converters, for every other operator, behind checks for the ways they go wrong."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from ..relax.values import dtype, static_shape
from .node import Node, Value, as_expr

CONVERTERS = onnx_frontend._get_convert_map()

_WRONG: dict[str, tuple[Callable[[Node], object], str]] = {
    "Dropout": (lambda n: n.constant(2, "training_mode"), "in training mode"),
    "IsInf": (
        lambda n: not (n.attribute("detect_negative", 1) and n.attribute("detect_positive", 1)),
        "for one sign only",
    ),
    "NonMaxSuppression": (lambda n: True, "when it selects fewer boxes than it may"),
    "RoiAlign": (lambda n: n.attribute("mode") == "max", "in max mode"),
    "SpaceToDepth": (lambda n: n.attribute("mode") == "CRD", "in CRD mode"),
}
"""Where TVM gives wrong values without complaint, as ONNX's own node tests show."""
_SMALL = 64
"""Constants up to this size may be shapes or axes, which shape inference needs to see."""


def convert(node: Node, proto: onnx.NodeProto) -> list[Value]:
    kind = proto.op_type
    if kind not in CONVERTERS:
        raise node.error("cannot be imported")
    if kind in _WRONG and _WRONG[kind][0](node):
        raise node.error(f"cannot be imported: TVM computes it wrongly {_WRONG[kind][1]}")
    attributes = onnx_frontend.ONNXGraphImporter._parse_attr(None, proto.attribute)
    attributes["tvm_custom"] = {"name": proto.name, "num_outputs": len(proto.output)}
    inputs = onnx_frontend.onnx_input(None if v is None else as_expr(v) for v in node.values)
    result = CONVERTERS[kind].get_converter(node.opset)(node.builder, inputs, attributes, [{}, {}])
    if "Sequence" in kind or "Optional" in kind:
        return [node.builder.normalize(result)]
    results = node.unpacked(result)
    _check_types(node, proto, results)
    return results


def _check_types(node: Node, proto: onnx.NodeProto, results: list[Value]) -> None:
    """A converter that ignores an attribute or an older opset often shows it in a shape."""
    pairs = zip(proto.input, node.values, strict=True)
    given: dict[str, Value] = {name: value for name, value in pairs if value is not None}
    types = {name: ty for name, value in given.items() if (ty := _onnx_type(value)) is not None}
    if len(types) < len(given):
        return
    data = {
        name: onnx.numpy_helper.from_array(value, name)
        for name, value in given.items()
        if isinstance(value, np.ndarray) and value.size <= _SMALL
    }
    schema = onnx.defs.get_schema(proto.op_type, node.opset)
    opsets = [onnx.helper.make_opsetid("", node.opset)]
    expected = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets)
    for output, result in zip(node.source.outputs, results, strict=False):
        have, want = _onnx_type(result), expected.get(output.name or "")
        is_read = output.uses() or output.is_graph_output()
        if not is_read or have is None or want is None or not want.tensor_type.HasField("shape"):
            continue
        made, wanted = map(onnx.helper.printable_type, (have, want))
        if made != wanted and all(n.HasField("dim_value") for n in want.tensor_type.shape.dim):
            problem = f"TVM makes {output.name!r} a {made}, not a {wanted}"
            raise node.error(f"cannot be imported: {problem}")


def _onnx_type(value: Value) -> onnx.TypeProto | None:
    if isinstance(value, np.ndarray):
        kind, sizes = value.dtype, value.shape
    elif isinstance(value, relax.Expr) and (known := static_shape(value.ty)) is not None:
        kind, sizes = np.dtype(dtype(value)), known
    else:
        return None
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(kind), sizes)
