"""Floats behave as IEEE 754 says, and float16 is rounded once for each run of arithmetic."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tvm_passes
from tests.support import TARGET, check, inputs_for
from tvm_passes.compare.net import Net

FLOATS = ["float16", "float32", "float64"]


def run(net, outputs, **inputs):
    return tvm_passes.compile(net.model(*outputs), TARGET).run(inputs)


@pytest.mark.parametrize("axes", [[-1], [1], [2, 3]], ids=str)
@pytest.mark.parametrize("square", ["Pow", "Mul"])
def test_a_float16_norm_that_is_spelled_out_does_not_overflow(axes, square):
    net = Net(dtype=np.float16)
    x, axes = net.input(2, 6, 5, 40), net.constant(axes, np.int64)
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes))
    squares = net.op(square, centred, net.constant(2) if square == "Pow" else centred)
    variance = net.op("Add", net.op("ReduceMean", squares, axes), net.constant(1e-3))
    y = net.op("Div", centred, net.op("Sqrt", variance))
    model = net.model(y, net.conv(net.op("Mul", y, net.weights(40)), 4, 1))
    check(model, inputs_for(model, mean=900, std=700))


def test_a_cast_that_the_model_asks_for_still_rounds():
    net, x = Net(), np.float32([1e5, 1 + 2**-12, 1 + 2**-9])
    given, kinds = net.input(3, name="x"), (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    outputs = [net.op("Cast", net.op("Cast", given, to=to), to=1) for to in kinds]
    half, brain = run(net, outputs, x=x)
    assert half.tolist() == [np.inf, 1, 1 + 2**-9]
    assert brain.tolist() == [99840, 1, 1]


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_a_constant_of_eight_bit_floats(name):
    net, stored = Net(), np.array([0.5, -3, 2**-8], getattr(ml_dtypes, f"float8_{name}"))
    weights = net.op("Cast", net.constant(stored, stored.dtype), to=1)
    (y,) = run(net, [net.op("Mul", net.input(3, name="x"), weights)], x=np.float32([2, 2, 2]))
    assert y.tolist() == [1, -6, 2**-7]


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_passes_through_relu_wherever_it_is_fused(dtype):
    net, x = Net(dtype=dtype), np.array([np.nan, -1, 2], dtype).reshape(1, 1, 3)
    given, one = net.input(1, 1, 3, name="x"), net.constant([[[1]]])
    before = given, net.op("Conv", given, one), net.op("Transpose", given), net.op("Floor", given)
    for y in run(net, map(net.relu, before), x=x):
        np.testing.assert_array_equal(y.ravel(), [np.nan, 0, 2])


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_floats_are_not_simplified_as_real_numbers(dtype):
    net, x = Net(dtype=dtype), np.array([np.nan, np.inf, 0.3, -2.5], dtype)
    given, big = net.input(4, name="x"), net.constant(2.0**60)
    outputs = [
        net.op("Sub", given, given),
        net.op("Mul", given, net.constant(0)),
        net.op("Sub", net.op("Add", given, big), big),
        net.op("Equal", given, given),
        net.op("Equal", net.op("Add", given, big), big),
        net.op("Not", net.op("Less", given, net.constant(0))),
        net.op("Not", net.op("Equal", given, net.op("Abs", given))),
    ]
    with np.errstate(invalid="ignore"):
        wants = (
            x - x,
            x * 0,
            x + 2.0**60 - 2.0**60,
            x == x,
            x + 2.0**60 == 2.0**60,
            ~(x < 0),
            x != abs(x),
        )
    for got, want in zip(run(net, outputs, x=x), wants, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("kind", ["And", "Or", "Xor"])
def test_logic_on_comparisons_that_broadcast(kind):
    net, a, b = Net(), np.float32([[1], [-1], [np.nan], [0], [2]]), np.float32([1, 0, -1, 3, 0])
    given = net.input(5, 1, name="a"), net.input(5, name="b")
    flags = [net.op("Cast", x, to=onnx.TensorProto.BOOL) for x in given]
    signs = [net.op("Less", x, net.constant(0)) for x in given]
    function = getattr(np, f"logical_{kind.lower()}")
    got = run(net, [net.op(kind, *flags), net.op(kind, *signs)], a=a, b=b)
    np.testing.assert_array_equal(got, [function(a, b), function(a < 0, b < 0)])


@pytest.mark.parametrize("place", ["factor", "pad"])
def test_the_two_zeros_get_kernels_of_their_own(place):
    for zero in 0.0, -0.0:
        net = Net()
        x = net.input(1, 1, 2, name="x")
        if place == "pad":
            x = net.op("Pad", x, net.constant([0, 0, 2, 0, 0, 0], np.int64), net.constant(zero))
        y = net.op("MaxPool", x, kernel_shape=[1])
        y = net.op("Mul", y, net.constant(zero)) if place == "factor" else y
        (got,) = run(net, [net.op("Div", net.constant(1), y)], x=np.ones((1, 1, 2), "f"))
        assert got.flat[0] == np.copysign(np.inf, zero)
