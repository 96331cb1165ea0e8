"""ONNX's own check of types and inference of shapes, for one node."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from .. import limits
from ..fold.graph import Size

_SMALL = 2 * limits.RANK
"""Constants up to this size may be shapes, pads or axes, which inference needs to see."""

Operand = np.ndarray | onnx.TypeProto


def type_of(dtype: np.dtype, shape: Sequence[Size] | None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def typed(operand: Operand) -> onnx.TypeProto:
    return type_of(operand.dtype, operand.shape) if isinstance(operand, np.ndarray) else operand


def sizes_of(ty: onnx.TypeProto) -> list[Size] | None:
    if not ty.tensor_type.HasField("shape"):
        return None
    dims = ty.tensor_type.shape.dim
    return [n.dim_value if n.HasField("dim_value") else n.dim_param or None for n in dims]


def empty_of(ty: onnx.TypeProto | None) -> np.ndarray | None:
    """The tensor of this type, if the type leaves it no elements."""
    sizes = (sizes_of(ty) if ty else None) or []
    numbers = [n for n in sizes if isinstance(n, int) and n >= 0]
    if ty is None or 0 not in numbers or numbers != sizes:
        return None
    return np.zeros(numbers, helper.tensor_dtype_to_np_dtype(ty.tensor_type.elem_type))


def infer(
    node: onnx.NodeProto, inputs: Mapping[str, Operand], opset: int
) -> dict[str, onnx.TypeProto]:
    """The outputs' types, by name. Raises if a shape is over the limits."""
    data = {
        name: onnx.numpy_helper.from_array(x, name)
        for name, x in inputs.items()
        if isinstance(x, np.ndarray) and x.size <= _SMALL
    }
    types = {name: typed(x) for name, x in inputs.items()}
    schema, opsets = onnx.defs.get_schema(node.op_type, opset), [helper.make_opsetid("", opset)]
    if schema.deprecated:
        return {}
    found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
    for name, ty in found.items():
        limits.check_shape(f"the output {name!r} of {node.op_type}", sizes_of(ty) or ())
    return found
