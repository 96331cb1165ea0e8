"""Wherever data chooses an address or a divisor, a bad value is an `Error`."""

import numpy as np
import pytest

import tvm_passes
from tests.support import TARGET
from tvm_passes.compare.net import Net

X = np.arange(1, 7).reshape(3, 2)
IMAGES = np.arange(2, dtype="f").reshape(2, 1, 1, 1) + np.ones((2, 1, 2, 2), "f")
BOX = np.float32([[0, 0, 1, 1]])
CASES = {
    # Inputs, with None for the one that is checked; attributes; good values, result, bad values.
    "Gather": ([X, None], {}, [-1, 0], [[5, 6], [1, 2]], [[0, 1 << 40], [3, 0], [0, -4]]),
    "GatherElements": ([X, None], {}, [[2, -3]], [[5, 2]], [[[-4, 0]], [[0, 3]]]),
    "GatherND": ([X, None], {}, [[2, -1]], [6], [[[0, 2]], [[-4, 0]]]),
    "ScatterElements": (
        *([X, None, np.array([[8, 9]])], {}),
        *([[-1, 0]], [[1, 9], [3, 4], [8, 6]], [[[3, 0]], [[0, -(1 << 33)]]]),
    ),
    "ScatterND": (
        *([X, None, np.array([9])], {"reduction": "add"}),
        *([[1, -1]], [[1, 2], [3, 13], [5, 6]], [[[1, 2]], [[-4, 0]]]),
    ),
    "MaxUnpool": (
        *([np.float32([[[5, 6]]]), None], {"kernel_shape": [2], "strides": [2]}),
        *([[[1, 2]]], [[[0, 5, 6, 0]]], [[[[1, 4]]], [[[-1, 2]]]]),
    ),
    "Compress": (
        *([X, None], {"axis": 1}),
        *([False, True, False], [[2], [4], [6]], [[False, True, True]]),
    ),
    "RoiAlign": ([IMAGES, BOX, None], {}, [1], [[[[2]]]], [[2], [-1]]),
    "Div": ([X, None], {}, [1, -2], [[1, -1], [3, -2], [5, -3]], [[1, 0]]),
    "Mod": ([X, None], {}, [2, 3], [[1, 2], [1, 1], [1, 0]], [[0, 1]]),
}


@pytest.mark.parametrize("kind", CASES)
def test_bad_values_are_refused_and_the_model_stays_usable(kind):
    inputs, attributes, good, want, bad_ones = CASES[kind]
    net, good = Net(), np.array(good)
    feed = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    others = {name: net.input(*x.shape, name=name, dtype=x.dtype) for name, x in feed.items()}

    def compiled(checked):
        given = (others.get(f"x{i}", checked) for i in range(len(inputs)))
        return tvm_passes.compile(net.model(net.op(kind, *given, **attributes)), TARGET)

    model = compiled(net.input(*good.shape, name="i", dtype=good.dtype))
    for bad in bad_ones:
        with pytest.raises(tvm_passes.Error, match=f"failed to run: {kind} '{kind.lower()}1' "):
            model.run(feed | {"i": np.array(bad)})
        with pytest.raises(tvm_passes.Error, match=f"^{kind} '"):
            compiled(net.constant(bad, good.dtype))
    assert model.run(feed | {"i": good})[0].tolist() == want


def test_a_saved_library_checks_indices_too(tmp_path):
    net = Net()
    y = net.op("Gather", net.weights(3), net.input(name="i", dtype=np.int32))
    tvm_passes.compile(net.model(y)).save(tmp_path / "model.so")
    with pytest.raises(tvm_passes.Error, match="its indices to be from -3 to 2"):
        tvm_passes.load(tmp_path / "model.so").run({"i": np.int32(3)})


def test_a_name_in_a_message_stays_text():
    net, name = Net(), '/6/6_0/a"b\\n%s */ é\n'
    x = net.op("Relu", net.input(3, name="9 x;"), name=f"{name}1")
    y = net.op("Gather", net.op("Softmax", x), net.input(name="int", dtype=np.int32), name=name)
    model, x = tvm_passes.compile(net.model(y), TARGET), np.float32([1, 1, 1])
    assert model.run({"9 x;": x, "int": np.int32(2)})[0] == pytest.approx(1 / 3)
    with pytest.raises(tvm_passes.Error) as caught:
        model.run({"9 x;": x, "int": np.int32(3)})
    assert repr(name) in str(caught.value)


def test_two_sizes_that_depend_on_the_data_must_agree():
    net = Net(dtype=np.int64)
    rows = [net.op("NonZero", net.input(4, name=name)) for name in "ab"]
    y = net.op("Add", net.op("Concat", *rows, axis=0, name="both"), net.constant([[10], [20]]))
    model = tvm_passes.compile(net.model(y))
    assert model.run({"a": [1, 0, 1, 0], "b": [0, 1, 0, 1]})[0].tolist() == [[10, 12], [21, 23]]
    with pytest.raises(tvm_passes.Error, match="Concat 'both' has inputs whose shapes do not fit"):
        model.run({"a": [1, 1, 1, 0], "b": [0, 1, 0, 0]})


@pytest.mark.parametrize(("kind", "total"), [("CumSum", np.cumsum), ("CumProd", np.cumprod)])
def test_a_scan_of_an_axis_that_turns_out_empty_writes_nothing(kind, total):
    """The rows are long, so that writing a first one would not go unnoticed."""
    net, x = Net(opset=26), np.full((3, 1 << 20), 2, "f")
    inputs = net.input(*x.shape, name="x"), net.input(3, name="kept", dtype=bool)
    rows = net.op("Compress", *inputs, axis=0)
    model = tvm_passes.compile(net.model(net.op(kind, rows, net.constant(0, np.int64))))
    for kept in np.array([[0, 0, 0], [1, 0, 1]], bool):
        np.testing.assert_array_equal(model.run({"x": x, "kept": kept})[0], total(x[kept], 0))
