import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvm_passes
from tests import strategies
from tests.support import check, inputs_for, kernels, layers
from tvm_passes.compare.net import Net


@given(
    window=strategies.windows(),
    groups=st.sampled_from([1, 1, 1, 2, 3, 20]),
    depth=strategies.channels,
    width=strategies.channels,
    batch=st.integers(1, 2),
    dtype=strategies.dtypes,
    machine=strategies.machines,
    is_blocked=st.booleans(),
    constant_weights=st.sampled_from([True, True, False]),
)
def test_any_convolution(
    window, groups, depth, width, batch, dtype, machine, is_blocked, constant_weights
):
    plane, kernel, attributes = window
    if groups == 20:
        depth, width = 1, 1 + width % 2
    net = Net(dtype=dtype)
    x = net.input(batch, groups * depth, *plane)
    x = strategies.blocked(net, x) if is_blocked else x
    w = (net.weights if constant_weights else net.input)(groups * width, depth, *kernel)
    y = net.op("Conv", x, w, net.weights(groups * width), group=groups, **attributes)
    check(net.model(y), machine=machine)


@given(
    kernel=st.sampled_from(
        [(3, 3), (3, 3), (5, 5), (1, 7), (7, 1), (2, 4), (3,), (5,), (3, 3, 3), (1, 3, 3)]
    ),
    depth=st.sampled_from([16, 24, 33, 64]),
    width=st.sampled_from([24, 32, 50, 64]),
    dilation=st.sampled_from([1, 1, 2, 3]),
    batch=st.integers(1, 3),
    machine=strategies.machines,
    data=st.data(),
)
def test_any_convolution_with_a_stride_of_1(kernel, depth, width, dilation, batch, machine, data):
    """Most of these are Winograd's."""
    most = {1: 200, 2: 25, 3: 6}[len(kernel)]
    plane = [(k - 1) * dilation + data.draw(st.integers(2, most)) for k in kernel]
    pads = [data.draw(st.integers(0, 2)) for _ in 2 * kernel]
    net = Net()
    x, w = net.input(batch, depth, *plane), net.weights(width, depth, *kernel)
    y = net.op("Conv", x, w, pads=pads, dilations=[dilation] * len(kernel))
    check(net.model(net.relu(y)), machine=machine)


@given(
    window=strategies.windows(),
    depth=st.sampled_from([16, 32]),
    width=st.integers(1, 7),
    dtype=strategies.dtypes,
    machine=strategies.machines,
)
def test_any_last_layer(window, depth, width, dtype, machine):
    plane, kernel, attributes = window
    net = Net(dtype=dtype)
    x = strategies.blocked(net, net.input(2, depth, *plane))
    y = net.op("Conv", x, net.weights(width, depth, *kernel), net.weights(width), **attributes)
    check(net.model(net.op("Tanh", y)), machine=machine)


@given(
    window=strategies.windows(),
    width=st.sampled_from([2, 4, 8]),
    groups=st.sampled_from([2, 5, 8]),
    dtype=strategies.dtypes,
    machine=strategies.machines,
)
def test_any_groups_that_share_a_vector(window, width, groups, dtype, machine):
    plane, kernel, attributes = window
    net = Net(dtype=dtype)
    x = strategies.blocked(net, net.input(1, groups * width, *plane))
    y = net.op("Conv", x, net.weights(groups * width, width, *kernel), group=groups, **attributes)
    check(net.model(y), machine=machine)


@given(
    window=strategies.windows(pads_inside_kernel=True),
    groups=st.integers(1, 2),
    depth=st.sampled_from([1, 3, 16]),
    width=st.sampled_from([1, 5, 16]),
    machine=strategies.machines,
    data=st.data(),
)
def test_any_transposed_convolution(window, groups, depth, width, machine, data):
    plane, kernel, attributes = window
    extra = [data.draw(st.integers(0, stride - 1)) for stride in attributes["strides"]]
    net = Net()
    x = net.input(1, groups * depth, *(min(n, 9) for n in plane))
    w, bias = net.weights(groups * depth, width, *kernel), net.weights(groups * width)
    y = net.op("ConvTranspose", x, w, bias, group=groups, output_padding=extra, **attributes)
    check(net.model(y), machine=machine)


