"""Read an ONNX model, its branches and loop bodies included, into the planner's graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ..fold import graph as facts
from ..fold.affine import along
from ..fold.graph import Node, Value, same_size
from ..fold.norms import norm
from ..fold.statistics import Statistics
from ..fold.weights import Weights, layout_with, norm_weights
from .spec import (
    GEMM_OF_ANY_RANK,
    GROUP_NORM_BY_CHANNEL,
    bodies,
    epsilon_of,
    is_standard,
    is_training,
    name_of,
)
from .value_info import ValueInfo

ARITHMETIC = dict(zip(("Add", "Sub", "Mul", "Div"), facts.ARITHMETIC, strict=True))


class Lifted:
    def __init__(self, model: ir.Model, value_info: ValueInfo) -> None:
        self.value_info, self.facts = value_info, facts.Graph()
        self.sites: dict[Node, ir.Node] = {}
        self._nodes: dict[ir.Value, Node] = {}
        self._graph(model.graph)

    def _graph(self, graph: ir.Graph) -> None:
        for source in graph:
            for body in bodies(source):
                self._graph(body)
            if source.outputs and self.value_info.constant(source.outputs[0]) is None:
                self._lift(source)
        self.facts.outputs += map(self.node, graph.outputs)

    def node(self, value: ir.Value | None) -> Node:
        """The node for an operand. One that no operator computes is made on first use."""
        assert value is not None
        if value not in self._nodes:
            if self.value_info.constant(value) is None:
                node = Node(self._value(value.name or "", value), "input")
            else:
                node = Node(self._value("", value), "a constant")
            self._nodes[value] = self.facts.add(node)
        return self._nodes[value]

    def _value(self, name: str, value: ir.Value) -> Value:
        dtype = self.value_info.dtypes.get(value)
        return Value(name, self.value_info.shapes.get(value), dtype.numpy().name if dtype else "")

    def _lift(self, source: ir.Node) -> None:
        op, (first, *others), name = source.op_type, source.outputs, name_of(source)
        is_single = not any(value.uses() or value.is_graph_output() for value in others)
        is_plain = is_standard(source) and _input(source, 0) is not None
        is_plain = is_plain and (is_single or op in ("BatchNormalization", "LayerNormalization"))
        if is_plain and op in ("Identity", "Dropout") and self.setting(source, "", 2, False) == 0:
            self._nodes[first] = self.node(source.inputs[0])
            return
        reader = _READERS.get(op) if is_plain else None
        node = reader(self, source, self._value(name, first)) if reader else None
        node = node or Node(self._value(name, first), op.lower(), self.variables(source))
        self._nodes[first], self.sites[node] = self.facts.add(node), source
        for value in others:
            other = Node(self._value(name, value), op.lower(), self.variables(source))
            self._nodes[value] = self.facts.add(other)
        if not is_standard(source):
            self.facts.outputs.append(node)

    def variables(self, source: ir.Node) -> tuple[Node, ...]:
        """The first input, and any other that is not a constant."""
        inputs = [value for value in source.inputs if value is not None]
        others = (value for value in inputs[1:] if self.value_info.constant(value) is None)
        return tuple(map(self.node, (*inputs[:1], *others)))

    def constant(self, source: ir.Node, i: int) -> np.ndarray | None:
        return self.value_info.constant(_input(source, i))

    def setting(self, source: ir.Node, name: str, i: int, default: Any = None) -> Any:
        """What newer opsets take as input `i`, and older ones as an attribute. None if unknown."""
        return self.constant(source, i) if _input(source, i) else _attribute(source, name, default)


def _input(source: ir.Node, i: int) -> ir.Value | None:
    return source.inputs[i] if i < len(source.inputs) else None


def _attribute(source: ir.Node, name: str, default: Any = None) -> Any:
    return source.attributes[name].value if name in source.attributes else default


def _batch_norm(lifted: Lifted, source: ir.Node, value: Value) -> Node:
    inputs, epsilon = lifted.variables(source), epsilon_of(source)
    return facts.BatchNorm(
        Value(value.name, inputs[0].value.shape, inputs[0].value.dtype or value.dtype),
        "BatchNorm",
        inputs,
        axis=1,
        epsilon=epsilon,
        statistics=Statistics.of([lifted.constant(source, i) for i in range(1, 5)], epsilon),
        training=is_training(source, lifted.value_info.opset),
    )


def _is_padded(source: ir.Node, x: Node, kernel: tuple[int, ...]) -> bool:
    if not (mode := _attribute(source, "auto_pad", "")).startswith("SAME"):
        return mode != "VALID" and any(_attribute(source, "pads", ()))
    ones = (1,) * len(kernel)
    strides, dilations = (_attribute(source, name) or ones for name in ("strides", "dilations"))
    sizes = (x.value.shape or ())[2:] or (None,) * len(kernel)
    return any(
        (k - 1) * dilation > ((n - 1) % stride if isinstance(n, int) else 0)
        for k, stride, dilation, n in zip(kernel, strides, dilations, sizes, strict=False)
    )


def _linear(
    lifted: Lifted, source: ir.Node, value: Value, kind: str, weights: Weights | None, padded: bool
) -> Node | None:
    inputs, biased = lifted.variables(source), _input(source, 2) is not None
    if weights:
        if weights.kernel.dtype.name not in facts.FLOATS or not weights.kernel.size:
            return None
        value = Value(value.name, value.shape, value.dtype or weights.kernel.dtype.name)
    weights = weights if len(inputs) == 1 else None
    makers = (x.producer() for x in source.inputs[1:] if x is not None)
    quantized = any(maker and maker.op_type == "DequantizeLinear" for maker in makers)
    return facts.Linear(
        value, kind, inputs, weights=weights, quantized=quantized, biased=biased, padded=padded
    )


def _conv(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    kernel, bias, weights = lifted.constant(source, 1), lifted.constant(source, 2), None
    padded = transposed = source.op_type == "ConvTranspose"
    if kernel is not None:
        groups, rank = _attribute(source, "group", 1), kernel.ndim
        if rank < 3 or groups < 1 or len(kernel) % groups:
            return None
        if bias is not None:
            if bias.shape != (kernel.shape[1] * groups if transposed else len(kernel),):
                return None
            bias = bias.reshape(along(1, rank))
        order, layout = ("IO" if transposed else "OI").ljust(rank, "K"), layout_with(1, rank)
        weights = Weights(kernel, bias, order, layout, layout, groups, transposed)
        padded = padded or _is_padded(source, lifted.node(source.inputs[0]), kernel.shape[2:])
    return _linear(lifted, source, value, "transposed " * transposed + "conv", weights, padded)


def _dense(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    kernel, bias, weights = lifted.constant(source, 1), lifted.constant(source, 2), None
    rank = 2 if source.op_type == "Gemm" else len(value.shape or ())
    if lifted.value_info.opset >= GEMM_OF_ANY_RANK and len(value.shape or ()) != rank:
        return None
    if not rank or not (w := _input(source, 1)) or len(lifted.value_info.shapes.get(w, ())) != 2:
        return None
    if kernel is not None:
        data = layout_with(0 if _attribute(source, "transA") else -1, rank)
        order = "OI" if _attribute(source, "transB") else "IO"
        channels = kernel.shape[order.index("O")]
        if bias is not None and bias.shape[-1:] not in ((), (1,), (channels,)):
            return None
        factors = _attribute(source, "alpha", 1), _attribute(source, "beta", 1)
        weights = Weights(kernel, bias, order, data, layout_with(-1, rank), factors=factors)
    return _linear(lifted, source, value, "dense layer", weights, False)


def _instance_norm(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    if len(value.shape or ()) < 3:
        return None
    parts = lifted.constant(source, 1), lifted.constant(source, 2)
    weights = norm_weights(*parts, 1, len(value.shape or ()))
    return _linear(lifted, source, value, "instance norm", weights, False)


def _gamma_and_beta(lifted: Lifted, source: ir.Node) -> list[np.ndarray | None]:
    return [lifted.constant(source, i) for i in ((1, 2) if _input(source, 2) else (1,))]


def _layer_norm(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    """Gamma and beta broadcast to the input, whichever axes are normalized."""
    parts = _gamma_and_beta(lifted, source)
    kind = "RMS norm" if source.op_type == "RMSNormalization" else "layer norm"
    rank = 0 if parts[0] is None else parts[0].ndim
    return norm(value, kind, lifted.variables(source), parts, range(-rank, 0))


def _group_norm(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    parts, inputs = _gamma_and_beta(lifted, source), lifted.variables(source)
    if len(shape := value.shape or ()) < 2:
        return None
    is_by_group = lifted.value_info.opset < GROUP_NORM_BY_CHANNEL
    count: Any = _attribute(source, "num_groups", 0) if is_by_group else shape[1]
    if isinstance(count, int) and any(x is not None and x.shape != (count,) for x in parts):
        return None
    if not is_by_group:
        return norm(value, "group norm", inputs, parts, [1])
    if not isinstance(channels := shape[1], int) or count < 1 or channels % count:
        return None
    parts = [None if x is None else x.repeat(channels // count) for x in parts]
    node = norm(value, "group norm", inputs, parts, [1])
    # One value for each group cannot absorb one for each channel.
    return node and replace(node, weights=None)


def _arithmetic(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    if len(source.inputs) != 2 or None in source.inputs:
        return None
    constant = lifted.value_info.constant
    operands = [lifted.node(x) if (array := constant(x)) is None else array for x in source.inputs]
    return facts.arithmetic(value, ARITHMETIC.get(source.op_type, "add"), operands)


def _pool(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    x, kernel = lifted.node(source.inputs[0]), tuple(_attribute(source, "kernel_shape", ()))
    if (rank := len(value.shape or (0, 0, *kernel))) < 3:
        return None
    counts_pads = bool(_attribute(source, "count_include_pad")) and _is_padded(source, x, kernel)
    return facts.pool(value, x, range(2, rank), "Max" in source.op_type, counts_pads)


def _reduction(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    if (axes := lifted.setting(source, "axes", 1)) is None or not np.size(axes):
        return None
    is_max, keepdims = source.op_type == "ReduceMax", _attribute(source, "keepdims", 1)
    x = lifted.node(source.inputs[0])
    return lifted.facts.reduction(value, x, np.ravel(axes).tolist(), is_max, keepdims)


def _resize(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    x = lifted.node(source.inputs[0])
    if not (shape := x.value.shape):
        return None
    axes = [axis % len(shape) for axis in _attribute(source, "axes") or range(len(shape))]
    scales = lifted.setting(source, "scales", 1 if lifted.value_info.opset < 11 else 2, ())
    sizes = lifted.value_info.sizes(_input(source, 3))
    if scales is not None and np.size(scales) == len(axes):
        axes = [axis for axis, scale in zip(axes, np.ravel(scales), strict=True) if scale != 1]
    elif _attribute(source, "keep_aspect_ratio_policy", "stretch") == "stretch":
        if not sizes and _input(source, 3) and value.shape:
            sizes = tuple(value.shape[axis] for axis in axes)
        if sizes and len(sizes) == len(axes):
            axes = [a for a, n in zip(axes, sizes, strict=True) if not same_size(n, shape[a])]
    return facts.resize(value, x, axes, _attribute(source, "coordinate_transformation_mode", ""))


def _pad(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    x = lifted.node(source.inputs[0])
    pads, fill = lifted.setting(source, "pads", 1), lifted.setting(source, "value", 2, 0)
    rank = len(x.value.shape) if x.value.shape else np.size(pads) // 2
    axes = lifted.setting(source, "axes", 3, range(rank))
    if pads is None or fill is None or axes is None or np.size(pads) != 2 * np.size(axes):
        return None
    if not all(-rank <= axis < rank for axis in axes) or (_input(source, 3) and not x.value.shape):
        return None
    widths = np.zeros((2, rank), np.int64)
    widths[:, axes] = np.reshape(pads, (2, -1))
    is_constant = _attribute(source, "mode", "constant") == "constant"
    before, after = widths.tolist()
    return facts.pad(value, x, before, after, float(np.sum(fill)) if is_constant else None)


def _concat(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    if not value.shape or (axis := _attribute(source, "axis")) is None:
        return None
    inputs = tuple(map(lifted.node, source.inputs))
    return facts.Concat(value, "concat", inputs, axis=axis % len(value.shape))


def _slice(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    x, *unknown = lifted.variables(source)
    steps = lifted.setting(source, "steps", 4, ())
    return None if unknown else facts.sliced(value, x, np.ravel(steps).tolist())


def _gather(lifted: Lifted, source: ir.Node, value: Value) -> Node | None:
    if (indices := lifted.constant(source, 1)) is None:
        return None
    x = lifted.node(source.inputs[0])
    return lifted.facts.gather(value, x, _attribute(source, "axis", 0), indices)


def _reshape(lifted: Lifted, source: ir.Node, value: Value) -> Node:
    return facts.Reshape(value, "reshape", (lifted.node(source.inputs[0]),))


def _transpose(lifted: Lifted, source: ir.Node, value: Value) -> Node:
    return facts.transpose(value, lifted.node(source.inputs[0]), _attribute(source, "perm"))


_READERS: dict[str, Callable[[Lifted, ir.Node, Value], Node | None]] = {
    **dict.fromkeys((*ARITHMETIC, "Sum"), _arithmetic),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"), _pool),
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("Gemm", "MatMul"), _dense),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("ReduceMax", "ReduceMean"), _reduction),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("Shape", "Size"), lambda lifted, source, value: Node(value, "shape")),
    "BatchNormalization": _batch_norm,
    "Concat": _concat,
    "Gather": _gather,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "Pad": _pad,
    "Slice": _slice,
    "Transpose": _transpose,
}
"""A reader returns None for a node that it does not understand."""
