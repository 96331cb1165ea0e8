import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm

import tvm_passes
from tests import reference
from tests.support import assert_close, inputs_for
from tvm_passes.compare.net import Net


def network(*shape):
    net = Net()
    return net.model(net.relu(net.batch_norm(net.conv(net.input(*shape, name="x"), 16, 3))))


ONNX = network(1, 3, 40, 40)
X = inputs_for(ONNX)["x"]


@pytest.fixture(scope="module")
def model():
    return tvm_passes.compile(ONNX)


def expected(x):
    return reference.evaluate(ONNX, {"x": x})[0]


def unaligned(x):
    array = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    array[:] = x
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "form", [np.asfortranarray, unaligned, tvm.runtime.tensor, lambda x: x.astype(">f4")]
)
def test_any_form_of_array(model, form):
    assert_close(model.run({"x": form(X)})[0], expected(X))


def test_an_output_is_the_callers_to_keep(model):
    (first,) = model.run({"x": X})
    model.run({"x": -X})
    assert_close(first, expected(X))


def test_calls_from_several_threads(model):
    inputs = [X + np.float32(i) for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: model.run({"x": x})[0], inputs * 10))
    for y, want in zip(results, [*map(expected, inputs)] * 10, strict=True):
        assert_close(y, want)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (X, "must be a dict"),
        ({}, "'x' is missing"),
        ({"x": X, "y": X}, "no input 'y'"),
        ({"x": X.astype(np.float64)}, "must be float32, not float64"),
        ({"x": X[0]}, r"shape \(1, 3, 40, 40\), not \(3, 40, 40\)"),
    ],
)
def test_bad_inputs(model, inputs, message):
    with pytest.raises(tvm_passes.Error, match=message):
        model.run(inputs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": 3}, "not int"),
        ({"model": "absent.onnx"}, "absent.onnx as ONNX: No such file"),
        ({"threads": 0}, "threads must be"),
        ({"zero_variance": "drop"}, "zero_variance must be"),
        ({"input_shapes": {"x": (2, 3, 40, 40)}}, "must have the shape"),
        ({"input_shapes": {"x": (1.5, 3)}}, "whole numbers"),
        ({"input_shapes": {"image": (1,)}}, "no input 'image'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tvm_passes.Error, match=message):
        tvm_passes.compile(**{"model": ONNX} | arguments)


def test_open_dimensions_are_built_for_on_first_use(tmp_path):
    model = tvm_passes.compile(network("batch", 3, "height", -1))
    assert model.report.batch_norms[0].action == "folded"
    for x in X[:, :, :5], np.concatenate([X, -X]), X[:, :, :5]:
        assert_close(model.run({"x": x})[0], expected(x))
    with pytest.raises(tvm_passes.Error, match=r"input_shapes=.*--input-shape x=1,3,"):
        model.save(tmp_path / "model.so")


def test_input_shapes_fix_them(tmp_path):
    tvm_passes.compile(network("n", 3, "h", "w"), input_shapes={"x": X.shape}).save(
        tmp_path / "m.so"
    )
    assert_close(tvm_passes.load(tmp_path / "m.so").run({"x": X})[0], expected(X))


def test_each_model_has_its_own_threads_and_the_caller_keeps_its_cpus():
    def run_all():
        """In a new thread, whose pool no other test has made."""
        counts = []
        for model in models:
            model.run({"x": X})
            counts.append(tvm.runtime.num_threads())
        return counts, os.sched_getaffinity(0)

    cpus = os.sched_getaffinity(0)
    models = [tvm_passes.compile(ONNX, threads=threads) for threads in (1, None, 1, 1000)]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_all).result() == ([1, len(cpus), 1, len(cpus)], cpus)


def test_importing_needs_only_numpy_and_tvm():
    code = "import sys, tvm_passes; print({'onnx_ir', 'onnxruntime', 'typer'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
