"""Operators without a kernel of ours, in the forms that TVM's converters miss."""

import numpy as np
import pytest

import tvm_passes
from tests.support import assert_close, check, inputs_for
from tvm_passes.compare.net import Net, Tensor


def whole(net, values):
    return net.constant(values, np.int64)


def run(net, *outputs, **inputs):
    return [y.tolist() for y in tvm_passes.compile(net.model(*outputs)).run(inputs)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_every_float_dtype(dtype):
    net = Net(dtype=dtype, opset=24)
    x = net.input(2, 5, 3, 4)
    check(
        net.model(
            net.op("Elu", x, alpha=0.5),
            net.op("Selu", x, alpha=1.5, gamma=2.0),
            net.op("Swish", x, alpha=2.0),
            net.op("LRN", x, size=4, alpha=0.5),
            net.op("LRN", x, size=13, alpha=0.25, beta=1.5, bias=2.0),
            net.op("LpNormalization", x, axis=1),
            net.op("LpNormalization", net.relu(x), p=1),
            net.op("LayerNormalization", x, net.weights(4), axis=2),
            net.op("Pow", x, whole(net, 2)),
            net.op("Tile", x, whole(net, [1, 2, 1, 2])),
            net.op("Einsum", x, x, equation="abij,acij->abc"),
        )
    )


def test_float16_squares_do_not_overflow():
    net = Net(dtype=np.float16)
    x = net.input(2, 8)
    model = net.model(net.op("ReduceL2", x), net.op("LayerNormalization", x, net.weights(8)))
    check(model, inputs_for(model, std=1000))


def test_slices():
    net, far = Net(), 2**63 - 1
    x = net.input(5, 6)
    bounds = [(1, far, 2), (-1, -far, -1), (-9, -far, -2), (far, 1, -3), (4, 2, 1), (0, far, far)]
    arguments = ([whole(net, [n]) for n in (start, end, -1, step)] for start, end, step in bounds)
    parts = [net.op("Slice", x, *given) for given in arguments]
    check(net.model(*parts, net.concat(*parts)), tolerance=0)


@pytest.mark.parametrize("opset", [7, 9])
def test_old_opsets_take_attributes(opset):
    net = Net(opset=opset)
    y = net.op("Slice", net.input(2, 1, 6), starts=[1, -4], ends=[9, -1], axes=[0, 2])
    check(net.model(net.op("Unsqueeze", net.op("Squeeze", y, axes=[1]), axes=[2, 0])))


def test_one_hot_and_the_oldest_top_k_with_an_input():
    net = Net(dtype=np.float16, opset=10)
    x = net.input(3, name="x")
    hot = net.op("OneHot", x, net.constant(3), net.constant([5, 7]), axis=0)
    best = net.op("TopK", x, whole(net, [2]))
    net.nodes[-1].output.append("places")
    want = [[[5, 5, 5], [7, 5, 5], [5, 5, 7]], [9, 2]]
    assert run(net, hot, best, x=np.float16([1, 9, 2])) == want


def test_dropout_keeps_everything():
    net = Net()
    y = net.op("Dropout", net.input(2, name="x"))
    net.nodes[-1].output.append("mask")
    assert run(net, y, Tensor("mask"), x=np.float32([3, 4])) == [[3, 4], [True, True]]


@pytest.mark.parametrize("opset", [10, 13])
def test_quantized_weights(opset):
    net = Net(opset=opset)
    parts = net.constant([1, 5], np.uint8), net.constant(0.5), net.constant(3, np.uint8)
    y = net.op("Add", net.input(2, name="x"), net.op("DequantizeLinear", *parts))
    assert run(net, y, x=np.float32([10, 20])) == [[9, 21]]


def test_integer_and_scalar_inputs_and_unused_ones():
    net = Net()
    a, b, _ = (net.input(name=name, dtype=np.int64) for name in "abc")
    net.op("Det", net.input(2, 2, name="d"))
    y = net.op("Div", a, b), net.op("Pow", a, b), a
    assert run(net, *y, a=-7, b=2, c=0, d=np.eye(2, dtype="f")) == [-3, 49, -7]


@pytest.mark.parametrize("centred", [0, 1])
def test_a_detector_that_keeps_some_of_its_boxes(centred):
    boxes = np.float32([[0, 0, 2, 2], [2, 2.2, 0, 0], [5, 5, 6, 6], [8, 8, 9, 9]])
    if centred:
        boxes = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, abs(boxes[:, 2:] - boxes[:, :2])])
    scores = np.float32([[[0.8, 0.9, 0.7, 0.6], [0.5, 0.1, 0.1, 0.1]]])
    net = Net()
    given = net.input(1, 4, 4, name="boxes"), net.input(1, 2, 4, name="scores")
    settings = whole(net, [2]), net.constant([0.5]), net.input(name="least")
    rows = net.op("NonMaxSuppression", *given, *settings, center_point_box=centred)
    kept = net.op("Gather", given[0], net.op("Gather", rows, whole(net, 2), axis=1), axis=1)
    sizes = net.op("Concat", net.op("Shape", rows, end=1), whole(net, [4]), axis=0)
    model = tvm_passes.compile(net.model(rows, net.op("Reshape", kept, sizes, allowzero=1)))
    for least, want in (0.3, [[0, 0, 1], [0, 0, 2], [0, 1, 0]]), (0.85, [[0, 0, 1]]), (1, []):
        rows, kept = model.run({"boxes": boxes[None], "scores": scores, "least": np.float32(least)})
        assert rows.tolist() == want
        assert_close(kept, boxes[rows[:, 2]])


def test_a_shape_that_arrives_at_run_time():
    net, x = Net(), np.arange(12, dtype="f").reshape(2, 6)
    sizes = net.input(3, name="sizes", dtype=np.int64)
    model = tvm_passes.compile(net.model(net.op("Reshape", net.input(2, 6, name="x"), sizes)))
    assert_close(model.run({"x": x, "sizes": [0, -1, 2]})[0], x.reshape(2, 3, 2))
    with pytest.raises(tvm_passes.Error, match="changes the number of elements"):
        model.run({"x": x, "sizes": [5, -1, 1]})
