import numpy as np
import pytest

import tvm_passes
from tests import reference, strategies
from tvm_passes.compare.net import Net

EDGES = [
    0.0,
    -0.0,
    1e-30,
    -1e-8,
    88.7,
    88.8,
    -87.4,
    -100,
    -110,
    1e30,
    -1e30,
    np.inf,
    -np.inf,
    np.nan,
]


@pytest.mark.parametrize("is_blocked", [False, True], ids=["fallback", "epilogue"])
@pytest.mark.parametrize("function", ["Exp", "Tanh", "Erf", "Sigmoid", "Relu"])
def test_functions_are_good_to_a_few_units_in_the_last_place(function, is_blocked):
    x = np.concatenate([np.linspace(-6, 6, 4000), np.linspace(-87, 88, 1010), EDGES])
    inputs = {"input1": x.astype(np.float32).reshape(1, 1, -1)}
    net = Net()
    x = net.input(1, 1, x.size)
    model = net.model(net.op(function, strategies.blocked(net, x) if is_blocked else x))
    (got,), (want,) = tvm_passes.compile(model).run(inputs), reference.evaluate(model, inputs)
    limits = np.finfo(np.float32)
    want = np.where(want > limits.max, np.inf, want)
    np.testing.assert_allclose(got, want, rtol=3 * limits.eps, atol=limits.tiny)
