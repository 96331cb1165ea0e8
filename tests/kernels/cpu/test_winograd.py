"""Winograd's convolution keeps what models rely on in a direct sum."""

import numpy as np
import pytest

import tvm_passes
from tests import reference
from tests.support import assert_close, kernels, pretending
from tvm_passes.compare.net import Net


def compiled(net, y, machine):
    with pretending(machine):
        return tvm_passes.compile(net.model(y))


def is_winograd(model):
    return any("winograd" in name for name in kernels(model))


@pytest.mark.parametrize(("size", "plane"), [(3, (37, 42)), (5, (33, 30)), (3, (9, 14, 15))])
def test_a_blank_frame_stays_flat_through_instance_norms(machine, size, plane):
    net = Net()
    y = net.input(1, 32, *plane, name="x")
    for _ in range(2):
        y = net.relu(net.instance_norm(net.conv(net.pad(y, size // 2, "reflect"), 32, size, pad=0)))
    model = compiled(net, y, machine)
    assert is_winograd(model)
    x = np.ones((1, 32, *plane), "f") * np.linspace(3, 255, 32, dtype="f").reshape(
        32, *[1] * len(plane)
    )
    (got,) = model.run({"x": x})
    assert not np.ptp(got.reshape(32, -1), axis=1).any()
    assert_close(got, reference.evaluate(net.model(y), {"x": x})[0], 1e-4)


@pytest.mark.parametrize(("size", "dilation"), [(3, 1), (3, 2), (5, 1), (7, 1)])
def test_the_holes_of_a_mask_are_exactly_zero(machine, size, dilation):
    net, rng = Net(), np.random.default_rng(0)
    y = net.conv(net.input(1, 40, 45, 50, name="x"), 48, size, dilation=dilation)
    model = compiled(net, y, machine)
    assert is_winograd(model)
    x = rng.normal(size=(1, 40, 45, 50)).astype("f")
    x[..., :9, 30:] = x[..., 13:31, 5:22] = x[..., 36:43, 33:40] = 0
    x[0, 39, 20, 12] = 1
    (got,), (want,) = model.run({"x": x}), reference.evaluate(net.model(y), {"x": x})
    assert 0.03 < np.mean(want == 0) < 0.5
    np.testing.assert_array_equal(got == 0, want == 0)
    assert_close(got, want)


@pytest.mark.parametrize("least", [1, -2], ids=["one-sign", "whole-numbers"])
def test_weights_that_count_are_summed_directly(least):
    net, rng = Net(), np.random.default_rng(0)
    weights = net.constant(rng.integers(least, 3, (32, 32, 3, 3)))
    y = net.op("Conv", net.input(1, 32, 40, 40, name="x"), weights, pads=[1] * 4)
    x = rng.integers(0, 2, (1, 32, 40, 40)).astype("f")
    (got,) = compiled(net, y, "avx2").run({"x": x})
    np.testing.assert_array_equal(got, reference.evaluate(net.model(y), {"x": x})[0])
