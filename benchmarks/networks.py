"""Well-known architectures with seeded weights. The time of a CNN does not depend on them."""

from collections.abc import Callable
from functools import partial

import onnx

from tvm_passes.compare.net import Net, Tensor, resnet


def mobilenet_v2() -> onnx.ModelProto:
    net = Net()

    def layer(x: Tensor, channels: int, size: int, stride: int = 1, group: int = 1) -> Tensor:
        y = net.batch_norm(net.conv(x, channels, size, stride, group=group))
        return net.op("Clip", y, net.constant(0), net.constant(6))

    x = layer(net.input(1, 3, 224, 224), 32, 3, 2)
    widths, depths = (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
    for width, depth, stride in zip(widths, depths, (1, 2, 2, 2, 1, 2, 1), strict=True):
        for block in range(depth):
            y = x if width == widths[0] else layer(x, 6 * x.channels, 1)
            y = layer(y, y.channels, 3, 1 if block else stride, group=y.channels)
            y = net.batch_norm(net.conv(y, width, 1))
            x = net.op("Add", x, y) if block else y
    return net.model(net.classifier(layer(x, 1280, 1), 1000))


def densenet121() -> onnx.ModelProto:
    net = Net()

    def activated(x: Tensor) -> Tensor:
        return net.relu(net.batch_norm(x))

    x = activated(net.conv(net.input(1, 3, 224, 224), 64, 7, 2))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for level, depth in enumerate((6, 12, 24, 16)):
        if level:
            x = net.conv(activated(x), x.channels // 2, 1)
            x = net.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
        for _ in range(depth):
            x = net.concat(x, net.conv(activated(net.conv(activated(x), 128, 1)), 32, 3))
    return net.model(net.classifier(activated(x), 1000))


def style_transfer() -> onnx.ModelProto:
    """The image transformation network of Johnson et al., for one 256x256 image."""
    net = Net()

    def conv(x: Tensor, channels: int, size: int, stride: int = 1) -> Tensor:
        return net.conv(net.pad(x, size // 2, "reflect"), channels, size, stride, pad=0, bias=True)

    x = net.input(1, 3, 256, 256)
    for layer in (32, 9), (64, 3, 2), (128, 3, 2):
        x = net.relu(net.instance_norm(conv(x, *layer)))
    for _ in range(5):
        y = net.relu(net.instance_norm(conv(x, 128, 3)))
        x = net.op("Add", x, net.instance_norm(conv(y, 128, 3)))
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for channels in 64, 32:
        x = net.relu(net.instance_norm(conv(net.upsample(x, 2, **nearest), channels, 3)))
    return net.model(conv(x, 3, 9))


NETWORKS: dict[str, Callable[[], onnx.ModelProto]] = {
    "resnet18": resnet,
    "resnet50": partial(resnet, (3, 4, 6, 3), bottleneck=True),
    "mobilenet_v2": mobilenet_v2,
    "densenet121": densenet121,
    "style_transfer": style_transfer,
}
