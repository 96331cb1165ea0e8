"""A small builder of ONNX networks with seeded weights, for the demo and the benchmarks."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Tensor:
    name: str
    channels: int = 0
    rank: int = 0


class Net:
    def __init__(self, seed: int = 0, dtype: DTypeLike = np.float32, opset: int = 21) -> None:
        self.rng, self.dtype, self.opset = np.random.default_rng(seed), np.dtype(dtype), opset
        self.nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._counts: Counter[str] = Counter()

    def _name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind.lower()}{self._counts[kind]}"

    def input(self, *shape: int | str, name: str = "", dtype: DTypeLike | None = None) -> Tensor:
        name = name or self._name("input")
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return Tensor(name, int(shape[1]) if len(shape) > 1 else 0, len(shape))

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        array = np.asarray(values).astype(dtype or self.dtype)
        self._weights.append(numpy_helper.from_array(array, self._name("weight")))
        return Tensor(self._weights[-1].name)

    def weights(self, *shape: int) -> Tensor:
        """Scaled so that a layer keeps the variance of its input."""
        return self.constant(self.rng.normal(0, math.prod(shape[1:]) ** -0.5, shape))

    def op(
        self,
        kind: str,
        *inputs: Tensor | None,
        channels: int = 0,
        name: str = "",
        **attributes: Any,
    ) -> Tensor:
        name = name or self._name(kind)
        names = [x.name if x else "" for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"{name}:0"], name, **attributes))
        first = inputs[0] if inputs and inputs[0] else Tensor("")
        return Tensor(f"{name}:0", channels or first.channels, first.rank)

    def conv(
        self,
        x: Tensor,
        channels: int,
        size: int,
        stride: int = 1,
        *,
        pad: int | None = None,
        group: int = 1,
        bias: bool = False,
        dilation: int = 1,
    ) -> Tensor:
        rank = x.rank - 2
        inputs = [self.weights(channels, x.channels // group, *[size] * rank)]
        inputs += [self.weights(channels)] if bias else []
        pads = [size // 2 * dilation if pad is None else pad] * 2 * rank
        window = {"pads": pads, "strides": [stride] * rank, "dilations": [dilation] * rank}
        return self.op("Conv", x, *inputs, channels=channels, name="", group=group, **window)

    def transposed_conv(self, x: Tensor, channels: int, size: int, stride: int) -> Tensor:
        """Padded so that each spatial dimension grows by exactly `stride`."""
        rank, pad = x.rank - 2, (size - stride + 1) // 2
        weights = self.weights(x.channels, channels, *[size] * rank), self.weights(channels)
        window = {"pads": [pad] * 2 * rank, "strides": [stride] * rank}
        window["output_padding"] = [stride + 2 * pad - size] * rank
        return self.op("ConvTranspose", x, *weights, channels=channels, name="", **window)

    def dense(self, x: Tensor, channels: int) -> Tensor:
        weights = self.weights(channels, x.channels), self.weights(channels)
        return self.op("Gemm", x, *weights, channels=channels, transB=1)

    def _vectors(self, x: Tensor, *ranges: tuple[float, float]) -> list[Tensor]:
        return [self.constant(self.rng.uniform(low, high, x.channels)) for low, high in ranges]

    def batch_norm(self, x: Tensor, name: str = "") -> Tensor:
        vectors = self._vectors(x, (0.6, 1.4), (-0.3, 0.3), (-0.3, 0.3), (0.6, 1.4))
        return self.op("BatchNormalization", x, *vectors, name=name)

    def instance_norm(self, x: Tensor) -> Tensor:
        return self.op("InstanceNormalization", x, *self._vectors(x, (0.6, 1.4), (-0.3, 0.3)))

    def relu(self, x: Tensor) -> Tensor:
        return self.op("Relu", x)

    def pad(self, x: Tensor, width: int, mode: str) -> Tensor:
        pads = self.constant([0, 0, *[width] * (x.rank - 2)] * 2, np.int64)
        return self.op("Pad", x, pads, mode=mode)

    def upsample(self, x: Tensor, factor: float, **attributes: Any) -> Tensor:
        scales = self.constant([1, 1, *[factor] * (x.rank - 2)], np.float32)
        return self.op("Resize", x, None, scales, **attributes)

    def concat(self, *parts: Tensor) -> Tensor:
        return self.op("Concat", *parts, channels=sum(x.channels for x in parts), axis=1)

    def split(self, x: Tensor, count: int) -> list[Tensor]:
        sizes = self.constant([x.channels // count] * count, np.int64)
        first = self.op("Split", x, sizes, channels=x.channels // count, axis=1)
        self.nodes[-1].output.extend(f"{self.nodes[-1].name}:{i}" for i in range(1, count))
        return [replace(first, name=name) for name in self.nodes[-1].output]

    def classifier(self, x: Tensor, classes: int) -> Tensor:
        return self.dense(self.op("Flatten", self.op("GlobalAveragePool", x)), classes)

    def model(self, *outputs: Tensor) -> onnx.ModelProto:
        infos = [helper.make_empty_tensor_value_info(y.name) for y in outputs]
        graph = helper.make_graph(self.nodes, "net", self._inputs, infos, self._weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def resnet(depths: tuple[int, ...] = (2, 2, 2, 2), bottleneck: bool = False) -> onnx.ModelProto:
    """The residual network of He et al., for one 224x224 image. The defaults give ResNet-18."""
    net = Net()
    x = net.relu(net.batch_norm(net.conv(net.input(1, 3, 224, 224, name="image"), 64, 7, 2)))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for level, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << level, 2 if level and not block else 1
            layers = [(width, 3, stride), (width, 3, 1)]
            if bottleneck:
                layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y = net.batch_norm(net.conv(x, *layers[0]))
            for layer in layers[1:]:
                y = net.batch_norm(net.conv(net.relu(y), *layer))
            if stride > 1 or x.channels != y.channels:
                x = net.batch_norm(net.conv(x, y.channels, 1, stride))
            x = net.relu(net.op("Add", y, x))
    return net.model(net.classifier(x, 1000))
