"""Kernels of two layers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import strategies
from tests.support import check, inputs_for, layers
from tvm_passes.compare.net import Net


@given(
    window=strategies.windows(),
    first=st.sampled_from([(1, 1), (1, 1), (3, 2), (1, 2)]),
    depth=st.sampled_from([3, 8, 24]),
    width=st.sampled_from([6, 40, 72]),
    batch=st.integers(1, 2),
    dtype=strategies.dtypes,
    machine=strategies.machines,
)
def test_any_depthwise_after_a_convolution(window, first, depth, width, batch, dtype, machine):
    plane, kernel, attributes = window
    net = Net(dtype=dtype)
    x = net.input(batch, depth, *(n * first[1] for n in plane))
    x = net.relu(net.conv(x, width, *first, bias=True))
    w, bias = net.weights(width, 1, *kernel), net.weights(width)
    check(net.model(net.op("Conv", x, w, bias, group=width, **attributes)), machine=machine)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_wide_tensor_of_an_inverted_residual_is_never_stored(stride):
    """It takes several bands, whose rows overlap."""
    net = Net()
    x = net.relu(net.batch_norm(net.conv(net.input(1, 16, 91, 75), 96, 1)))
    y = net.relu(net.batch_norm(net.conv(x, 96, 3, stride, group=96)))
    assert layers(check(net.model(y), machine="avx512")) == ["conv_depthwise"]


def test_a_tensor_with_another_reader_is_stored():
    net = Net()
    x = net.conv(net.input(1, 16, 20, 20), 96, 1)
    y = net.op("Add", x, net.conv(x, 96, 3, group=96))
    assert layers(check(net.model(y))) == ["conv", "depthwise"]


@pytest.mark.parametrize("plane", [(37, 41), (9, 10, 11), (601,)], ids=str)
@pytest.mark.parametrize("channels", [32, 40])
def test_an_instance_norm_takes_its_moments_from_winograd(plane, channels, machine):
    net = Net()
    x = net.input(1, channels, *plane)
    y = net.instance_norm(net.op("Abs", net.conv(x, channels, 3, bias=True)))
    compiled = check(net.model(net.relu(net.op("Add", x, y))), machine=machine)
    assert layers(compiled) == ["winograd_instance_norm"]


def test_those_moments_survive_a_large_mean_and_an_outlier_in_the_first_element():
    """The layer before is an exact sum, so that only the norm rounds."""
    net = Net()
    y = net.conv(net.input(1, 32, 90, 90), 32, 3)
    model = net.model(net.instance_norm(net.op("Add", y, net.input(1, 32, 90, 90))))
    inputs = inputs_for(model, mean=1e4)
    inputs["input1"][:] = 0
    inputs["input2"][0, ::2, 0, 0] = 1.1e4
    assert layers(check(model, inputs)) == ["winograd_instance_norm"]
