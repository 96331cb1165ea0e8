import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import strategies
from tests.support import check, inputs_for, kernels
from tvm_passes.compare.net import Net


@given(
    window=strategies.windows(pads_inside_kernel=True),
    kind=st.sampled_from(["MaxPool", "AveragePool"]),
    ceil_mode=st.integers(0, 1),
    count_pads=st.integers(0, 1),
    channels=strategies.channels,
    dtype=strategies.dtypes,
    machine=strategies.machines,
    is_blocked=st.booleans(),
)
def test_any_pool(window, kind, ceil_mode, count_pads, channels, dtype, machine, is_blocked):
    plane, kernel, attributes = window
    if kind == "AveragePool":
        attributes["count_include_pad"] = count_pads
    if "pads" in attributes:
        attributes["ceil_mode"] = ceil_mode
    net = Net(dtype=dtype)
    x = net.input(2, channels, *plane)
    x = strategies.blocked(net, x) if is_blocked else x
    model = net.model(net.op(kind, x, kernel_shape=kernel, **attributes))
    check(model, inputs_for(model, mean=-2), machine=machine)


@pytest.mark.parametrize("special", [-np.inf, np.nan])
def test_a_maximum_keeps_minus_infinity_and_nan(special):
    net = Net()
    model = net.model(net.op("MaxPool", net.input(1, 2, 9, 9), kernel_shape=[3, 3], pads=[1] * 4))
    inputs = inputs_for(model)
    inputs["input1"][0, 0, :4, 3:7] = special
    check(model, inputs, tolerance=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_max_pool_of_bytes(dtype):
    net = Net(dtype=dtype)
    model = net.model(net.op("MaxPool", net.input(1, 2, 5, 70), kernel_shape=[2, 2], pads=[1] * 4))
    values = net.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (1, 2, 5, 70), dtype)
    assert kernels(check(model, {"input1": values})) == ["max_pool"]


def test_a_large_window_does_not_drift():
    net = Net()
    y = net.op("AveragePool", net.input(1, 1, 600, 1200), kernel_shape=[600] * 2, strides=[600] * 2)
    model = net.model(y)
    check(model, inputs_for(model, mean=0.7, std=0.001), tolerance=1e-6)
