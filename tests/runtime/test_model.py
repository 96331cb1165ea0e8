import shlex
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax, te

import tvm_passes
from tests import reference
from tests.support import assert_close, function_of, inputs_for
from tvm_passes.compare.net import Net
from tvm_passes.runtime import threads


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


def aligned(x):
    return np.from_dlpack(tvm.runtime.tensor(x))


@pytest.mark.parametrize("form", [aligned, unaligned])
def test_large_outputs_share_memory_with_nothing(form):
    net = Net()
    x = net.input(64, 512, name="x")
    y, views = net.relu(x), [net.op("Identity", x), net.op("Flatten", x, axis=0)]
    graph = net.model(
        net.op("Abs", x), y, y, net.op("Flatten", y, axis=0), net.weights(200, 200), *views
    )
    model, values = tvm_passes.compile(graph), inputs_for(graph)["x"]
    given = form(values)
    outputs = [*model.run({"x": given}), *model.run({"x": given})]
    for y, want in zip(outputs, reference.evaluate(graph, {"x": values}) * 2, strict=True):
        assert_close(y, want)
        y[...] = np.nan
    assert_close(given, values)


def test_a_module_that_works_in_place_leaves_the_input_alone():
    x = te.placeholder((1 << 15,))
    double = te.create_prim_func([x, te.compute(x.shape, lambda i: x[i] * 2)], "int64")
    source, target = double.params
    body = tvm_ffi.structural_map(
        double.body, (tvm.ir.Var, lambda v: source if v.same_as(target) else v)
    )
    values = aligned(np.ones(1 << 15, np.float32))

    def build(x):
        name = relax.BlockBuilder.current().add_func(tvm.tirx.PrimFunc([source], body), "double")
        return relax.call_tir_inplace(name, [x], 0, x.ty)

    (y,) = tvm_passes.compile(function_of(build, x=values)).run({"x": values})
    assert (set(y), set(values)) == ({2}, {1})


def test_the_suggested_flag_is_one_word_to_a_shell(tmp_path):
    net = Net()
    model = tvm_passes.compile(net.model(net.relu(net.input("n", -1, name="it's $x;"))))
    with pytest.raises(tvm_passes.Error) as caught:
        model.save(tmp_path / "model.so")
    assert shlex.split(str(caught.value).rpartition(" or ")[2]) == [
        "--input-shape",
        "it's $x;=1,256",
    ]


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, np.inf),
        ("0::/a/b", {"a/cpu.max": "50000 100000\n", "a/b/cpu.max": "max 100000\n"}, 1),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/id",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300\n", "cpu,cpuacct/cpu.cfs_period_us": "100\n"},
            3,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, np.inf),
    ],
)
def test_a_containers_cpu_limit(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    quota = threads.cpu_quota(tmp_path)
    with (
        mock.patch.object(threads, "cpu_quota", return_value=quota),
        mock.patch("os.sched_getaffinity", return_value=range(64)),
    ):
        assert threads.thread_count(None) == min(cores, 64)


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
        ({"input_shapes": []}, "or be a list"),
        ({"input_shapes": [(1, 3, 40, 40)]}, "or be a list"),
        ({"input_shapes": [{}] * 65}, "over the limit of 64"),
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


def test_importing_needs_nothing_else():
    code = "import sys, tvm_passes; print({'numpy', 'tvm', 'onnx', 'typer'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
