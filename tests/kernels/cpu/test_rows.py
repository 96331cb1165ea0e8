"""Layer norm, RMS norm and softmax on rows that are hard to get right."""

import numpy as np
import pytest

import tvm_passes
from tests import reference
from tests.cases.tokens import Tokens
from tests.support import check, inputs_for, layers


@pytest.mark.parametrize("length", [37, 100_003])
def test_a_layer_norm_of_hard_rows(length):
    g = Tokens()
    model = g.model(g.op("LayerNormalization", g.input(5, length), g.constant(np.ones(length))))
    (x,) = (inputs := inputs_for(model)).values()
    x[0] += 1e4
    x[1] = 1234.567
    x[2, 0] = 1e5
    x[3] *= 1e-4
    x[4] = x[4] * 100 - 1e7
    compiled = tvm_passes.compile(model)
    assert layers(compiled) == ["layer_norm"]
    for got, want in zip(*compiled.run(inputs), *reference.evaluate(model, inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmax_keeps_to_each_row_what_is_not_finite(axis):
    g = Tokens()
    model = g.model(g.op("Softmax", g.input(19, 19), axis=axis))
    (x,) = (inputs := inputs_for(model, std=30)).values()
    rows = x if axis else x.T
    rows[0] = rows[1, 1:] = -np.inf
    rows[2, 18], rows[3, 0], rows[4] = np.nan, np.inf, 3e38
    assert layers(check(model, inputs)) == ["softmax"]


def test_the_squares_of_float16_do_not_overflow():
    g = Tokens(dtype=np.float16, opset=23)
    model = g.model(g.op("RMSNormalization", g.input(3, 700), g.random(700)))
    assert layers(check(model, inputs_for(model, std=5000))) == ["rms_norm"]


def test_what_only_looks_like_a_layer_norm_is_not_taken_for_one():
    g = Tokens()
    x = g.input(6, 6)
    centred = g.op("Sub", x, g.reduce("Mean", x, 0))
    square = g.with_number("Add", g.reduce("Mean", g.op("Mul", centred, centred), 1), 0.1)
    assert "layer_norm" not in layers(check(g.model(g.op("Div", centred, g.op("Sqrt", square)))))


def test_a_gelu_in_an_epilogue():
    x = np.r_[np.linspace(-9, 9, 4001), 1e-30, 1e30, -1e30, np.inf, -np.inf, np.nan]
    g, inputs = Tokens(), {"input1": x.astype(np.float32).reshape(1, 1, -1)}
    model = g.model(g.gelu(g.op("Conv", g.input(1, 1, x.size), g.constant([[[1]]]))))
    (got,), (want,) = tvm_passes.compile(model).run(inputs), reference.evaluate(model, inputs)
    np.testing.assert_array_equal(got[..., -3:], want[..., -3:])
    assert (np.abs(got[..., :-3] - want[..., :-3]) <= 6e-7 * np.abs(x[:-3])).all()
