"""`precision="float16"`. LLVM computes float16 on any CPU, so a Pi 5's kernels run on this one."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm.target import Target

import tvm_passes
from tests import reference, strategies
from tests.support import assert_close, inputs_for
from tvm_passes.compare.net import Net
from tvm_passes.kernels.cpu.machine import Machine

PI_5 = Machine.of(tvm_passes.target("raspberry-pi-5"))
HALF, WEIGHTS = "float16", "float32, float16 weights"


def run(model, inputs=None, machine=PI_5, tolerance=4e-3):
    """The kernels that multiply, each with its number type, and the outputs."""
    inputs = inputs or inputs_for(model)
    with mock.patch.object(Machine, "of", return_value=machine):
        compiled = tvm_passes.compile(model, precision="float16")
    outputs = compiled.run(inputs)
    for got, want in zip(outputs, reference.evaluate(model, inputs), strict=True):
        assert got.dtype == next(iter(inputs.values())).dtype
        assert_close(got, want, tolerance)
    return [(c.kernel, c.number_type) for c in compiled._latest.calls[0] if c.operations], outputs


def layer_of(kind, net, x, weights=None):
    """A layer of 40 input channels. `weights` takes a shape, and gives those to use instead."""
    if weights:
        net.weights = lambda *shape: net.constant(weights(shape))
    return {
        "winograd": lambda: net.conv(x, 20, 3),
        "stride": lambda: net.conv(x, 20, 5, 2),
        "narrow": lambda: net.conv(net.op("Abs", net.conv(x, 40, 1)), 1, 7, dilation=2),
        "groups": lambda: net.conv(x, 40, 3, group=10),
        "long groups": lambda: net.conv(x, 40, 5, group=10),
        "uneven phases": lambda: net.transposed_conv(x, 12, 3, 2),
        "dense": lambda: net.dense(replace(net.op("Flatten", x), channels=40 * 9 * 10), 21),
    }[kind]()


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        ("winograd", "winograd"),
        ("stride", "conv"),
        ("narrow", "conv"),
        ("groups", "depthwise"),
        ("long groups", "depthwise"),
        ("uneven phases", "conv"),
        ("dense", "dense"),
    ],
)
def test_each_kernel(kind, kernel):
    net = Net()
    model = net.model(layer_of(kind, net, net.input(1, 40, 9, 10)))
    assert run(model)[0][-1] == (kernel, HALF)


@settings(max_examples=15)
@given(
    window=strategies.windows(),
    groups=st.sampled_from([1, 1, 3]),
    depth=st.sampled_from([33, 40, 76, 150]),
    width=strategies.channels,
    is_blocked=st.booleans(),
)
def test_any_convolution(window, groups, depth, width, is_blocked):
    plane, kernel, attributes = window
    net = Net()
    x = net.input(1, groups * depth, *plane)
    x = net.conv(x, x.channels, 1) if is_blocked else x
    w = net.weights(groups * width, depth, *kernel)
    y = net.op("Conv", x, w, net.weights(groups * width), group=groups, **attributes)
    assert run(net.model(net.op("LeakyRelu", y, alpha=0.9)))[0][-1][1] == HALF


@pytest.mark.parametrize("kind", ["stride", "long groups", "uneven phases", "dense"])
def test_long_sums_of_one_sign_neither_overflow_nor_stall(kind):
    net, rng = Net(), np.random.default_rng(0)
    y = layer_of(kind, net, net.input(1, 40, 9, 10), lambda shape: rng.uniform(90, 110, shape))
    x = rng.uniform(6e4, 65504, (1, 40, 9, 10)).astype(np.float32)
    kernels, (y,) = run(net.model(y), {"input1": x})
    assert kernels[-1][1] == HALF
    assert y.min() > 1e8


def test_winograds_transforms_do_not_overflow():
    net = Net()
    x = net.rng.choice(np.float32([-65504, 65504]), (1, 40, 9, 10))
    y = net.conv(net.input(*x.shape), 20, 3)
    assert run(net.model(y), {"input1": x})[0] == [("winograd", HALF)]


@pytest.mark.parametrize("machine", [PI_5, Machine(32, 16)], ids=["products", "weights"])
def test_each_channels_weights_may_have_any_size(machine):
    net = Net()
    sizes = np.r_[10.0 ** np.arange(-20, 25, 3), 0].reshape(-1, 1, 1, 1)
    weights = net.constant(net.rng.normal(size=(16, 8, 3, 3)) * sizes)
    model = net.model(net.op("Conv", net.input(1, 8, 21, 21), weights, strides=[2, 2]))
    (want,), (got,) = reference.evaluate(model, inputs_for(model)), run(model, None, machine)[1]
    for channel in range(16):
        assert_close(got[:, channel], want[:, channel], 4e-3)


def test_what_stays_in_float32():
    net = Net()
    x = net.relu(net.conv(net.input(1, 3, 12, 12), 48, 3, 2))
    x = narrowed = net.conv(x, 32, 1, bias=True)
    x = net.op("Tanh", net.conv(net.op("MaxPool", x, kernel_shape=[1, 1]), 48, 1))
    x = net.conv(net.op("MaxPool", x, kernel_shape=[1, 1]), 48, 3, group=48)
    x = net.op("Add", net.conv(x, 32, 1), narrowed)
    bins = net.constant(np.arange(32).reshape(1, 32, 1, 1))
    model = net.model(net.op("Conv", net.op("Softmax", x, axis=1), bins), x)
    # A short sum, a bottleneck, a widening, a depthwise layer, a shortcut's branch, and a decoder.
    assert [kind for _, kind in run(model)[0]] == [
        *(WEIGHTS, WEIGHTS, HALF),
        *("float32", HALF, "float32"),
    ]


def test_a_tensor_is_stored_rounded_only_if_every_reader_would_round_it():
    net = Net()
    inner = net.relu(net.conv(net.input(1, 32, 8, 8), 32, 1))
    # Too large for float16, and read by an add and a norm.
    large = net.op("Mul", net.conv(net.pad(inner, 1, "edge"), 32, 3, 2, pad=0), net.constant(1e6))
    model = net.model(net.conv(net.instance_norm(large), 40, 1), net.op("Add", large, large))
    run(model)
    compiled = tvm_passes.compile(model, "raspberry-pi-5", precision="float16")
    layers = [c.spec for c in compiled._latest.calls[0] if c.operations]
    assert [spec.source.dtype for spec in layers] == ["float32", "float16", "float16"]


def test_a_float16_model_multiplies_in_float16_only_if_asked():
    net = Net(dtype=np.float16)
    model = net.model(net.conv(net.relu(net.conv(net.input(1, 16, 8, 8), 16, 3, bias=True)), 8, 3))
    assert {kind for _, kind in run(model)[0]} == {HALF}
    calls = tvm_passes.compile(model, "raspberry-pi-5")._latest.calls[0]
    assert {c.number_type for c in calls if c.operations} == {WEIGHTS}


def test_every_float16_is_widened_exactly_on_a_cpu_with_no_instruction_for_it():
    net = Net(dtype=np.float16)
    model = net.model(net.op("Cast", net.input(1 << 16), to=1))
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    (got,) = tvm_passes.compile(model, Target("llvm")).run({"input1": x})
    np.testing.assert_array_equal(got, x.astype(np.float32))
    assert (np.signbit(got) == np.signbit(x)).all()


@pytest.mark.parametrize("precision", ["fp16", "float32", "", 16, np.float16])
def test_another_precision_is_refused(precision):
    net = Net()
    with pytest.raises(tvm_passes.Error, match="precision can only be 'float16'"):
        tvm_passes.compile(net.model(net.relu(net.input(2))), precision=precision)
