"""ONNX to Relax, one node at a time, for fixed input shapes.

Relax infers each shape as the node is added. So `Shape` is a constant, the arithmetic on it is
folded as it comes, and no separate round of shape inference is needed.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
import tvm
from onnx import helper, inliner
from tvm import relax

from .. import limits
from .._tvm import tir
from .._tvm.relax import sequence
from ..collector import collector_paused
from ..errors import Error, reported_as
from ..kernels.tir.open_sizes import BOUNDS, OpenSizes
from ..relax.canonical.float16 import widen_float16
from ..relax.names import name_values
from ..relax.values import static_shape
from ..signature import Signature
from .constants import Evaluator
from .converters import CONVERTERS, EXPLAINING, quantization, tvm_converters
from .converters.dynamic import broadcast_inputs
from .inference import Operand, empty_of, infer, typed
from .node import Node, Value, as_expr, as_operand, is_same, unless
from .size_formulas import followed
from .spec import BROADCASTING, has_definition, name_of, needed, opset_for, opset_of, to_proto


@collector_paused()
def to_relax(model: ir.Model, signature: Signature) -> tvm.IRModule:
    return Importer(opset_of(model)).module(model.graph, signature)


def _packed(values: Sequence[Value]) -> relax.Expr:
    return as_expr(values[0]) if len(values) == 1 else as_expr(tuple(values))


def _unpacked(node: Node, packed: Value) -> Sequence[Value]:
    """A value for each of the node's outputs."""
    result = node.result(packed)
    return result if isinstance(result, tuple) and len(node.source.outputs) > 1 else [result]


def _from_either(node: Node, result: relax.Var, yes: tvm.ir.Type, no: tvm.ir.Type) -> Value:
    """What an `If` gives, from its branches' types. A size in which they differ gets a bound."""
    if isinstance(result.ty, tvm.ir.TupleType):
        fields = enumerate(zip(yes.fields, no.fields, strict=True))
        return tuple(_from_either(node, node.builder.emit(result[i]), *tys) for i, tys in fields)
    if isinstance(result.ty.shape, relax.ShapeExpr) or result.ty.ndim < 0:
        return result
    dims = []
    for m, n in zip(yes.shape.values, no.shape.values, strict=True):
        is_fixed = isinstance(m, tir.IntImm) and is_same(m, n)
        dims.append(int(m) if is_fixed else node.open_sizes.new(max(node.most(m), node.most(n))))
    return node.matched(result, dims)


