"""Channels whose ranges are 1,000 times apart, behind each operator that gains can or cannot pass.

With one step for all of them the small ones are lost, and the result has under 15 dB. So has a
result whose gains were moved wrongly.
"""

import numpy as np
import pytest

from tests.cases.random_graphs import random_graph
from tvm_passes.quantization import ranges

from .support import Spread, operators, quantized, snr

NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def clip(net, x, low, high):
    return net.op("Clip", x, net.constant(low), net.constant(high))


def filled(net, x):
    pads = net.constant([0, 0, 1, 1] * 2, np.int64)
    return net.op("Pad", x, pads, net.constant(0.001))


BETWEEN = {
    "nothing": (0, lambda net, x: x),
    "relu": (0, Spread.relu),
    "leaky": (0, lambda net, x: net.op("LeakyRelu", x, alpha=0.2)),
    "prelu": (0, lambda net, x: net.op("PRelu", x, net.vector(x))),
    "relu6": (0, lambda net, x: clip(net, x, 0, 6)),
    "a clip that is often reached": (0, lambda net, x: clip(net, x, 0, 0.5)),
    "clip and pad": (0, lambda net, x: net.pad(clip(net, x, 0, 0.5), 1, "constant")),
    "max pool": (0, lambda net, x: net.pool(net.relu(x))),
    "average pool": (0, lambda net, x: net.pool(net.relu(x), "AveragePool")),
    "reflect": (0, lambda net, x: net.pad(net.relu(x), 1, "reflect")),
    "upsampling": (0, lambda net, x: net.upsample(net.relu(x), 2, **NEAREST)),
    "hard-swish": (1, lambda net, x: net.op("HardSwish", x)),
    "silu": (1, lambda net, x: net.op("Mul", x, net.op("Sigmoid", x))),
    "clip from below 0": (1, lambda net, x: clip(net, x, -0.01, 0.5)),
    "clip, then an average": (1, lambda net, x: net.pool(clip(net, x, 0, 0.5), "AveragePool")),
    "pad with a value": (1, lambda net, x: filled(net, net.relu(x))),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_gains_go_into_the_weights_only_where_that_is_exact(name):
    multiplies, between = BETWEEN[name]
    net = Spread()
    factors = net.factors(8)
    model = net.model(net.gathered(between(net, net.spread(net.image(), factors)), factors))
    result = quantized(model)
    assert snr(model, result) > 30
    assert (
        sum(".equalise" in n.name for n in result.model.graph.node if n.op_type == "Mul")
        == multiplies
    )


def test_without_equalising_the_same_model_is_lost(monkeypatch):
    monkeypatch.setattr(ranges, "_WORTH_EQUALISING", np.inf)
    net = Spread()
    factors = net.factors(8)
    model = net.model(net.gathered(net.relu(net.spread(net.image(), factors)), factors))
    assert snr(model, quantized(model)) < 15


def test_a_residual_stream_is_rounded_once_for_all_its_readers():
    net = Spread()
    factors = net.factors(8)
    x = net.relu(net.spread(net.image(), factors))
    y = net.relu(net.op("Add", x, net.spread(net.relu(net.gathered(x, factors, 3)), factors)))
    result = quantized(model := net.model(net.gathered(y, factors)))
    assert snr(model, result) > 30
    assert (operators(result)["QuantizeLinear"], operators(result)["Mul"]) == (4, 1)


def test_each_part_of_a_concat_takes_its_own_gains():
    net = Spread()
    x, factors = net.image(), net.factors(10)
    parts = net.relu(net.spread(x, factors[:4])), net.spread(x, factors[4:], 3)
    result = quantized(model := net.model(net.gathered(net.concat(*parts), factors)))
    assert snr(model, result) > 30
    assert operators(result)["Mul"] == 0


@pytest.mark.parametrize("kind", ["BatchNormalization", "InstanceNormalization"])
def test_a_norm_that_stays_takes_the_gains(kind):
    net = Spread()
    factors, rest = net.factors(4), (np.zeros(4), np.ones(4))[: 2 * (kind[0] == "B")]
    y = net.op(kind, net.image(), *map(net.constant, (factors, factors / 3, *rest)))
    result = quantized(model := net.model(net.gathered(net.relu(y), factors)))
    assert snr(model, result) > 30
    assert operators(result)["Mul"] == 0


@pytest.mark.parametrize("joined", [False, True])
def test_a_tensor_that_reaches_an_output_keeps_its_values(joined):
    net = Spread()
    factors = net.factors(8)
    x = net.relu(net.spread(net.image(), factors))
    y = net.gathered(x, factors)
    result = quantized(model := net.model(net.concat(x, y)) if joined else net.model(x, y))
    assert min(snr(model, result), result.report.snr_db) > 30
    assert list(result.report.outputs) == [x.name, y.name]


def test_gains_along_the_channels_do_not_pass_the_bias_of_a_product_along_the_last_axis():
    net = Spread()
    factors = net.factors(6)
    x = net.op("Mul", net.image(6), net.constant(factors[:, None, None]))
    y = net.op("Add", net.op("MatMul", x, net.weights(6, 6)), net.constant(np.zeros(6)))
    result = quantized(model := net.model(net.gathered(y, factors)), min_snr=30)
    assert [layer.int8 for layer in result.report] == [False, True]
    assert snr(model, result) > 30


def has_layer(seed):
    return any(node.op_type in ("Conv", "Gemm") for node in random_graph(seed).graph.node)


@pytest.mark.parametrize("seed", list(filter(has_layer, range(25))))
def test_any_graph_with_every_tensor_equalised(seed, monkeypatch):
    monkeypatch.setattr(ranges, "_WORTH_EQUALISING", 0)
    model = random_graph(seed, np.float32)
    assert snr(model, quantized(model)) > 22
