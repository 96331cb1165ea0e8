import numpy as np
import pytest

import tvm_passes
from tests.support import check, inputs_for, kernels
from tvm_passes.compare.net import Net, Tensor


def network(kind="LSTM", cells=5, steps=4, optional=False, dtype=np.float32, **attributes):
    net, ways = Net(dtype=dtype), 2 if attributes.get("direction") == "bidirectional" else 1
    order = slice(None, None, -1 if attributes.get("layout") else 1)
    rows, states = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * cells, "hc" if kind == "LSTM" else "h"
    inputs = [net.input(*(steps, 3)[order], 6)]
    inputs += [net.constant(net.rng.normal(0, n**-0.5, (ways, rows, n))) for n in (6, cells)]
    if optional:
        inputs += [net.weights(ways, 2 * rows), net.constant([steps, 1, 2], np.int32)]
        inputs += [net.input(*(ways, 3)[order], cells) for _ in states]
        inputs += [net.constant(net.rng.normal(0, 0.5, (ways, 3 * cells))) for _ in states[1:]]
    y = net.op(kind, *inputs, hidden_size=cells, **attributes)
    net.nodes[-1].output.extend(states)
    return net.model(y, *map(Tensor, states))


COMMON = {
    "plain": {},
    "reverse": {"direction": "reverse", "optional": True, "cells": 16},
    "both-ways": {"direction": "bidirectional", "optional": True, "cells": 37},
    "batch-first": {"direction": "bidirectional", "optional": True, "layout": 1},
    "clipped": {"clip": 0.5, "optional": True},
    "float16": {"dtype": np.float16, "optional": True},
    "float64": {"dtype": np.float64, "steps": 1},
}
CASES = {
    **{
        f"{k}-{name}": COMMON[name] | {"kind": k} for k in ("LSTM", "GRU", "RNN") for name in COMMON
    },
    "coupled": {"clip": 0.5, "input_forget": 1, "optional": True},
    "reset-last": {"kind": "GRU", "linear_before_reset": 1, "optional": True, "cells": 20},
    "relu": {"kind": "RNN", "activations": ["Relu", "Tanh"], "direction": "bidirectional"},
    "activations": {
        "direction": "bidirectional",
        "activations": ["HardSigmoid", "Elu", "ScaledTanh", "Softsign", "LeakyRelu", "Affine"],
        "activation_alpha": [0.25, 0.5, 1.5, 0.125, 0.75],
        "activation_beta": [0.5, 0.75, 0.25],
    },
    "more-activations": {
        "activations": ["Softplus", "ThresholdedRelu", "Relu"],
        "activation_alpha": [0.25],
    },
}


@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(case):
    check(network(**CASES[case]))


def test_a_long_sequence_is_one_kernel():
    assert kernels(check(network(steps=2000))).count("lstm") == 1


def test_weights_and_lengths_that_arrive_at_run_time():
    net = Net()
    x, w, r = net.input(4, 2, 3), net.input(1, 8, 3), net.input(1, 8, 2)
    lengths = net.input(2, name="lengths", dtype=np.int32)
    model = net.model(net.op("LSTM", x, w, r, None, lengths, direction="reverse"))
    inputs = inputs_for(model) | {"lengths": np.int32([3, 0])}
    with pytest.raises(tvm_passes.Error, match="sequence_lens to be from 0 to 4"):
        check(model, inputs).run(inputs | {"lengths": np.int32([5, 1])})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"direction": "up"}, "unknown direction 'up'"), ({"activations": ["Tanh"]}, "needs 3 of")],
)
def test_bad_attributes(attributes, message):
    with pytest.raises(tvm_passes.Error, match=message):
        tvm_passes.compile(network(**attributes))
