"""Trained classifiers: three of timm's, from their published weights, and a small one trained here.

timm's models are by Ross Wightman and others, under the Apache License 2.0. They are rebuilt as
ONNX from their checkpoints, so that neither timm nor torchvision has to be installed.
"""

from itertools import count, takewhile

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from torch import nn

from tvm_passes.compare.net import Net, Tensor


class Checkpoint(Net):
    """Layers take their sizes and weights from the checkpoint, by their names there."""

    def __init__(self, name: str) -> None:
        super().__init__(opset=17)
        self.state = load_file(hf_hub_download(f"timm/{name}", "model.safetensors"))
        self.image = self.input(1, 3, 224, 224, name="input")

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self.state

    def stored(self, layer: str, *parts: str) -> list[Tensor]:
        keys = (f"{layer}.{part}" for part in parts)
        return [self.constant(self.state[key]) for key in keys if key in self.state]

    def blocks(self, stage: str, first_layer: str) -> list[str]:
        names = (f"{stage}.{i}" for i in count())
        return list(takewhile(lambda block: self.has(f"{block}.{first_layer}"), names))

    def layer(self, x: Tensor, name: str, norm: str = "", stride: int = 1) -> Tensor:
        channels, depth, size, _ = self.state[f"{name}.weight"].shape
        window = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": x.channels // depth}
        weights = self.stored(name, "weight", "bias")
        y = self.op("Conv", x, *weights, channels=channels, name=name, **window)
        statistics = self.stored(norm, "weight", "bias", "running_mean", "running_var")
        return self.op("BatchNormalization", y, *statistics, name=norm) if norm else y

    def logits(self, x: Tensor, name: str) -> onnx.ModelProto:
        weights = self.stored(name, "weight", "bias")
        y = self.op("Gemm", self.op("Flatten", x), *weights, name=name, transB=1)
        return onnx.shape_inference.infer_shapes(self.model(y))


def resnet18() -> onnx.ModelProto:
    net = Checkpoint("resnet18.a1_in1k")
    x = net.relu(net.layer(net.image, "conv1", "bn1", 2))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (b for stage in range(1, 5) for b in net.blocks(f"layer{stage}", "conv1")):
        stride = 1 + net.has(f"{block}.downsample.0")
        y = net.relu(net.layer(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = net.layer(y, f"{block}.conv2", f"{block}.bn2")
        if stride > 1:
            x = net.layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = net.relu(net.op("Add", y, x))
    return net.logits(net.op("GlobalAveragePool", x), "fc")


def inverted_residuals(net: Checkpoint, x: Tensor, stages) -> Tensor:
    """`stages` has each one's stride and activation."""
    for stage, (first_stride, activated) in enumerate(stages):
        for i, block in enumerate(net.blocks(f"blocks.{stage}", "conv_dw")):
            norms, stride = (f"{block}.bn{k}" for k in count(1)), 1 if i else first_stride
            expands = net.has(f"{block}.conv_pwl")
            y = activated(net.layer(x, f"{block}.conv_pw", next(norms))) if expands else x
            y = activated(net.layer(y, f"{block}.conv_dw", next(norms), stride))
            if net.has(f"{block}.se.conv_reduce"):
                gate = net.layer(net.op("GlobalAveragePool", y), f"{block}.se.conv_reduce")
                gate = net.layer(net.relu(gate), f"{block}.se.conv_expand")
                y = net.op("Mul", y, net.op("HardSigmoid", gate, alpha=1 / 6))
            y = net.layer(y, f"{block}.conv_pw" + "l" * expands, next(norms))
            x = net.op("Add", y, x) if stride == 1 and x.channels == y.channels else y
    return x


def mobilenet_v2() -> onnx.ModelProto:
    net = Checkpoint("mobilenetv2_100.ra_in1k")

    def relu6(x: Tensor) -> Tensor:
        return net.op("Clip", x, net.constant(0), net.constant(6))

    x = relu6(net.layer(net.image, "conv_stem", "bn1", 2))
    x = inverted_residuals(net, x, [(stride, relu6) for stride in (1, 2, 2, 2, 1, 2, 1)])
    x = relu6(net.layer(x, "conv_head", "bn2"))
    return net.logits(net.op("GlobalAveragePool", x), "classifier")


def mobilenet_v3() -> onnx.ModelProto:
    net = Checkpoint("mobilenetv3_small_100.lamb_in1k")

    def hard_swish(x: Tensor) -> Tensor:
        return net.op("HardSwish", x)

    x = hard_swish(net.layer(net.image, "conv_stem", "bn1", 2))
    stages = zip((2, 2, 2, 1, 2), [net.relu] * 2 + [hard_swish] * 3, strict=True)
    x = inverted_residuals(net, x, stages)
    x = hard_swish(net.layer(x, "blocks.5.0.conv", "blocks.5.0.bn1"))
    x = hard_swish(net.layer(net.op("GlobalAveragePool", x), "conv_head"))
    return net.logits(x, "classifier")


TIMM = {"ResNet-18": resnet18, "MobileNetV2": mobilenet_v2, "MobileNetV3-Small": mobilenet_v3}


def small_classifier(images: np.ndarray, labels: np.ndarray, epochs: int = 2) -> nn.Module:
    """Depthwise and pointwise layers with BatchNorm and hard-swish, as in MobileNetV3."""

    def unit(before: int, after: int, size: int, stride: int = 1, groups: int = 1) -> list:
        conv = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
        return [conv, nn.BatchNorm2d(after), nn.Hardswish()]

    torch.manual_seed(0)
    layers = unit(1, 16, 3)
    for before, after, stride in (16, 32, 2), (32, 64, 1), (64, 96, 2), (96, 128, 1):
        layers += unit(before, before, 3, stride, before) + unit(before, after, 1)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    x, y = torch.from_numpy(images), torch.from_numpy(labels)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(128)]
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, len(batches))
    for rows in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()