@pytest.mark.parametrize(
    ("shape", "layer", "kernel"),
    [
        pytest.param((1, 64, 18, 18), (64, 3), "winograd", id="3x3"),
        pytest.param((1, 64, 18, 18), (64, 3, 2), "conv", id="strided"),
        pytest.param((1, 32, 8, 8, 8), (32, 3), "winograd", id="3x3x3"),
        pytest.param((1, 64, 200), (64, 3), "winograd", id="1-d"),
        pytest.param((1, 3, 40, 40), (32, 3), "conv", id="too-few-channels-for-winograd"),
        pytest.param((1, 5, 9, 9), (1, 3), "conv", id="one-output-channel"),
        pytest.param((1, 16, 1, 1), (24, 1), "conv", id="one-pixel"),
        pytest.param((1, 16, 13, 13), (80, 1), "conv", id="prime-width-odd-blocks"),
        pytest.param((1, 2, 2500), (8, 5), "conv", id="row-longer-than-a-task"),
    ],
)
def test_which_kernel(shape, layer, kernel, machine):
    net = Net()
    compiled = check(net.model(net.conv(net.input(*shape), *layer, bias=True)), machine=machine)
    assert layers(compiled) == [kernel]


@pytest.mark.parametrize("machine", ["avx512", "avx2"])
def test_few_output_channels_are_written_plain(machine):
    net = Net()
    y = net.conv(net.conv(net.input(1, 3, 20, 20), 32, 1), 3, 7, bias=True)
    assert kernels(check(net.model(y), machine=machine)) == ["conv", "conv"]


def test_a_transposed_convolution_reads_only_the_cells_that_reach_an_output():
    """Its phases have 1, 2 and 4 taps, so that a tap too many would spread the infinity."""
    net = Net()
    model = net.model(net.transposed_conv(net.input(1, 1, 6, 6), 8, 3, 2))
    inputs = inputs_for(model)
    inputs["input1"][0, 0, 3, 3] = np.inf
    (y,) = tvm_passes.compile(model).run(inputs)
    assert np.isinf(y[:, :, 5:8, 5:8]).all()
    assert np.isfinite(y).sum() == y.size - 8 * 3 * 3


def test_a_transposed_convolution_whose_stride_dwarfs_its_kernel():
    net = Net()
    y = net.op("ConvTranspose", net.input(1, 8, 1, 1), net.weights(8, 8, 2, 2), strides=[9999] * 2)
    check(net.model(y))


@pytest.mark.parametrize(
    ("depth", "size", "stride", "groups"),
    [pytest.param(768, 1, 1, 1, id="1x1"), pytest.param(192, 3, 2, 2, id="strided-in-groups")],
)
def test_a_deep_layer_resumes_its_sums(depth, size, stride, groups, machine):
    """Its input channels are added in several stretches, and the epilogue follows the last."""
    net = Net()
    x = strategies.blocked(net, net.input(2, depth, 5, 7))
    y = net.relu(net.conv(x, 96, size, stride, group=groups, bias=True))
    check(net.model(y), machine=machine)


def test_depthwise_has_its_own_kernel(machine):
    net = Net()
    y = net.relu(net.conv(net.input(1, 40, 37, 35), 40, 3, 2, group=40, bias=True))
    assert layers(check(net.model(y), machine=machine)) == ["depthwise"]


@pytest.mark.parametrize(
    ("width", "taps", "stride", "dilation"),
    [
        pytest.param(5, 13, 1, 1, id="window-wider-than-the-plane"),
        pytest.param(59, 29, 1, 1, id="taps-in-a-loop-and-some-left-over"),
        pytest.param(43, 9, 2, 3, id="strided-and-dilated"),
    ],
)
def test_a_large_depthwise_window(width, taps, stride, dilation, machine):
    net = Net()
    y = net.conv(net.input(1, 19, 3, width), 19, taps, stride, group=19, dilation=dilation)
    assert layers(check(net.model(y), machine=machine)) == ["depthwise"]


def test_lanes_past_the_last_channel_never_reach_a_result(machine):
    """The spare lanes of the first layer hold 1 / 0."""
    net = Net()
    w = net.constant(net.rng.uniform(0.5, 1, (21, 3, 1, 1)))
    y = net.op("Conv", net.input(1, 3, 12, 12), w, channels=21)
    y = net.op("Mul", net.op("Log", y), y)
    model = net.model(net.conv(y, 32, 3), net.conv(y, 8, 1), net.instance_norm(y))
    check(model, inputs_for(model, mean=9), machine=machine)


def test_an_infinity_stays_in_its_group():
    net = Net()
    model = net.model(net.conv(net.input(1, 8, 5, 5), 8, 1, group=2))
    inputs = inputs_for(model)
    inputs["input1"][0, 0, 2, 2] = np.inf
    check(model, inputs)


def test_a_very_deep_sum_does_not_drift():
    net = Net()
    y = net.op("Conv", net.input(1, 1, 1 << 20), net.constant(np.ones((4, 1, 1 << 20))))
    model = net.model(y)
    check(model, inputs_for(model, mean=0.7, std=0.01))
