"""Folding on ONNX itself: lift, plan, and write the plan into the model."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ..collector import collector_paused
from ..errors import reported_as
from ..fold.affine import Affine
from ..fold.plan import Options, plan
from ..fold.report import Report
from ..fold.statistics import PARTS
from ..fold.weights import Weights
from .editor import Editor
from .lift import Lifted
from .spec import name_of
from .value_info import ValueInfo


@reported_as("cannot make sense of the model")
def explain(model: ir.Model, value_info: ValueInfo, options: Options) -> Report:
    return plan(Lifted(model, value_info).facts, options).report


@reported_as("cannot make sense of the model")
@collector_paused()
def rewrite_batch_norms(model: ir.Model, value_info: ValueInfo, options: Options) -> Report:
    """Changes `model` in place. A BatchNorm that is to be lowered at run time stays a BatchNorm."""
    lifted = Lifted(model, value_info)
    decided, sites, editor = plan(lifted.facts, options), lifted.sites, _Editor(model, value_info)
    adds = {
        layer: sites[step]
        for layer, step in decided.biases.items()
        if not _holds_bias(sites[layer], decided.weights[layer])
    }
    removed = decided.removed - {decided.biases[layer] for layer in adds}
    for node in reversed(lifted.facts.nodes):
        if node in removed:
            editor.remove(sites[node], keep_name=node not in decided.went_forward)
        elif affine := decided.lowered.get(node):
            editor.scale_shift(sites[node], affine, node.value.dtype)
        elif weights := decided.weights.get(node):
            editor.layer(sites[node], weights, adds.get(node))
        elif node in decided.bare:
            editor.bare_norm(sites[node])
        elif statistics := decided.statistics.get(node):
            for i, (name, part) in enumerate(zip(PARTS, statistics.parts, strict=True), 1):
                editor.set_input(sites[node], i, part, name)
    editor.remove_unused()
    return decided.report


def _holds_bias(layer: ir.Node, weights: Weights) -> bool:
    has_input = layer.op_type not in ("MatMul", "RMSNormalization")
    return layer.op_type == "Gemm" or (has_input and weights.has_vector_bias)


class _Editor(Editor):
    def __init__(self, model: ir.Model, value_info: ValueInfo) -> None:
        super().__init__(model)
        self.value_info = value_info
        self.released: list[ir.Value] = []
        """Constants that have lost a user."""

    def set_input(self, node: ir.Node, i: int, array: np.ndarray, role: str) -> None:
        """An initializer that nothing else reads is replaced under its own name."""
        node.resize_inputs(max(len(node.inputs), i + 1))
        if (old := node.inputs[i]) is not None:
            is_own = old.is_initializer() and len(old.uses()) == 1 and not old.is_graph_output()
            if is_own and self.value_info.shapes[old] == array.shape:
                old.const_value = ir.Tensor(np.ascontiguousarray(array), name=old.name)
                return
            self.released.append(old)
        node.replace_input_with(i, self.constant(array, self.fresh(f"{name_of(node)}.{role}")))

    def layer(self, node: ir.Node, weights: Weights, add: ir.Node | None) -> None:
        """Give a layer new weights. `add` is the node that adds its bias, if it cannot hold one."""
        self.set_input(node, 1, weights.kernel, "weight")
        for factor in "alpha", "beta":
            node.attributes.pop(factor, None)
        if weights.bias is None:
            return
        holds = _holds_bias(node, weights)
        is_vector = weights.has_vector_bias and (holds or node.op_type == "MatMul")
        bias = weights.bias_vector if is_vector else weights.bias
        if holds:
            self.set_input(node, 2, bias, "bias")
            return
        if add is None:
            add = self.insert(node, "Add", f"{name_of(node)}.add", None, None)
            self.hand_over(node.outputs[0], add.outputs[0])
            add.replace_input_with(0, node.outputs[0])
        self.set_input(add, 1 - add.inputs.index(self.data(add)), bias, "bias")

    def bare_norm(self, node: ir.Node) -> None:
        """Give a norm a gamma of ones and, if it has a beta, one of zeros."""
        for i, (x, fill, role) in enumerate(zip(node.inputs[1:], (1, 0), PARTS, strict=False), 1):
            if (old := self.value_info.constant(x)) is not None:
                self.set_input(node, i, np.full_like(old, fill), role)

    def data(self, node: ir.Node) -> ir.Value:
        """The data input of a BatchNorm, or of arithmetic with a constant."""
        first, second = node.inputs[:2]
        is_first = node.op_type == "BatchNormalization" or self.value_info.constant(first) is None
        (operand,) = _present([first if is_first else second])
        return operand

    def scale_shift(self, node: ir.Node, affine: Affine, dtype: str) -> None:
        x, stem, last, wide = self.data(node), name_of(node), node, affine.working_dtype(dtype)

        def then(op: str, role: str, *constants: np.ndarray, **attributes: int) -> None:
            nonlocal x, last
            name = f"{stem}.{role}"
            values = [self.constant(c.astype(wide), self.fresh(name)) for c in constants]
            last = self.insert(last, op, f"{name}_{op.lower()}", x, *values, **attributes)
            x = last.outputs[0]

        if wide != dtype:
            then("Cast", "input", to=ir.DataType.from_numpy(np.dtype(wide)).value)
        then("Mul", "scale", affine.scale)
        last.name = stem
        then("Add", "shift", affine.shift)
        if wide != dtype:
            then("Cast", "result", to=ir.DataType.from_numpy(np.dtype(dtype)).value)
        self.hand_over(node.outputs[0], x)
        self.delete(node)

    def remove(self, node: ir.Node, keep_name: bool) -> None:
        """With `keep_name`, the node's input now holds what its output held."""
        x, y = self.data(node), node.outputs[0]
        can_rename = x.producer() and x.graph is node.graph and not x.is_graph_output()
        if can_rename and (keep_name or y.is_graph_output()):
            self.hand_over(y, x)
        elif y.is_graph_output():
            self.hand_over(y, self.insert(node, "Identity", f"{name_of(node)}.copy", x).outputs[0])
        else:
            y.replace_all_uses_with(x)
        self.delete(node)

    def delete(self, node: ir.Node) -> None:
        self.released += _present(node.inputs)
        assert node.graph is not None
        node.graph.remove(node, safe=True)

    def remove_unused(self) -> None:
        """Delete the constants that are no longer read, and whatever only made them."""
        unlisted = set()
        while self.released:
            value = self.released.pop()
            if value.uses() or value.is_graph_output() or value.graph is None:
                continue
            if value.is_initializer():
                unlisted.add(value)
                assert isinstance(value.graph, ir.Graph)
                del value.graph.initializers[value.name or ""]
            elif (maker := value.producer()) and self.value_info.constant(value) is not None:
                is_read = any(other.uses() or other.is_graph_output() for other in maker.outputs)
                if not is_read:
                    self.delete(maker)
        inputs = self.model.graph.inputs
        inputs[:] = [value for value in inputs if value not in unlisted]


def _present(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None]
