"""Ranges, the rounding of weights, the bias, and the choice of float layers."""

import json

import numpy as np
import pytest
from onnx import numpy_helper

from tests import reference
from tvm_passes.compare import peers
from tvm_passes.quantization import choice

from .support import Spread, quantized, samples, snr, stored


def with_inputs(model, change, count=20, seed=0):
    return [{k: np.float32(change(x)) for k, x in s.items()} for s in samples(model, count, seed)]


def test_a_dead_channel_sets_no_range():
    """It is always 0. Its variance of 0 makes its folded weights 300 times as large as the others,
    and the next layer's weights for it are 1,000 times as large."""
    net = Spread()
    weights = net.drawn(8, 4, 3)
    weights[0] = 0
    x = net.relu(net.op("Conv", net.image(), net.constant(weights), channels=8, pads=[1] * 4))
    variance, alive = np.float32([0, *[1] * 7]), np.float32([1e-3, *[1] * 7])
    x = net.bn(
        net.conv(x, 8, 3, group=8), signed=False, mean=0, beta=alive - 0.01, variance=variance
    )
    model = net.model(net.gathered(net.relu(x), alive))
    assert snr(model, quantized(model)) > 30


def test_a_channel_that_is_always_large_and_is_never_read_sets_no_range():
    net = Spread()
    bias = net.constant([1e4, *[0] * 7])
    x = net.relu(net.op("Conv", net.image(), net.weights(8, 4, 1, 1), bias, channels=8))
    model = net.model(net.gathered(x, np.array([np.inf, *[1] * 7])))
    assert snr(model, quantized(model)) > 33


def test_a_layer_of_zeros_and_an_input_of_zeros_keep_their_bias():
    net = Spread()
    zeros = net.constant(np.zeros((4, 4, 1, 1)))
    x = net.relu(net.op("Conv", net.image(), zeros, net.constant([-1, -2, 0, -1])))
    model = net.model(net.conv(x, 4, 3, bias=True))
    assert snr(model, quantized(model)) > 100


def test_a_rare_large_value_is_clipped_if_that_costs_less():
    net = Spread()
    model = net.model(net.point(net.image(4, 128, 128)))
    given = samples(model)
    for sample in given[::5]:
        sample["input1"][0, 0, 0, 0] = 30
    assert 255 * stored(quantized(model, given), "input1.scale") < 30


def test_weights_make_up_for_one_another_where_inputs_are_alike():
    net = Spread()
    model = net.model(net.point(net.image(64), 16))
    result = quantized(model, with_inputs(model, lambda x: x[:, :1] + x / 50))
    exact = numpy_helper.to_array(model.graph.initializer[0]).reshape(16, 64)
    scales = stored(result, "conv1.weight.scale")[:, None]
    whole = stored(result, "conv1.weight").reshape(16, 64)
    # The channels are nearly equal, so what counts is the sum of a row's errors.
    ours, nearest = ((q - exact / scales).sum(1) for q in (whole, np.rint(exact / scales)))
    assert np.linalg.norm(ours) < np.linalg.norm(nearest) / 4


