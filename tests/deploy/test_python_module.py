"""A bundle's `NAME.py`, and the other files that are left out if the user has their own."""

import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tvm_passes
from tests.cases.detectors import Graph
from tests.deploy.support import bundle_of, imported, run, write
from tvm_passes.deploy import cpu
from tvm_passes.deploy.bundle import cpu_check, names

ODD = "x\"'''\n\\ @@name é"
X = np.arange(1 << 17, dtype=np.float32).reshape(256, -1)
INPUTS = {ODD: X, "flag": np.bool_(True), "half": np.float16([1, 2]), "i": np.int64(1)}


def adding(number):
    g = Graph()
    x, flag, half, i = (g.input(*x.shape, name=k, dtype=x.dtype) for k, x in INPUTS.items())
    return g.model(g.Add(x, number), g.Not(flag), g.Gather(half, i))


@pytest.fixture(scope="module")
def bundle():
    return bundle_of(adding(1.0), threads=2)


@pytest.fixture(scope="module")
def folder(bundle, tmp_path_factory):
    write(bundle, path := tmp_path_factory.mktemp("a folder"))
    return path


@pytest.fixture(scope="module")
def module(folder):
    return imported(folder / "model.py")


def test_any_layout_and_dtype_from_several_threads(module):
    model = module.Model(threads=2)
    layouts = [np.asfortranarray(X), X[::-1], X.astype(">f4"), np.broadcast_to(X[3], X.shape)] * 8
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda x: model.run(INPUTS | {ODD: x}), layouts)]
    for x, (y, flag, half) in zip(layouts, results, strict=True):
        np.testing.assert_array_equal(y, x + 1)
        assert (flag.dtype, flag.tolist(), half.dtype, half.tolist()) == (bool, False, "f2", 2)


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ([X], "must be a dict"),
        ({ODD: X}, "'flag' is missing"),
        (INPUTS | {"y": X}, "has no input 'y'"),
        (INPUTS | {"half": np.float32([1, 2])}, "must be float16, not float32"),
        (INPUTS | {ODD: X.T}, r"must have the shape \(256, 512\), not \(512, 256\)"),
        (INPUTS | {"i": 2}, "an index or a size out of range"),
    ],
)
def test_bad_inputs(module, inputs, problem):
    with pytest.raises(module.Error, match=problem):
        module.Model().run(inputs)


def arrays_for(module):
    return [np.full(port.shape, 7, port.dtype) for port in module.OUTPUTS]


@pytest.mark.parametrize("order", "CF")
def test_the_callers_arrays_are_written_and_returned(module, order):
    out = [X.copy(order), *arrays_for(module)[1:]]
    results = module.Model().run(INPUTS | {ODD: out[0]}, out=out)
    assert [*map(id, results)] == [*map(id, out)]
    np.testing.assert_array_equal(out[0], X + 1)
    assert (out[1], out[2]) == (False, 2)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda y, a, b: y, "must be a list with an array for each"),
        (lambda y, a, b: [y, a], "must be a list with an array for each"),
        (lambda y, a, b: [y, True, b], "must be a numpy array, not bool"),
        (lambda y, a, b: [y.astype(">f4"), a, b], "must be float32, not >f4"),
        (lambda y, a, b: [y[1:], a, b], r"must have the shape \(256, 512\), not \(255"),
        (lambda y, a, b: [as_strided(y, y.shape, (0, 4)), a, b], "not be broadcast"),
        (lambda y, a, b: [np.broadcast_to(y, y.shape), a, b], "must be writable"),
        (lambda y, a, b: [y, a, np.ndarray((), "f2", y)], "overlap"),
    ],
)
def test_bad_arrays_for_the_outputs_are_not_written(module, spoil, problem):
    out = arrays_for(module)
    with pytest.raises(module.Error, match=problem):
        module.Model().run(INPUTS, out=spoil(*out))
    assert (out[0] == 7).all()


def test_closing_or_dropping_a_model_ends_its_threads(module):
    gc.collect()
    with mock.patch.object(
        module._library(), "model_stop", wraps=module._library().model_stop
    ) as stop:
        with module.Model(2) as model:
            assert stop.call_count == 0
        assert stop.call_count == 1
        module.Model(2)
        assert stop.call_count == 2
    with pytest.raises(module.Error, match="closed"):
        model.run(INPUTS)


def test_with_numpy_alone_and_after_a_fork(folder):
    script = """
import os, sys, numpy, model
assert not {"tvm", "tvm_passes", "onnx"} & set(sys.modules)
started = model.Model(2)
inputs = {port.name: numpy.ones(port.shape, port.dtype) for port in model.INPUTS}
child = os.fork()
assert (started.run(inputs)[0] == 2).all()
started.close()
sys.exit(child and os.waitstatus_to_exitcode(os.wait()[1]))
"""
    subprocess.run([sys.executable, "-B", "-c", script], cwd=folder, check=True, timeout=60)


def test_a_new_build_in_the_same_place_is_the_one_that_runs(bundle, folder, tmp_path):
    for number, each in (1, bundle), (2, bundle_of(adding(2.0), threads=1)):
        write(each, tmp_path)
        assert imported(tmp_path / "model.py").Model().run(INPUTS)[0][0, 0] == number
    shutil.copy(folder / "model.py", tmp_path)
    with pytest.raises(Exception, match="from different builds"):
        imported(tmp_path / "model.py").Model()


def test_a_cpu_that_lacks_an_instruction_set_is_named(tmp_path):
    lacking = {"model-cpu.h": 'static const char *lacking_feature(void) { return "one"; }\n'}
    with mock.patch.object(cpu_check, "files", return_value=lacking):
        write(bundle := bundle_of(adding(1.0)), tmp_path)
    module, target = imported(tmp_path / "model.py"), tvm_passes.target("host")
    problem = rf"CPU lacks instructions .* {target.attrs['mcpu']} \({cpu.features(target)[0]}, "
    with pytest.raises(module.Error, match=problem):
        module.Model()
    with pytest.raises(tvm_passes.Error, match=problem):
        run(bundle, INPUTS)


def test_a_users_own_files_are_left_and_named(bundle, tmp_path):
    for name in "model.py", "CMakeLists.txt":
        (tmp_path / name).write_text("# Mine\n# Written by tvm-passes, at first\n")
    remarks = "\n".join(bundle.remarks(write(bundle, tmp_path)))
    for name in "model.py", "CMakeLists.txt":
        assert (tmp_path / name).read_text().startswith("# Mine")
        assert f"Left {name} as it is" in remarks
    assert "include(model.cmake)" in remarks
    assert {"model.cmake", "libmodel.a"} <= set(os.listdir(tmp_path))


def test_a_module_hides_no_other():
    modules = map(names.python_module, ("numpy", "ctypes", "class", "random", "yolo"))
    assert [*modules] == ["numpy_", "ctypes_", "class_", "random_", "yolo"]
