"""Write a copy of the float model in QDQ form, with the given layers in int8.

Only what int8 layers read is rounded. So a layer's result goes through its residual add and its
activation in floats, inside one kernel, and is rounded once.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ..onnx.editor import Editor
from ..onnx.spec import is_standard
from .calibrate import Calibration
from .equalise import Equaliser, maker_of, picks_within_planes
from .layers import Layer, Site, is_layer
from .prepare import Prepared
from .ranges import TOP


@dataclass(frozen=True)
class Written:
    model: ir.Model
    gains: dict[Layer, np.ndarray]
    """For a layer whose output channels were multiplied, by what."""


def write(prepared: Prepared, calibration: Calibration, int8: Collection[Layer]) -> Written:
    writer = _Writer(prepared, calibration)
    # The judged tensors must keep their values, as outputs do.
    outputs = writer.model.graph.outputs
    outputs.extend(y for x in writer.nodes.values() for y in x.outputs if y.name in prepared.judged)
    roundings = {
        site: writer.round(site, chosen, is_all=len(chosen) == len(layers))
        for site, layers in prepared.readers().items()
        if (chosen := [layer for layer in layers if layer in int8])
    }
    for site, quantize in roundings.items():
        writer.equalise(site, quantize)
    for quantize in roundings.values():
        writer.round_earlier(quantize)
    gains = writer.equaliser.absorbed
    for layer in prepared.layers:
        if layer in int8:
            writer.int8_layer(layer, gains.get(layer, np.ones(1)))
        elif layer in gains:
            writer.float_layer(layer, gains[layer])
    del outputs[len(prepared.signature.outputs) :]
    RemoveUnusedNodesPass()(writer.model)
    return Written(writer.model, gains)


def _other_uses(x: ir.Value, layers: Sequence[ir.Node]) -> list[tuple[ir.Node, int]]:
    """Those that are to read the bytes too, so that the floats need never be stored. There are
    none if the floats are there anyway: for the caller, a branch or another layer."""
    uses = [(node, i) for node, i in x.uses() if node not in layers or i]
    is_needed = any(
        node.graph is not x.graph or is_layer(node) or node.op_type == "QuantizeLinear"
        for node, _ in uses
    )
    return [] if is_needed or x.is_graph_input() or x.is_graph_output() else uses


class _Writer(Editor):
    def __init__(self, prepared: Prepared, calibration: Calibration) -> None:
        super().__init__(prepared.model.clone())
        self.prepared, self.calibration = prepared, calibration
        self.equaliser = Equaliser(self, prepared)
        self.nodes = {node.name: node for node in self.model.graph}
        self.gains: dict[Site, np.ndarray] = {}

    def named(self, values: np.ndarray | np.generic, stem: str) -> ir.Value:
        return self.constant(np.asarray(values), self.fresh(stem))

    def rounded(
        self, x: ir.Value, parameters: Sequence[ir.Value | None], before: ir.Node
    ) -> ir.Value:
        q = self.insert_before(before, "QuantizeLinear", f"{x.name}.quantize", x, *parameters)
        stem = f"{x.name}.dequantize"
        return self.insert_before(
            before, "DequantizeLinear", stem, *q.outputs, *parameters
        ).outputs[0]

    def round(self, site: Site, layers: Sequence[Layer], is_all: bool) -> ir.Node:
        """`is_all` if `layers` are all that read the site. Returns the QuantizeLinear, whose input
        has yet to be multiplied by the gains."""
        encoding, nodes = self.calibration.encodings[site], [self.nodes[x.name] for x in layers]
        x = nodes[0].inputs[0]
        assert x is not None
        self.gains[site] = gains = layers[0].per_channel(encoding.gains)
        others = _other_uses(x, nodes) if is_all else []
        scale = self.named(encoding.scale, f"{x.name}.scale")
        zero = self.named(np.uint8(encoding.zero), f"{x.name}.zero_point")
        readers = {*nodes, *(node for node, _ in others)}
        y = self.rounded(x, (scale, zero), next(n for n in self.model.graph if n in readers))
        for node in nodes:
            node.replace_input_with(0, y)
        for node, i in others:
            is_scaled = (gains != 1).any() and not (is_standard(node) and node.op_type == "Shape")
            real = self.equaliser.multiply(y, 1 / gains, node) if is_scaled else y
            node.replace_input_with(i, real)
        return next(node for node in zero.consumers() if node.op_type == "QuantizeLinear")

    def equalise(self, site: Site, quantize: ir.Node) -> None:
        encoding = self.calibration.encodings[site]
        # A quarter of a step below the last one is already rounded up to it.
        top = (TOP - encoding.zero - 0.25) * float(encoding.scale)
        self.equaliser.scale_input(quantize, 0, self.gains[site], top)

    def round_earlier(self, quantize: ir.Node) -> None:
        """Round before the operators that only pick elements too. No result changes, and they then
        move bytes."""
        pending = [quantize.inputs[0]]
        while pending:
            if not (y := pending.pop()) or not (node := maker_of(y)):
                continue
            is_concat = node.op_type == "Concat"
            if is_concat or picks_within_planes(node, self.prepared):
                for i, x in enumerate(node.inputs if is_concat else node.inputs[:1]):
                    assert x is not None
                    node.replace_input_with(i, self.rounded(x, quantize.inputs[1:], node))
                    pending.append(x)

    def int8_layer(self, layer: Layer, gains: np.ndarray) -> None:
        node, result = self.nodes[layer.name], self.calibration.layers[layer]
        scale = self.calibration.encodings[layer.site].scale
        scales = (result.steps * gains / scale).astype(np.float32)

        def dequantized(role: str, whole: np.ndarray, scales: np.ndarray, axis: int) -> ir.Value:
            stem = f"{layer.name}.{role}"
            inputs = [self.named(whole, stem), self.named(scales, f"{stem}.scale")]
            if whole.dtype == np.int8:
                inputs.append(self.named(np.zeros(len(scales), np.int8), f"{stem}.zero_point"))
            step = self.insert_before(
                node, "DequantizeLinear", f"{stem}.dequantize", *inputs, axis=axis
            )
            return step.outputs[0]

        weights = dequantized("weight", layer.as_stored(result.weights), scales, layer.weight_axis)
        self.set_parameters(layer, weights, dequantized("bias", result.bias, scales * scale, 0))

    def float_layer(self, layer: Layer, gains: np.ndarray) -> None:
        weights = layer.as_stored(layer.weights.reshape(len(gains), -1) * gains[:, None])
        self.set_parameters(
            layer,
            self.named(weights.astype(np.float32), f"{layer.name}.weight"),
            self.named((layer.bias * gains).astype(np.float32), f"{layer.name}.bias"),
        )

    def set_parameters(self, layer: Layer, weights: ir.Value, bias: ir.Value) -> None:
        node = self.nodes[layer.name]
        node.replace_input_with(1, weights)
        for factor in "alpha", "beta":
            node.attributes.pop(factor, None)
        if node.op_type != "MatMul":
            node.resize_inputs(3)
            node.replace_input_with(2, bias)
            return
        if layer.add:
            add = self.nodes[layer.add.name]
        else:
            add = self.insert(node, "Add", f"{layer.name}.add", None, None)
            self.hand_over(node.outputs[0], add.outputs[0])
        add.replace_input_with(0, node.outputs[0])
        add.replace_input_with(1, bias)
