"""Multiply each channel of a tensor by a gain above 0, so that one step suits them all.

The layers that read the tensor divide by the gains again, in their weights. The multiply is moved
back, through operators that commute with it, into the weights that made the tensor. Where it cannot
be, as after a hard-swish, it stays as a `Mul`. Either way the model computes what it did.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ..onnx.editor import Editor
from ..onnx.spec import is_standard
from .layers import Layer
from .prepare import Prepared

_PROPORTIONAL = ("Identity", "LeakyRelu", "PRelu", "Relu")
"""`f(gain * x) = gain * f(x)`, element by element."""
_NORMS = ("BatchNormalization", "InstanceNormalization")


def maker_of(x: ir.Value) -> ir.Node | None:
    """The node that makes `x`, if nothing but its one reader would see a change to it."""
    node = x.producer()
    is_private = len(x.uses()) == 1 and not x.is_graph_output()
    return node if node and is_private and is_standard(node) and len(node.outputs) == 1 else None


def picks_within_planes(node: ir.Node, prepared: Prepared) -> bool:
    """Whether each result is 0, or is an element of the same channel of its first input."""
    attributes, count = node.attributes, len(node.inputs)
    given = [prepared.constant(x) if x else np.zeros(0) for x in node.inputs[1:]]
    if not is_standard(node) or "axes" in attributes or any(x is None for x in given):
        return False
    arrays = [x for x in given if x is not None]
    if node.op_type == "Pad" and count <= 3:
        return not arrays[0].reshape(2, -1)[:, :2].any() and not any(x.any() for x in arrays[1:])
    if node.op_type == "Resize" and attributes.get_string("mode", "nearest") == "nearest":
        crops = attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        channels = [prepared.shape(x)[1:2] for x in (node.inputs[0], node.outputs[0])]
        return not crops and channels[0] == channels[1] != () and (arrays[1][:2] == 1).all().item()
    return node.op_type == "MaxPool"


def upper_bound(x: ir.Value | None, prepared: Prepared) -> float:
    """The top of a clip from 0, such as ReLU6, that makes `x`."""
    node = x and x.producer()
    while node and picks_within_planes(node, prepared):
        node = node.inputs[0] and node.inputs[0].producer()
    if not node or node.op_type != "Clip" or not is_standard(node) or len(node.inputs) < 3:
        return math.inf
    low, high = map(prepared.constant, node.inputs[1:])
    if low is None or high is None or not low.item() == 0 < high.item():
        return math.inf
    return float(high.item())


class Equaliser:
    """Edits a copy of the prepared model. Gains are arrays that broadcast to their tensor."""

    def __init__(self, editor: Editor, prepared: Prepared) -> None:
        self.editor, self.prepared = editor, prepared
        self.absorbed: dict[Layer, np.ndarray] = {}
        """The gains that a layer's new weights and bias are to include."""
        self._layers = {layer.output: layer for layer in prepared.layers}

    def multiply(self, x: ir.Value, gains: np.ndarray, before: ir.Node) -> ir.Value:
        name = self.editor.fresh(f"{x.name}.gains")
        factors = self.editor.constant(gains.astype(np.float32), name)
        return self.editor.insert_before(before, "Mul", f"{x.name}.equalise", x, factors).outputs[0]

    def scale_input(self, reader: ir.Node, i: int, gains: np.ndarray, top: float) -> None:
        """All values from `top` up are alike to the reader, which saturates there."""
        pending = [(reader, i, gains, top)]
        while pending:
            reader, i, gains, top = pending.pop()
            x = reader.inputs[i]
            assert x is not None
            if (gains == 1).all():
                continue
            if (node := maker_of(x)) and self._absorbs(node, gains):
                continue
            if node and (moves := self._through(node, gains, top)):
                pending += ((node, *move) for move in moves)
            else:
                reader.replace_input_with(i, self.multiply(x, gains, reader))

    def _is_on_channels(self, y: ir.Value, gains: np.ndarray) -> bool:
        shape = self.prepared.shape(y)
        return len(shape) == gains.ndim + 1 and shape[1] == len(gains)

    def _absorbs(self, node: ir.Node, gains: np.ndarray) -> bool:
        y = node.outputs[0]
        if layer := self._layers.get(y.name or ""):
            if fits := gains.shape == (len(layer.bias), *[1] * len(layer.kernel)):
                self.absorbed[layer] = gains.ravel()
            return fits
        constants = {
            i: c for i, x in enumerate(node.inputs) if (c := self._constant(x)) is not None
        }
        if node.op_type in _NORMS and {1, 2} <= constants.keys() and self._is_on_channels(y, gains):
            scaled = {i: constants[i] * gains.ravel() for i in (1, 2)}
        elif node.op_type == "Mul" and len(constants) == 1:
            scaled = {i: c * gains for i, c in constants.items()}
        else:
            return False
        if any(constants[i].dtype != np.float32 for i in scaled):
            return False
        for i, values in scaled.items():
            name = self.editor.fresh(f"{node.name}.equalised")
            node.replace_input_with(i, self.editor.constant(values.astype(np.float32), name))
        return True

    def _constant(self, x: ir.Value | None) -> np.ndarray | None:
        return (
            x.const_value.numpy() if x and x.const_value is not None else self.prepared.constant(x)
        )

    def _through(
        self, node: ir.Node, gains: np.ndarray, top: float
    ) -> list[tuple[int, np.ndarray, float]]:
        """The inputs to multiply in place of the node's output, if any will do."""
        op, y, prepared = node.op_type, node.outputs[0], self.prepared
        if y.name in self._layers:  # Its bias is about to be replaced.
            return []
        if op in _PROPORTIONAL:
            return [(0, gains, math.inf)]
        if op in ("Add", "Sub"):
            # An operand that is broadcast along the channels would change its shape.
            shapes = [shape for x in node.inputs if (shape := prepared.shape(x))]
            is_whole = all(shape[-gains.ndim :][0] == len(gains) for shape in shapes)
            return [(i, gains, math.inf) for i in range(2) if is_whole]
        # With gains of 1 or more, what reached the clip's top before still saturates.
        if op == "Clip" and top <= upper_bound(y, prepared) < math.inf:
            return [(0, gains, math.inf)]
        if not self._is_on_channels(y, gains):
            return []
        if picks_within_planes(node, prepared):
            return [(0, gains, top)]
        if op == "AveragePool":
            return [(0, gains, math.inf)]
        sizes = [n for x in node.inputs for n in prepared.shape(x)[1:2] if isinstance(n, int)]
        axis = node.attributes.get_int("axis", 0) % (gains.ndim + 1)
        if op == "Concat" and axis == 1 and len(sizes) == len(node.inputs):
            parts = np.split(gains, np.cumsum(sizes)[:-1])
            return [(i, part, top) for i, part in enumerate(parts)]
        return []
