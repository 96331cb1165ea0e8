"""The tensor cores' kernels, against the references and against the plain kernels."""

import os
from itertools import count
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvm_passes
from tests import reference, strategies
from tests.cuda import emulator
from tests.cuda.support import target_with
from tests.quantized import test_graphs, test_layers
from tests.quantized.support import QuantizedNet, calls
from tests.support import check, inputs_for
from tvm_passes.compare.net import Net
from tvm_passes.kernels.cuda import tensor_plan

TARGET = target_with(tensor_cores=True)
ROUNDS = int(os.environ.get("QUANTIZED_ROUNDS", "1"))


def on_tensor_cores(compiled):
    """For each layer that multiplies."""
    return ["mma" in call.plan.get("tile", "") for call in calls(compiled) if call.operations]


@pytest.fixture(autouse=True)
def _no_bank_conflicts():
    yield
    assert not emulator.driver or not emulator.variable("bank_conflicts").value


@pytest.mark.parametrize("part", range(2))
def test_each_tile_gives_the_bits_of_its_plain_twin(part):
    """Small whole numbers make every sum exact. No size is a multiple of a tile's."""
    net, rng = Net(dtype=np.float16), np.random.default_rng(part)
    blocks, numbers = tensor_plan._BLOCKS[part::2], count()
    x = net.op("Conv", net.input(1, 24, 13, 11), net.constant(np.eye(24)[..., None, None]))
    layers = [net.constant(rng.integers(-2, 3, (136 - i % 3, 24, 3, 3 - i // 3))) for i in range(6)]
    model = net.model(*(net.op("Conv", x, w, pads=[1] * 4) for w in layers))
    inputs = {"input1": rng.integers(-3, 4, (1, 24, 13, 11)).astype(np.float16)}

    def in_turn(sizes, *_):
        i = next(numbers) + part
        step, splits = (32, 64, 128)[i % 3], 1 + i % 4 // 3
        return tensor_plan.Tiles(sizes, *blocks[i % 6], step, splits if sizes.depth > 48 else 1)

    with mock.patch.object(tensor_plan, "best", in_turn):
        ours, twin = (tvm_passes.compile(model, target) for target in (TARGET, "cuda"))
    assert (set(on_tensor_cores(ours)), set(on_tensor_cores(twin))) == ({True}, {False})
    results = ours.run(inputs), twin.run(inputs), reference.evaluate(model, inputs)
    for got, plain, want in zip(*results, strict=True):
        np.testing.assert_array_equal(got, plain)
        np.testing.assert_array_equal(got, want)


@given(
    window=strategies.windows(),
    groups=st.sampled_from([1, 1, 3]),
    depth=st.sampled_from([3, 1, 12, 21, 64]),
    width=st.sampled_from([8, 9, 20, 70]),
    batch=st.integers(1, 2),
    is_last=st.booleans(),
)
def test_any_convolution(window, groups, depth, width, batch, is_last):
    (plane, kernel, attributes), net = window, Net(dtype=np.float16)
    x = net.input(batch, groups * depth, *plane)
    x = strategies.blocked(net, x) if is_last else x
    weights = net.weights(groups * width, depth, *kernel), net.weights(groups * width)
    y = net.op("Conv", x, *weights, group=groups, **attributes)
    assert all(on_tensor_cores(check(net.model(net.relu(y)), target=TARGET)))


def test_pads_upsampling_and_prologues():
    net = Net(dtype=np.float16)
    x = strategies.blocked(net, net.input(1, 8, 5, 6))
    pads = net.constant([0, 0, 1, 2] * 2, np.int64)
    sources = (
        net.pad(net.upsample(x, 2), 2, "reflect"),
        net.op("Pad", x, pads, net.constant(-1.5)),
        net.op("Pad", net.op("Sigmoid", x), pads, net.constant(2)),
    )
    outputs = *(net.conv(each, 8, 3) for each in sources), net.transposed_conv(x, 3, 3, 2)
    assert all(on_tensor_cores(check(net.model(*outputs), target=TARGET)))


@pytest.mark.parametrize(("dtype", "precision"), [("float16", None), ("float32", "float16")])
def test_dense_layers_and_batched_products(dtype, precision):
    net = Net(dtype=dtype)
    queries, keys = net.input(2, 3, 19, 40), net.input(2, 3, 40, 21)
    outputs = (
        net.op("Add", net.op("MatMul", net.relu(queries), keys), net.weights(19, 21)),
        net.op("MatMul", queries, net.input(40, 5)),
        net.op("MatMul", queries, net.weights(40, 33)),
        net.dense(net.input(1, 4099), 30),
    )
    compiled = check(net.model(*outputs), tolerance=2e-3, target=TARGET, precision=precision)
    assert on_tensor_cores(compiled) == [True] * 4
    assert "sums split" in calls(compiled)[-1].plan["tile"]


def blocks():
    net = Net()
    x = net.relu(net.conv(net.input(2, 3, 12, 12), 16, 3))
    x = net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    y = net.relu(net.conv(net.relu(net.conv(x, 48, 1)), 48, 3, group=48))
    x = net.op("Add", x, net.conv(y, 16, 1))
    return net.model(net.classifier(net.conv(net.instance_norm(net.conv(x, 16, 3)), 24, 1), 10))


def test_float16_is_stored_between_layers_but_not_before_a_norm():
    compiled = check(blocks(), tolerance=3e-3, target=TARGET, precision="float16")
    assert on_tensor_cores(compiled) == [True, True, False, True, True, True, True]
    written = [call.spec.epilogue.dtype for call in calls(compiled)[:8]]
    assert written == ["float16"] * 5 + ["float32", "float16", "float32"]


def test_float32_stays_exact():
    assert not any(on_tensor_cores(check(blocks(), target=TARGET)))


def test_nan_reaches_only_the_outputs_that_read_it():
    net = Net(dtype=np.float16)
    model = net.model(net.conv(net.input(1, 3, 6, 6, name="x"), 9, 3))
    (inputs := inputs_for(model))["x"][0, 2, 5, 5] = np.nan
    check(model, inputs, target=TARGET)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_any_quantized_layer(seed):
    net = QuantizedNet(seed)
    for _ in range(8):
        test_layers.add_any_convolution(net)
    net.integer_matmul(
        net.activations(2, 5, 33, dtype="int8"), net.filters(net.drawn((33, 40), "int8"), 1)
    )
    found = on_tensor_cores(compiled := net.check(target=TARGET))
    assert {call.number_type for call in calls(compiled) if call.operations} == {"int8"}
    assert found[-1]
    assert sum(found) > 1


def test_quantized_residual_blocks():
    net = QuantizedNet()
    x = test_graphs.residual_blocks(net, np.int8)
    net.expect_quantized(net.dequantize(x), x.real)
    assert on_tensor_cores(net.check(target=TARGET)) == [True] * 4