@pytest.mark.parametrize(
    "window",
    [
        {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
    ],
)
def test_the_bias_takes_the_mean_of_the_error(window):
    """A large mean makes each weight's error a constant one, except where its tap reads padding."""
    net = Spread()
    model = net.model(net.op("Conv", net.image(8), net.weights(8, 1, 3, 3), group=8, **window))
    result = quantized(model, with_inputs(model, lambda x: x / 10 + 10, 40))
    given = with_inputs(model, lambda x: x / 10 + 10, 40, seed=1)
    got, want = ([reference.evaluate(m, x)[0] for x in given] for m in (result.model, model))
    errors = np.concatenate(got) - np.concatenate(want)
    assert np.linalg.norm(errors.mean((0, 2, 3))) < 0.1 * np.linalg.norm(errors.std((0, 2, 3)))


@pytest.mark.parametrize("channels", [3, 16])
def test_no_runtime_saturates(channels, tmp_path):
    """Large weights and inputs of one sign are the worst case for `vpmaddubsw`."""
    net = Spread()
    weights = net.constant(net.rng.uniform(0.7, 1, (16, channels, 3, 3)))
    x = net.relu(net.op("Conv", net.image(channels), weights, channels=16))
    model = net.model(net.point(x))
    given = with_inputs(model, lambda x: 1 - np.abs(x) / 10)
    result = quantized(model, given)
    whole = stored(result, "conv1.weight").astype(int)
    rows = whole.transpose(0, 2, 3, 1).reshape(16, -1)[:, :26]
    assert 100 < np.abs(rows.reshape(16, -1, 2).sum(2)).max() <= 128
    (path := tmp_path / "int8.onnx").write_bytes(result.model.SerializeToString())
    pytest.importorskip("openvino")
    for run in peers.onnx_runtime(path, 1), peers.openvino(path, 1, given[0]):
        assert snr(model, result, given, run) > 40


def fragile(channels):
    """The first layer finds small differences between large inputs, which rounding destroys."""
    net = Spread()
    weights = net.drawn(channels, 4, 1)
    x = net.op(
        "Conv",
        net.image(),
        net.constant(50 * (weights - weights.mean(1, keepdims=True))),
        channels=channels,
    )
    model = net.model(net.point(net.relu(net.point(net.relu(x), 96)), 96))
    return model, with_inputs(model, lambda x: x[:, :1] + x / 50)


def test_the_costliest_layer_stays_in_float32():
    model, given = fragile(32)
    result = quantized(model, given, min_snr=None)
    first, *others = report = result.report
    assert [layer.int8 for layer in report] == [False, True, True]
    assert first.alone_db < 15 < 30 < min(layer.alone_db for layer in others)
    assert f"{first.alone_db:.1f} dB" in first.reason
    assert report.snr_db == pytest.approx(snr(model, result, given), abs=1.5)
    assert report.int8_share == pytest.approx(1 - 4 * 32 / (4 * 32 + 32 * 96 + 96 * 96))
    assert report.warnings == ()


def test_a_poor_result_is_called_poor_and_names_its_costliest_layer():
    model, given = fragile(32)
    result = quantized(model, given, min_snr=0)
    (warning,) = result.report.warnings
    assert warning.startswith("the result is poor")
    assert "'conv1'" in warning
    assert result.report.snr_db == pytest.approx(snr(model, result, given), abs=1.5)
    assert json.loads(json.dumps(result.report.to_dict(), allow_nan=False))["warnings"] == [warning]


def test_min_snr_trades_speed_for_accuracy():
    model, given = fragile(32)
    reports = [quantized(model, given, min_snr=db).report for db in (0, 25, 38, 100)]
    assert [sum(layer.int8 for layer in report) for report in reports] == [3, 2, 1, 0]
    assert all(report.snr_db >= report.min_snr for report in reports)
    assert "no layer is in int8" in reports[-1].warnings[0]


@pytest.mark.parametrize(("total", "left"), [(0.005, 1), (0.5, 4)])
def test_by_default_few_multiplies_stay_in_float32_and_more_if_the_model_is_poor(total, left):
    class Layer:
        def __init__(self, size):
            self.weights = np.empty(size)

    layers = [*(Layer(1) for _ in range(19)), Layer(1000)]
    costs, work = dict.fromkeys(layers, total / 20), dict.fromkeys(layers, 1)
    int8 = choice.choose_int8(costs, work, lambda some: len(some) * total / 20, None)
    assert len(int8) == 20 - left


def test_each_layers_ratio_is_that_of_its_own_output():
    net = Spread()
    factors = net.factors(8)
    x = net.spread(net.image(), factors)
    whole, first = net.model(net.gathered(net.relu(x), factors)), net.model(x)
    layer = quantized(whole).report[0]
    assert layer.snr_db == pytest.approx(snr(first, quantized(first)), abs=2)