def _check_window(node: Node) -> None:
    """A kernel may write out all that its window slides over, however small its result is."""
    names = ("pads", "dilations", "strides", "kernel_shape", "output_padding", "output_shape")
    if node.source.op_type.endswith(
        ("Conv", "ConvInteger", "ConvTranspose", "Pool", "Unpool", "Col2Im")
    ):
        for name in names:
            if max(map(abs, node.attribute(name) or [0])) > limits.WINDOW:
                raise node.error(f"has {name} over the limit of {limits.WINDOW:,}")
        sizes, pads = node.dims(0), node.attribute("pads") or ()
        added = [0, 0, *map(sum, zip(pads, pads[len(pads) // 2 :], strict=False))]
        padded = (n + max(more, 0) for n, more in zip(sizes, added, strict=False))
        limits.check_shape(f"the padded input of {node}", padded)


class Importer:
    def __init__(self, opset: int) -> None:
        self.opset, self.evaluator = opset, Evaluator(opset)
        self.builder = relax.BlockBuilder()
        self.values: dict[ir.Value, Value] = {}
        self.roundings: set[relax.Var] = set()
        self.open_sizes = OpenSizes()
        self.formulas: dict[relax.Expr, np.ndarray] = {}
        self.params: list[relax.Var] = []

    @reported_as("cannot import the model")
    def module(self, graph: ir.Graph, signature: Signature) -> tvm.IRModule:
        inputs = (value for value in graph.inputs if value.const_value is None)
        for value, port in zip(inputs, signature.inputs, strict=True):
            self.params.append(
                param := relax.Var(port.name, relax.TensorType(port.shape, port.dtype))
            )
            is_empty = 0 in (shape := port.guess())
            self.values[value] = np.zeros(shape, port.dtype) if is_empty else param
        body = self.builder.normalize(self.body(graph))
        main, module = relax.Function(self.params, body), self.builder.get()
        if bounds := self.open_sizes.bounds:
            main = main.with_attr(BOUNDS, bounds)
        module["main"] = main.with_attr("global_symbol", "main")
        layers = {name_of(node) for node in ir.traversal.RecursiveGraphIterator(graph)}
        return name_values(layers)(widen_float16(self.roundings)(module))

    def value(self, value: ir.Value) -> Value:
        if value not in self.values:
            assert value.const_value is not None
            self.values[value] = value.const_value.numpy()
        return self.values[value]

    def graph(self, graph: ir.Graph) -> list[Value]:
        for source in needed(graph):
            self.add(source)
        return [self.value(value) for value in graph.outputs]

    def add(self, source: ir.Node) -> None:
        inputs = [None if value is None else self.value(value) for value in source.inputs]
        shared = self.builder, self.roundings, self.open_sizes, self.formulas
        node = Node(source, inputs, opset_for(source, self.opset), *shared)
        with reported_as(f"cannot import {node}"):
            results = [*map(node.result, self.convert(node))]
            results = followed(node, results, self.evaluator)
        for result in results:
            if isinstance(result, relax.Expr):
                limits.check_shape(f"the output of {node}", sizes := static_shape(result.ty) or ())
                if min(sizes, default=0) < 0:
                    raise node.error(f"would have an output of shape {sizes}")
        self.values.update(zip(source.outputs, results, strict=False))

    def convert(self, node: Node) -> Sequence[Value]:
        op = node.source.op_type
        if op == "If":
            return self.branch(node)
        if op == "QuantizeLinear":
            quantization.check_parameters(node, quantization.output_dtype(node))
        if op == "DequantizeLinear":
            quantization.check_parameters(node, node.dtype(0))
            is_weights = quantization.is_for_layers(node.source.outputs[0])
            if is_weights and (weights := quantization.stored_weights(node)) is not None:
                return [weights]
        if (folded := self.fold(node)) is not None:
            return folded
        proto, expected = to_proto(node.source), {}
        pairs = zip(proto.input, node.values, strict=False)
        given = {name: as_operand(value) for name, value in pairs if value is not None}
        operands = {name: x for name, x in given.items() if x is not None}
        is_typed = len(operands) == len(given)
        if is_typed:
            with suppress(*[onnx.shape_inference.InferenceError] * (op in EXPLAINING)):
                expected = infer(proto, operands, node.opset)
        if any(isinstance(x, np.ndarray) and not x.size for x in node.values[:3]):
            empties = [empty_of(expected.get(name)) for name in proto.output]
            if all(x is not None for x in empties):
                return empties
        _check_window(node)
        if op in BROADCASTING:
            broadcast_inputs(node)
        if op in CONVERTERS:
            result = CONVERTERS[op](node)
            return result if isinstance(result, list) else [result]
        if op in tvm_converters.ALLOWED and is_typed:
            return tvm_converters.convert(node, proto, expected)
        if has_definition(node.source) and is_typed:
            return self.spelled_out(node, proto, operands)
        raise node.error("cannot be imported")

    def spelled_out(
        self, node: Node, proto: onnx.NodeProto, operands: dict[str, Operand]
    ) -> list[Value]:
        """Import the simpler operators by which ONNX defines this one."""
        inputs = [helper.make_value_info(name, typed(x)) for name, x in operands.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in proto.output if name]
        model = helper.make_model(
            helper.make_graph([proto], "definition", inputs, outputs),
            opset_imports=[helper.make_opsetid("", self.opset)],
        )
        model = inliner.inline_selected_functions(model, [("", proto.op_type)], False, True)
        graph = ir.from_proto(model).graph
        if any(inner.op_type == proto.op_type for inner in graph):
            raise node.error(f"cannot be imported in opset {self.opset}")
        for inner in ir.traversal.RecursiveGraphIterator(graph):
            inner.name = name_of(node.source)
        given = dict(zip(proto.input, node.values, strict=False))
        self.values.update((value, given[value.name]) for value in graph.inputs)
        results = dict(zip(filter(None, proto.output), self.graph(graph), strict=True))
        return [*map(results.get, proto.output)]

    def fold(self, node: Node) -> list[np.ndarray] | None:
        """The node's results, if they are known now."""
        op, values = node.source.op_type, node.values
        if op in ("Shape", "Size") and node.is_static(0):
            values = [np.broadcast_to(False, node.shape(0))]
        if op == "CastLike":
            values = [values[0], np.zeros((), node.dtype(1))]
        known = [value for value in values if value is None or isinstance(value, np.ndarray)]
        if len(known) < len(values):
            return None
        try:
            return self.evaluator(node.source, known)
        except Error:
            raise
        except Exception:
            # The evaluator fails on some valid nodes, and a converter explains invalid ones better.
            if op in CONVERTERS or op in tvm_converters.ALLOWED:
                return None
            raise

    def branch(self, node: Node) -> Sequence[Value]:
        condition, graphs = node.values[0], map(node.attribute, ("then_branch", "else_branch"))
        if isinstance(condition, np.ndarray):
            return self.graph(list(graphs)[0 if condition.item() else 1])
        flag = self.builder.emit(relax.op.reshape(condition, ()))
        bodies, errors = {}, []
        for taken, graph in zip((True, False), graphs, strict=True):
            try:
                bodies[taken] = self.body(graph)
            except Error as error:
                errors.append(error)
        if not errors:
            either = node.named(relax.If(flag, *bodies.values()))
            yes, no = (body.body.ty for body in bodies.values())
            return _unpacked(node, _from_either(node, either, yes, no))
        if not bodies:
            raise errors[0]
        # A branch may be meant for other shapes. That is an error only if it is taken.
        ((taken, body),) = bodies.items()
        for binding in body.blocks[0].bindings:
            self.builder.emit_normalized(binding)
        is_other = relax.op.logical_not(flag) if taken else flag
        problem = f"took a branch that does not work with these shapes: {errors[0]}"
        return [unless(node, as_expr(y), is_other, problem) for y in _unpacked(node, body.body)]

    def body(self, graph: ir.Graph) -> relax.SeqExpr:
        return sequence(self.builder, lambda: _packed(self.graph(graph)))
