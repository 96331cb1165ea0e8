"""On a GPU `precision="float16"` rounds the weights, and all else stays in float32."""

from tests.support import check
from tvm_passes.compare.net import Net


def test_convolutions_and_dense_layers():
    net = Net()
    x = net.transposed_conv(net.relu(net.conv(net.input(1, 5, 6, 7), 12, 3, bias=True)), 9, 3, 2)
    compiled = check(net.model(net.classifier(x, 7)), tolerance=2e-3, precision="float16")
    types = [call.number_type for call in compiled._latest.calls[0] if call.operations]
    assert types == ["float32, float16 weights"] * 3
