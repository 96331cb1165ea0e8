"""An estimate of how much the outputs suffer from noise in each channel of each tensor.

Noise in a layer's input channel `c` reaches its output channel `o` with `sum(w[o, c] ** 2)` times
the power. Any other operator of one input is taken to pass noise on as it passes on the variance of
the signal. These gains are followed back from the outputs. They only guide the choice of ranges.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from .activations import Moments
from .layers import Layer
from .prepare import Prepared

_LEAST_GAIN = 0.2
"""Of the median one, so that a channel which was shut on these samples is not given up."""
_MIXING = ("Gather", "Softmax", "Transpose")
"""These may keep the number of channels, and still move noise from one to another."""


class Importance:
    def __init__(self, prepared: Prepared, moments: Mapping[str | None, Moments]) -> None:
        self._moments = moments
        self._known: dict[str | None, np.ndarray] = {}
        self._layers = {layer.node: layer for layer in prepared.layers}
        for node in reversed(prepared.model.graph):
            for name, share in self._shares(node):
                if (old := self._known.get(name)) is not None and len(old) == len(share):
                    share = share + old
                self._known[name] = share

    def of(self, tensor: str | None, channels: int) -> np.ndarray:
        """For each channel, the outputs' squared error for a squared error of 1 in one element."""
        known = self._known.get(tensor, np.ones(1))
        if not 0 < known.mean() < np.inf:
            return np.ones(channels)
        return known if len(known) == channels else np.full(channels, known.mean())

    def of_outputs(self, layer: Layer) -> np.ndarray:
        """`[groups, output channels]`, and for each element of the layer's input."""
        x, y = (self._moments.get(name) for name in (layer.site.tensor, layer.output))
        positions = y.count / x.count if layer.kernel and x and y else 1
        return self.of(layer.output, len(layer.bias)).reshape(layer.weights.shape[:2]) * positions

    def _shares(self, node: ir.Node) -> Iterator[tuple[str | None, np.ndarray]]:
        if layer := self._layers.get(node):
            power = np.einsum("goct,goct->goc", layer.weights, layer.weights)
            yield layer.site.tensor, np.einsum("go,goc->gc", self.of_outputs(layer), power).ravel()
            return
        inputs = [(x.name, m) for x in node.inputs if x and (m := self._moments.get(x.name))]
        outputs = [(y.name, m) for y in node.outputs if (m := self._moments.get(y.name))]
        if not inputs or not outputs:
            return
        after = np.concatenate([self.of(name, y.channels) for name, y in outputs])
        y, sizes = outputs[0][1], [x.channels for _, x in inputs]
        if node.op_type == "Concat" and sum(sizes) == len(after):
            parts = np.split(after, np.cumsum(sizes)[:-1])
            yield from ((name, part) for (name, _), part in zip(inputs, parts, strict=True))
            return
        for i, (name, x) in enumerate(inputs):
            if x.channels != len(after) or node.op_type in _MIXING:
                yield name, np.full(x.channels, after.mean())
                continue
            gains = np.ones(1)
            if len(inputs) == len(outputs) == 1:
                gains = np.where(x.variances > 0, y.variances / x.variances, 0)
            elif node.op_type == "Mul" and (other := inputs[1 - i][1]).channels == len(after):
                gains = other.squares / other.count
            least = _LEAST_GAIN * np.median(gains[gains > 0]) if (gains > 0).any() else 1
            yield name, after * (gains + least) * y.count / x.count
