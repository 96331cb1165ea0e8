import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import strategies
from tests.cases.folding import Layers
from tests.support import check, inputs_for, kernels
from tvm_passes.compare.net import Net


@given(
    plane=strategies.planes,
    batch=st.integers(1, 2),
    channels=strategies.channels,
    dtype=strategies.dtypes,
    machine=strategies.machines,
    is_blocked=st.booleans(),
)
def test_any_plane(plane, batch, channels, dtype, machine, is_blocked):
    net = Net(dtype=dtype)
    x = net.input(batch, channels, *plane)
    x = strategies.blocked(net, x) if is_blocked else x
    outputs = net.instance_norm(x), net.op("GlobalAveragePool", x), net.op("GlobalMaxPool", x)
    model = net.model(*outputs)
    check(model, inputs_for(model, mean=-3), machine=machine)


@pytest.mark.parametrize("is_blocked", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "mean", "std"),
    [
        pytest.param((1, 2, 200, 201), np.float32, 1e4, 1, id="mean-dwarfs-deviation"),
        pytest.param((2, 3, 9, 9), np.float32, 3.7, 0, id="constant-plane"),
        pytest.param((1, 3, 1, 1), np.float32, 0, 1, id="one-element"),
        pytest.param((1, 2, 160, 160), np.float16, 300, 50, id="float16-sums-overflow"),
    ],
)
def test_instance_norm_of_hard_planes(shape, dtype, mean, std, is_blocked):
    net = Net(dtype=dtype)
    x = net.input(*shape)
    model = net.model(net.instance_norm(strategies.blocked(net, x) if is_blocked else x))
    check(model, inputs_for(model, mean, std))


def test_instance_norm_whose_first_element_is_an_outlier():
    net = Net()
    model = net.model(net.instance_norm(net.input(1, 1, 512, 512)))
    inputs = inputs_for(model)
    inputs["input1"][0, 0, 0, 0] = 1e4
    check(model, inputs)


def test_a_long_average_does_not_drift():
    net = Net()
    model = net.model(net.op("GlobalAveragePool", net.input(1, 1, 2048, 2047)))
    check(model, inputs_for(model, mean=0.7, std=0.01), tolerance=1e-6)


def test_high_rank_and_dropped_axes():
    net = Net()
    y = net.op(
        "ReduceMean", net.input(2, 3, 2, 3, 2, 5), net.constant([2, 3, 4, 5], np.int64), keepdims=0
    )
    assert kernels(check(net.model(y))) == ["global_average_pool"]


@given(
    plane=strategies.planes,
    groups=st.sampled_from([1, 2, 3, 8]),
    span=st.sampled_from([1, 2, 3, 4, 16]),
    dtype=strategies.dtypes,
    machine=strategies.machines,
    is_blocked=st.booleans(),
)
def test_an_exported_group_norm_is_one_kernel(plane, groups, span, dtype, machine, is_blocked):
    g = Layers(dtype=dtype)
    x = g.input(2, groups * span, *plane)
    x = strategies.blocked(g, x) if is_blocked else x
    y = g.reshape(g.instance_norm(g.reshape(x, 2, groups, -1)), 2, x.channels, *plane)
    y = g.frozen(y)
    model = g.model(g.op("Mul", y, g.op("Sigmoid", y)))
    names = kernels(check(model, inputs_for(model, mean=30), machine=machine))
    assert [name for name in names if name not in ("conv", "relayout")] == ["instance_norm"]
    assert names[names.index("conv") if is_blocked else 0 :].count("relayout") == is_blocked
