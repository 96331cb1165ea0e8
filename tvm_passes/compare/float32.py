"""A float16 ONNX model as a float32 one with the same weights, to judge it by.

Another runtime's float16 is no reference: it overflows and rounds in places of its own.
"""

import onnx_ir as ir

_NARROW = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_TYPE_ATTRIBUTES = "to", "dtype", "output_dtype", "output_datatype", "precision", "stash_type"


def widen(model: ir.Model) -> set[str]:
    """Changes `model`, whose functions are inlined, and returns the narrow dtypes that it computed
    in. Weights that are only stored in one, and cast before they are used, do not count."""
    used = set()

    def note(dtype: ir.DataType, value: ir.Value, is_stored: bool) -> None:
        is_cast = all(node.op_type in ("Cast", "CastLike") and not i for node, i in value.uses())
        if not (is_stored and is_cast):
            used.add(dtype.numpy().name)

    def wide(tensor: ir.TensorProtocol, value: ir.Value) -> ir.TensorProtocol:
        note(tensor.dtype, value, is_stored=True)
        return ir.Tensor(tensor.numpy().astype("float32"), name=tensor.name)

    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype in _NARROW:
                value.const_value, value.dtype = wide(value.const_value, value), ir.DataType.FLOAT
        for value in graph.inputs:
            if value.dtype in _NARROW:
                note(value.dtype, value, is_stored=False)
        for node in graph:
            for name, attribute in node.attributes.items():
                if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _NARROW:
                    tensor = wide(attribute.value, node.outputs[0])
                    node.attributes[name] = ir.AttrTensor(name, tensor)
                elif name in _TYPE_ATTRIBUTES and attribute.value in _NARROW:
                    note(ir.DataType(attribute.value), node.outputs[0], is_stored=False)
                    node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if value.dtype in _NARROW:
                value.dtype = ir.DataType.FLOAT
    return used
