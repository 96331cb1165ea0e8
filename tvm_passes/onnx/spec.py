"""What the ONNX specification says of a model or a node."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..errors import Error

LAYERS = "Conv", "ConvTranspose", "Gemm", "MatMul"
_DEFAULT_DOMAIN = ("", "ai.onnx")
_OLDEST_OPSET = 7
GEMM_OF_ANY_RANK = 29
"""From this opset, the first input of a Gemm need not be a matrix."""
GROUP_NORM_BY_CHANNEL = 21
"""Before this opset, the scale and the bias of a group norm have a value for each group."""
WRITTEN_AS = "tvm_passes.written_as"
"""In the metadata of a node that we made: the type of the model's own node that it is a part of."""
_QUANTIZING_OPSET = 23
BROADCASTING = (
    *("Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater"),
    *("GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow"),
    *("PRelu", "Sub", "Sum", "Where", "Xor"),
)
"""Elementwise operators whose inputs broadcast to one another."""


def opset_of(model: ir.Model) -> int:
    opset = max(model.opset_imports.get(domain, 0) for domain in _DEFAULT_DOMAIN)
    if opset < _OLDEST_OPSET:
        raise Error(f"the model has opset {opset}; the oldest that is read is {_OLDEST_OPSET}")
    return opset


def opset_for(node: ir.Node, opset: int) -> int:
    """The model's, unless we made the node and it quantizes: an old opset could not say it."""
    is_ours = WRITTEN_AS in node.metadata_props and node.op_type.endswith("uantizeLinear")
    return _QUANTIZING_OPSET if is_ours else opset


def described(node: ir.Node) -> str:
    """As a message names it."""
    return f"{node.metadata_props.get(WRITTEN_AS, node.op_type)} {name_of(node)!r}"


def with_inner_inputs(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and those that its branches read."""
    inner = (each for body in bodies(node) for each in ir.traversal.RecursiveGraphIterator(body))
    return [x for each in (node, *inner) for x in each.inputs if x]


def is_standard(node: ir.Node) -> bool:
    return node.domain in _DEFAULT_DOMAIN


def kind_of(node: ir.Node) -> str:
    """Its type, after its domain unless that is the standard one."""
    return node.op_type if is_standard(node) else f"{node.domain}.{node.op_type}"


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def is_deterministic(node: ir.Node) -> bool:
    """Whether it is a standard operator whose results follow from its inputs alone."""
    is_random = node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")
    return is_standard(node) and onnx.defs.has(node.op_type) and not is_random and not bodies(node)


def has_definition(node: ir.Node) -> bool:
    """Whether ONNX spells the operator out in simpler ones."""
    if not is_deterministic(node):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type)
    return bool(schema.has_function or schema.has_context_dependent_function)


def needed(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that the graph's outputs depend on, in order."""
    wanted: set[ir.Value | None] = set(graph.outputs)
    nodes = []
    for node in reversed(graph):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted.update(node.inputs)
            for body in bodies(node):
                for inner in (body, *body.subgraphs()):
                    wanted.update(inner.outputs, *(n.inputs for n in inner))
    return nodes[::-1]


def to_proto(node: ir.Node) -> onnx.NodeProto:
    proto = ir.serde.serialize_node(node)
    proto.domain = ""
    return proto


def name_of(node: ir.Node) -> str:
    """A node without a name goes by that of its first output."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def epsilon_of(node: ir.Node) -> float:
    return node.attributes.get_float("epsilon", float(np.float32(1e-5)))


def is_training(batch_norm: ir.Node, opset: int) -> bool:
    """Before opset 14, asking for the running statistics is what selects training."""
    asks = opset < 14 and any(value.name for value in batch_norm.outputs[1:])
    return bool(batch_norm.attributes.get_int("training_mode", int(asks)))
