"""What can be refused from an ONNX model's nodes alone, before any shape is known."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from ..errors import Error, reported_as
from .converters import CONVERTERS, tvm_converters
from .spec import (
    bodies,
    described,
    has_definition,
    is_deterministic,
    is_standard,
    kind_of,
    name_of,
    needed,
    opset_for,
    opset_of,
    to_proto,
)


def check_operators(model: ir.Model) -> None:
    """Names at once every operator that is missing, or else the first node that is malformed."""
    nodes = list(_nodes(model.graph))
    missing: dict[str, list[str]] = {}
    for node in _unimportable(model, nodes):
        missing.setdefault(kind_of(node), []).append(name_of(node))
    if missing:
        listed = (f"{kind} ({', '.join(map(repr, names))})" for kind, names in missing.items())
        raise Error(f"the model has operators that cannot be imported: {'; '.join(listed)}")
    context = _context(model)
    for node in nodes:
        _check_node(node, opset_of(model), context)


def faults(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Every node for which `check_operators` would refuse the model, with the reason."""
    nodes, context = list(_nodes(model.graph)), _context(model)
    missing = set(_unimportable(model, nodes))
    for node in nodes:
        if node in missing:
            yield node, "cannot be imported: there is no converter for this operator"
            continue
        try:
            _check_node(node, opset_of(model), context)
        except Error as error:
            yield node, str(error)


def _context(model: ir.Model) -> onnx.checker.C.CheckerContext:
    context = onnx.checker.C.CheckerContext()
    with reported_as("cannot read the model's versions"):
        context.ir_version, context.opset_imports = model.ir_version, {"": opset_of(model)}
    if opset_of(model) > (newest := onnx.defs.onnx_opset_version()):
        raise Error(f"the model has opset {opset_of(model)}, and onnx knows {newest}: upgrade onnx")
    return context


def _check_node(node: ir.Node, opset: int, context: onnx.checker.C.CheckerContext) -> None:
    context.opset_imports = {"": (opset := opset_for(node, opset))}
    with reported_as(f"cannot import {described(node)}"):
        if node.op_type == "GroupNormalization":
            pass  # The checker refuses its first version, which is deprecated.
        elif node.op_type != "If":
            onnx.checker.check_node(to_proto(node), context)
        elif [len(body.outputs) for body in bodies(node)] != [len(node.outputs)] * 2:
            raise ValueError("it needs two branches, each with as many outputs as it has")
        _check_inputs(node, opset)


def _check_inputs(node: ir.Node, opset: int) -> None:
    """ONNX's checker accepts an omitted variadic input, on which TVM crashes."""
    formals = onnx.defs.get_schema(node.op_type, opset).inputs
    for i, value in enumerate(node.inputs):
        option = formals[min(i, len(formals) - 1)].option
        if value is None and option != onnx.defs.OpSchema.FormalParameterOption.Optional:
            raise ValueError(f"its input {i} has no name")


def _nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in needed(graph):
        for body in bodies(node):
            yield from _nodes(body)
        yield node


def _unimportable(model: ir.Model, nodes: list[ir.Node]) -> Iterator[ir.Node]:
    """Those that can be neither converted nor folded away."""
    variable = {v for graph in model.graphs() for v in graph.inputs if v.const_value is None}
    converted = {*CONVERTERS, *tvm_converters.ALLOWED, "If"}
    for node in nodes:
        standard = is_standard(node)
        if standard and node.op_type in ("Shape", "Size"):
            continue
        read = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        if is_deterministic(node) and variable.isdisjoint(read):
            continue
        variable.update(node.outputs)
        if not (standard and node.op_type in converted) and not has_definition(node):
            yield node
