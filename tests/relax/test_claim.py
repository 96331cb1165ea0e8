"""What is fused with what, and where the blocked layout holds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import strategies
from tests.support import check, inputs_for, kernels, layers
from tvm_passes.compare.net import Net


def test_a_residual_block_is_one_kernel_per_conv(machine):
    net = Net()
    x = net.relu(net.batch_norm(net.conv(net.input(1, 3, 14, 14), 16, 3)))
    y = net.batch_norm(net.conv(net.relu(net.batch_norm(net.conv(x, 8, 1))), 16, 1))
    y = net.op("MaxPool", net.relu(net.op("Add", x, y)), kernel_shape=[2, 2])
    compiled = check(net.model(net.classifier(y, 10)), machine=machine)
    assert kernels(compiled) == [*["conv"] * 3, "max_pool", "global_average_pool", "dense"]


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap", "constant"])
def test_pads_and_upsampling_are_read_by_the_conv(mode, machine):
    net = Net()
    x = net.relu(net.instance_norm(net.conv(net.pad(net.input(1, 3, 9, 7), 2, mode), 8, 5, pad=0)))
    y = net.conv(net.pad(net.upsample(x, 2), 1, mode), 3, 3, 2)
    assert layers(check(net.model(y), machine=machine)) == ["conv", "instance_norm", "conv"]


BETWEEN = {
    "linear-resize": lambda net, x: net.upsample(x, 2, mode="linear"),
    "fractional-resize": lambda net, x: net.upsample(x, 1.7),
    "shared-pad": lambda net, x: net.op("Add", *[net.pad(x, 1, "reflect")] * 2),
    "shared-upsampling": lambda net, x: net.concat(*[net.upsample(x, 3)] * 2),
    "concat": lambda net, x: net.concat(x, net.conv(x, 21, 1)),
    "split": lambda net, x: net.op("Mul", *net.split(net.conv(x, 32, 1), 2)),
    "crop": lambda net, x: net.op(
        "Slice", x, *(net.constant(v, np.int64) for v in ([1, 0], [-1, 9], [2, 3], [1, 2]))
    ),
    "squeeze-and-excite": lambda net, x: net.op(
        "Mul", x, net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", x), 16, 1))
    ),
    "one-channel-gate": lambda net, x: net.op("Mul", x, net.op("Sigmoid", net.conv(x, 1, 1))),
}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("machine", ["avx512", "avx2"])
def test_the_blocked_layout_holds_from_first_conv_to_last(between, machine):
    net = Net()
    y = net.conv(BETWEEN[between](net, net.conv(net.input(2, 3, 6, 7), 16, 3)), 4, 1)
    names = kernels(check(net.model(y), machine=machine))
    assert "relayout" not in names[:-1]


ACTIVATIONS = {
    "silu": lambda net, x: net.op("Mul", x, net.op("Sigmoid", x)),
    "gelu": lambda net, x: net.op("Gelu", x),
    "hard-swish": lambda net, x: net.op("HardSwish", x),
    "relu6": lambda net, x: net.op("Clip", x, net.constant(0), net.constant(0.6)),
    "prelu": lambda net, x: net.op("PRelu", x, net.weights(x.channels, 1, 1)),
    "cube": lambda net, x: net.op("Pow", x, net.constant(3)),
    "batch-norm-after-relu": lambda net, x: net.batch_norm(net.relu(x)),
    "per-pixel-constant": lambda net, x: net.op("Max", x, net.weights(6, 7)),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_any_activation_is_the_epilogue(activation):
    net = Net()
    y = ACTIVATIONS[activation](net, net.conv(net.input(1, 3, 6, 7), 10, 3, bias=True))
    assert kernels(check(net.model(y))) == ["conv", "relayout"]


CONSUMERS = {
    "conv": lambda net, x: net.conv(x, 4, 3),
    "depthwise": lambda net, x: net.conv(x, 5, 3, group=5),
    "average_pool": lambda net, x: net.op("AveragePool", x, kernel_shape=[2, 2]),
    "global_max_pool": lambda net, x: net.op("GlobalMaxPool", x),
    "instance_norm": lambda net, x: net.instance_norm(x),
    "dense": lambda net, x: net.op("MatMul", x, net.weights(7, 3)),
}


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_batch_norm_with_no_kernel_before_it_is_the_next_ones_prologue(consumer, dtype):
    net = Net(dtype=dtype)
    y = CONSUMERS[consumer](net, net.relu(net.batch_norm(net.input(2, 5, 6, 7))))
    assert layers(check(net.model(y))) == [consumer]


def test_a_long_run_that_is_left_to_tvm_is_cut():
    net = Net()
    x = net.input(5)
    for _ in range(130):
        x = net.op("Tanh", net.op("Sigmoid", x))
    check(net.model(x))


def test_a_long_run_of_elementwise_operators_is_cut():
    net = Net()
    y = net.conv(net.input(1, 3, 4, 4), 8, 1)
    for _ in range(40):
        y = net.op("Mul", y, net.op("Sigmoid", net.op("Add", y, net.constant(9))))
    assert 3 <= kernels(check(net.model(y))).count("elementwise") <= 8


LAYERS = [
    lambda net, x, _: net.conv(x, int(net.rng.choice([1, 3, 16, 20, 32])), 3, bias=True),
    lambda net, x, _: net.conv(x, 16, 1),
    lambda net, x, _: net.conv(x, x.channels, 3, group=x.channels),
    lambda net, x, _: net.conv(net.pad(x, 1, "reflect"), 8, 3, pad=0),
    lambda net, x, _: net.batch_norm(x),
    lambda net, x, _: net.batch_norm(x),
    lambda net, x, _: net.op("Tanh", x),
    lambda net, x, _: net.op("LeakyRelu", x, alpha=0.3),
    lambda net, x, _: net.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
    lambda net, x, _: net.op("Transpose", x, perm=[0, 1, 3, 2]),
    lambda net, x, _: net.op("Sub", x, net.op("GlobalAveragePool", x)),
    lambda net, x, y: net.op("Add", x, y) if y.channels in (1, x.channels) else net.concat(x, y),
    lambda net, x, y: net.concat(x, y),
]


@given(
    steps=st.lists(
        st.tuples(
            st.sampled_from(LAYERS),
            st.sampled_from([0, 0, 0, 1, 2]),
            st.integers(0, 4),
            st.integers(0, 5),
        ),
        min_size=4,
        max_size=14,
    ),
    machine=strategies.machines,
)
def test_any_graph(steps, machine):
    """Each layer reads recent values, and some values are outputs too."""
    net = Net()
    values, outputs = [net.input(2, 3, 7, 7)], []
    for layer, first, second, chance in steps:
        values.append(layer(net, *(values[-1 - back % len(values)] for back in (first, second))))
        if chance == 0:
            outputs.append(values[-1])
    check(net.model(*dict.fromkeys([*outputs, values[-1]])), machine=machine)


def test_a_dense_net_has_no_kernel_that_only_scales():
    net = Net()
    x = net.conv(net.input(1, 3, 16, 16), 32, 3)
    for level in range(2):
        if level:
            x = net.conv(net.relu(net.batch_norm(x)), 32, 1)
            x = net.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
        for _ in range(2):
            y = net.conv(net.relu(net.batch_norm(x)), 32, 1)
            x = net.concat(x, net.conv(net.relu(net.batch_norm(y)), 16, 3))
    compiled = check(net.model(net.classifier(net.relu(net.batch_norm(x)), 10)))
    actions = [record.action for record in compiled.report.batch_norms]
    assert (actions.count("folded"), actions.count("lowered")) == (4, 6)
    allowed = {"conv", "winograd", "average_pool", "global_average_pool", "dense"}
    assert set(kernels(compiled)) <= allowed | {"relayout"}


def test_run_time_statistics_are_worked_out_once_and_not_for_each_element():
    net = Net()
    y = net.conv(net.input(1, 3, 8, 8), 4, 3)
    model = net.model(net.op("BatchNormalization", y, *(net.input(4) for _ in range(4))))
    inputs = {name: np.abs(x) for name, x in inputs_for(model).items()}
    *small, conv, _ = kernels(check(model, inputs))
    assert conv == "conv"
    assert any("sqrt" in name and "divide" in name for name in small)


@pytest.mark.parametrize(
    ("size", "bias", "pool", "is_first"),
    [
        (1, None, {}, True),
        (1, (20, 1, 1), {"pads": [1] * 4, "ceil_mode": 1}, True),
        (1, (20, 1, 1), {"pads": [1] * 4, "count_include_pad": 1}, False),
        (1, (7, 1), {}, False),
        (3, None, {}, False),
    ],
)
def test_an_average_pool_goes_before_a_1x1_convolution_where_that_is_the_same(
    size, bias, pool, is_first
):
    net = Net()
    y = net.conv(net.relu(net.batch_norm(net.input(2, 5, 7, 8))), 20, size)
    y = net.op("Add", y, net.weights(*bias)) if bias else y
    y = net.relu(net.op("AveragePool", y, kernel_shape=[3, 3], strides=[2, 2], **pool))
    assert layers(check(net.model(y))) == ["conv", "average_pool"][:: -1 if is_first else 1]
