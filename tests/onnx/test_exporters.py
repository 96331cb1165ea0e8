"""Models as TensorFlow's converter and both of PyTorch's exporters write them."""

import numpy as np
import pytest

import tvm_passes
from tests.support import assert_close, check, kernels
from tvm_passes.compare.net import Net, Tensor


class ChannelsLast(Net):
    def wrapped(self, layer, x, *args, **options):
        x = Tensor(self.op("Transpose", x, perm=[0, 3, 1, 2]).name, x.channels, 4)
        return self.op("Transpose", layer(x, *args, **options), perm=[0, 2, 3, 1])

    def layer(self, x, channels, size, **options):
        y = self.wrapped(self.conv, x, channels, size, **options)
        return self.op("Add", y, self.weights(channels))

    def image(self, channels):
        return Tensor(self.input(2, 9, 7, channels).name, channels, 4)

    def whole(self, *values):
        return self.constant(values, np.int64)


def test_a_channels_last_network_is_transposed_once():
    net = ChannelsLast()
    x = net.relu(net.layer(net.image(3), 16, 3))
    y = net.op("Pad", x, net.whole(0, 1, 1, 0, 0, 1, 1, 0))
    y = net.op("Clip", net.layer(y, 16, 3, pad=0, group=16), net.constant(0), net.constant(6))
    gate = net.dense(net.op("ReduceMean", y, net.whole(1, 2), keepdims=0), 16)
    y = net.op("Mul", y, net.op("Reshape", net.op("Sigmoid", gate), net.whole(2, 1, 1, 16)))
    y = net.op("Concat", net.op("Add", x, y), x, axis=-1, channels=32)
    y = net.op("Resize", y, None, net.constant([1, 2, 2, 1]))
    y = net.wrapped(lambda x: net.op("MaxPool", x, kernel_shape=[2, 2]), y)
    y = net.op("PRelu", net.layer(y, 8, 1), net.weights(8))
    names = kernels(check(net.model(net.op("ReduceMean", y, net.whole(1, 2), keepdims=0))))
    assert sum("transpose" in name for name in names[1:]) <= 1  # The gate's 32 numbers.
    assert names.count("global_average_pool") == 2


BETWEEN = {
    "slice": lambda net, x: net.op("Slice", x, *map(net.whole, (1, 6, -2, 2))),
    "flip": lambda net, x: net.op("Slice", x, *map(net.whole, (-1, -99, 3, -1))),
    "softmax": lambda net, x: net.op("Softmax", x),
    "rows": lambda net, x: net.op("Concat", x, x, axis=1),
    "by-column": lambda net, x: net.op("Mul", x, net.weights(7, 1)),
    "norm": lambda net, x: net.op("LayerNormalization", x, net.weights(4)),
    "reshape": lambda net, x: net.op("Reshape", x, net.whole(2, 63, 1, 4)),
    "squeeze": lambda net, x: net.op(
        "Unsqueeze", net.relu(net.op("ReduceSum", x, net.whole(1), keepdims=0)), net.whole(2)
    ),
}


@pytest.mark.parametrize("case", BETWEEN)
def test_operators_between_two_layers_need_no_transpose(case):
    net = ChannelsLast()
    y = BETWEEN[case](net, net.layer(net.image(3), 4, 1))
    names = kernels(check(net.model(net.relu(net.layer(y, 5, 1)))))
    assert (names[:2], names[-2:]) == (["transpose", "conv"], ["conv", "relayout"])
    assert not any("transpose" in name for name in names[1:])


def test_values_that_are_needed_channels_last_too():
    net = ChannelsLast()
    x = net.image(4)
    y = net.op("Add", net.layer(x, 4, 1), x)
    mixed = net.op("Reshape", y, net.whole(1, 18, 7, 4))
    turned = net.op("Transpose", y, perm=[3, 1, 0, 2])
    summed = net.op("ReduceSum", y, net.whole(0, 3), keepdims=0)
    check(net.model(y, net.layer(y, 2, 1), net.layer(mixed, 2, 1), turned, summed))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_text_recogniser_from_pytorch(tmp_path, dynamo):
    import torch

    nn = torch.nn

    class Recogniser(nn.Module):
        def __init__(self):
            super().__init__()
            conv = nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect")
            self.features = nn.Sequential(conv, nn.BatchNorm2d(4), nn.ELU(), nn.MaxPool2d(2))
            self.lstm, self.out = nn.LSTM(16, 5, bidirectional=True), nn.Linear(10, 7)

        def forward(self, x):
            x = self.features(x)
            x = x.view(x.shape[0], -1, x.shape[3]).permute(2, 0, 1)
            return self.out(self.lstm(x)[0]).log_softmax(-1)

    torch.manual_seed(0)
    module, path, x = Recogniser().eval(), tmp_path / "model.onnx", torch.randn(2, 1, 8, 12)
    axes = {"dynamic_shapes": [{0: "n"}]} if dynamo else {"dynamic_axes": {"x": [0, 3]}}
    torch.onnx.export(module, (x,), path, input_names=["x"], dynamo=dynamo, **axes)
    x = torch.randn(3, 1, 8, 12 if dynamo else 10)
    (y,) = tvm_passes.compile(path).run({"x": x})
    assert_close(y, module.double()(x.double()).detach().numpy())
