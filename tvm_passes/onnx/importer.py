"""ONNX to Relax, one node at a time, for fixed input shapes.

Relax infers each shape as the node is added. So `Shape` is a constant, the arithmetic on it is
folded as it comes, and no separate round of shape inference is needed.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend as stock

from ..errors import Error, reported_as
from ..relax.values import static_shape
from ..signature import Signature
from .converters import CONVERTERS
from .node import Node, Value, as_expr, name_of

_STOCK = stock._get_convert_map()
_DEFAULT_DOMAIN = ("", "ai.onnx")
_OLDEST_OPSET = 7


def _opset(model: ir.Model) -> int:
    opset = max((model.opset_imports.get(domain, 0) for domain in _DEFAULT_DOMAIN))
    if opset < _OLDEST_OPSET:
        raise Error(f"the model has opset {opset}; the oldest that is read is {_OLDEST_OPSET}")
    return opset


def check_operators(model: ir.Model) -> None:
    """Name at once every operator that can be neither converted nor folded away."""
    _opset(model)
    variable = {value for value in model.graph.inputs if value.const_value is None}
    missing: dict[str, list[str]] = {}
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        standard = node.domain in _DEFAULT_DOMAIN
        has_body = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if standard and node.op_type in ("Shape", "Size"):
            continue
        foldable = standard and onnx.defs.has(node.op_type) and not _is_random(node)
        if foldable and not has_body and variable.isdisjoint(node.inputs):
            continue
        variable.update(node.outputs)
        if not standard or node.op_type not in (*CONVERTERS, *_STOCK, "If"):
            kind = node.op_type if standard else f"{node.domain}.{node.op_type}"
            missing.setdefault(kind, []).append(name_of(node))
    if missing:
        listed = (f"{kind} ({', '.join(map(repr, names))})" for kind, names in missing.items())
        raise Error(f"the model has operators that cannot be imported: {'; '.join(listed)}")


def _is_random(node: ir.Node) -> bool:
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def to_relax(model: ir.Model, signature: Signature) -> tvm.IRModule:
    importer = _Importer(model)
    params = [relax.Var(p.name, relax.TensorType(p.shape, p.dtype)) for p in signature.inputs]
    inputs = (value for value in model.graph.inputs if value.const_value is None)
    importer.values.update(zip(inputs, params, strict=True))
    with reported_as("cannot import the model"), importer.builder.function("main", params):
        importer.builder.emit_func_output(_packed(importer.graph(model.graph)))
    return importer.builder.get()


def _packed(values: Sequence[Value]) -> relax.Expr:
    return as_expr(values[0]) if len(values) == 1 else relax.Tuple([*map(as_expr, values)])


class _Importer:
    def __init__(self, model: ir.Model) -> None:
        self.opset = _opset(model)
        self.builder = relax.BlockBuilder()
        self.values: dict[ir.Value, Value] = {}
        self.checks = onnx.checker.C.CheckerContext()
        self.checks.ir_version = model.ir_version
        self.checks.opset_imports = {"": self.opset}

    def value(self, value: ir.Value) -> Value:
        if value not in self.values:
            if value.const_value is None:
                raise Error(f"nothing in the model defines the value {value.name!r}")
            self.values[value] = value.const_value.numpy()
        return self.values[value]

    def graph(self, graph: ir.Graph) -> list[Value]:
        for source in graph:
            inputs = [None if value is None else self.value(value) for value in source.inputs]
            node = Node(source, inputs, self.opset, self.builder)
            with reported_as(f"cannot import {node}"):
                self.values.update(zip(source.outputs, self.convert(node), strict=False))
        return [self.value(value) for value in graph.outputs]

    def convert(self, node: Node) -> Sequence[Value]:
        op = node.source.op_type
        if op == "If":
            return self.branch(node)
        proto = ir.to_proto(node.source)
        proto.domain = ""
        onnx.checker.check_node(proto, self.checks)
        if (folded := self.fold(node, proto)) is not None:
            return folded
        if op in CONVERTERS:
            result = CONVERTERS[op](node)
        elif op in _STOCK:
            result = self.stock(node, proto)
        else:
            raise node.error("cannot be imported")
        if len(node.source.outputs) == 1 and not isinstance(result, list):
            return [result if isinstance(result, relax.Var) else node.emit(result)]
        return result if isinstance(result, list) else self.unpacked(node, result)

    def unpacked(self, node: Node, result: relax.Expr) -> list[Value]:
        var = node.emit(result)
        if not isinstance(var.ty, tvm.ir.TupleType):
            return [var]
        return [node.emit(relax.TupleGetItem(var, i)) for i in range(len(var.ty.fields))]

    def fold(self, node: Node, proto: onnx.NodeProto) -> list[Value] | None:
        """The node's results, if they are known now."""
        values = node.values
        if proto.op_type in ("Shape", "Size") and isinstance(values[0], relax.Expr):
            sizes = static_shape(values[0].ty)
            values = values if sizes is None else [np.broadcast_to(False, sizes)]
        if any(isinstance(value, relax.Expr) for value in values) or _is_random(node.source):
            return None
        feeds = {name: v for name, v in zip(proto.input, values, strict=False) if v is not None}
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(proto, opsets={"": self.opset}).run(None, feeds)
        if any(isinstance(result, list) for result in results):
            return None
        return [np.asarray(result) for result in results]

    def stock(self, node: Node, proto: onnx.NodeProto) -> relax.Expr | list[Value]:
        attributes = stock.ONNXGraphImporter._parse_attr(None, proto.attribute)
        attributes["tvm_custom"] = {"name": proto.name, "num_outputs": len(proto.output)}
        inputs = stock.onnx_input(None if v is None else as_expr(v) for v in node.values)
        convert = _STOCK[proto.op_type].get_converter(self.opset)
        result = self.builder.normalize(convert(self.builder, inputs, attributes, [{}, {}]))
        is_sequence = "Sequence" in proto.op_type or "Optional" in proto.op_type
        if is_sequence:
            return [result]
        return self.unpacked(node, result) if isinstance(result.ty, tvm.ir.TupleType) else result

    def branch(self, node: Node) -> Sequence[Value]:
        condition, graphs = node.values[0], map(node.attribute, ("then_branch", "else_branch"))
        if isinstance(condition, np.ndarray):
            return self.graph(list(graphs)[0 if condition.item() else 1])
        flag = self.builder.emit(relax.op.reshape(condition, ()))
        return self.unpacked(node, relax.If(flag, *map(self.body, graphs)))

    def body(self, graph: ir.Graph) -> relax.SeqExpr:
        self.builder._begin_binding_block()
        try:
            result = self.builder.emit(_packed(self.graph(graph)))
        finally:
            block = self.builder._end_block()
        return relax.SeqExpr([block], result)
