"""One C bundle for several shapes of its inputs."""

import re
import subprocess

import numpy as np
import pytest

import tvm_passes
from tests import reference
from tests.deploy.support import bundle_of, imported, write
from tests.support import assert_close, examples
from tvm_passes.compare.net import Net
from tvm_passes.deploy import device, toolchain
from tvm_passes.deploy.bundle.stages import Stage
from tvm_passes.deploy.bundle.written import Written

WIDTHS = 8, 24, 12
SHAPES = [{"x": (1, 4, 6, width)} for width in WIDTHS]
INPUTS = [{"x": np.random.default_rng(0).standard_normal(s["x"], np.float32)} for s in SHAPES]


def strips():
    """Its last layer holds nearly all the weights, and is the same for any width."""
    net = Net()
    y = net.relu(net.conv(net.input(1, 4, 6, "width", name="x"), 16, 3, 2))
    return net.model(y, net.classifier(y, 1000))


MODEL = strips()


@pytest.fixture(scope="module")
def bundle():
    return bundle_of(MODEL, threads=2, shapes=SHAPES)


@pytest.fixture(scope="module")
def folder(bundle, tmp_path_factory):
    write(bundle, path := tmp_path_factory.mktemp("shapes"))
    return path


def assert_right(outputs, inputs):
    for got, want in zip(outputs, reference.evaluate(MODEL, inputs), strict=True):
        assert_close(got, want)


def test_the_shapes_share_weights_code_and_one_arena(bundle):
    memory, widest = bundle.memory, bundle_of(MODEL, threads=2, shapes=SHAPES[1]).memory
    assert memory.weights.stored_bytes < 1.1 * widest.weights.stored_bytes
    assert memory.live_bytes == widest.live_bytes
    assert memory.arena_bytes < 1.1 * widest.arena_bytes
    stages = [{s.action for s in p.steps if isinstance(s.action, Stage)} for p in memory.programs]
    assert set() < stages[0] & stages[1] & stages[2] < stages[0]


def test_kernels_that_differ_only_in_a_tiny_constant_stay_apart():
    net = Net()
    xs = net.input(4), net.input(4)
    model = net.model(
        *(net.op("LeakyRelu", x, alpha=a) for x, a in zip(xs, (1e-20, 2e-20), strict=True))
    )
    inputs = [np.full(4, -1e20, np.float32)] * 2
    compiler = toolchain.find(tvm_passes.target("host"))
    outputs, _ = device.run(bundle_of(model), compiler, device.Device("here"), inputs)
    assert_close(np.stack(outputs), np.float64([[-1] * 4, [-2] * 4]))


def test_python_picks_the_shape_from_its_inputs(folder):
    module = imported(folder / "model.py")
    assert [shape.inputs[0].shape[3] for shape in module.SHAPES] == list(WIDTHS)
    with module.Model(2) as model:
        for inputs in *INPUTS, INPUTS[0]:
            assert_right(model.run(inputs), inputs)
        out = [np.full(port.shape, np.nan, port.dtype) for port in module.SHAPES[2].outputs]
        model.run(INPUTS[2], out=out)
        assert_right(out, INPUTS[2])
        with pytest.raises(module.Error, match=r"not compiled for .*9\).* but for .*8\).*24.*12"):
            model.run({"x": np.zeros((1, 4, 6, 9), np.float32)})


def test_the_header_and_the_manuals_example(folder, tmp_path):
    header = (folder / "model.h").read_text()
    macros = dict(re.findall(r"#define MODEL_(\w+) (.+)", header))
    assert (macros["BUNDLE_FORMAT"], macros["SHAPES"]) == ("3", "3")
    assert (macros["INPUT0_COUNT_0"], macros["INPUT0_MAX_COUNT"]) == ("192", "576")
    assert macros["OUTPUT0_SHAPE_2"] == "{1, 16, 3, 6}"
    (tmp_path / "main.c").write_text(examples("c", "docs/calling.md")[0])
    flags = "-std=c99", "-Wall", "-pedantic", "-Werror", f"-I{folder}"
    libraries = folder / "libmodel.a", "-pthread", "-lm"
    subprocess.run(["gcc", *flags, "main.c", *libraries], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0


def test_the_example_takes_a_shapes_number(folder, tmp_path):
    flags = "CFLAGS=-std=c99 -Wall -pedantic -Werror"
    subprocess.run(["make", "-s", flags], cwd=folder, check=True)
    INPUTS[1]["x"].tofile(tmp_path / "x")

    def example(number):
        command = folder / "model_example", "-s", number, "x", "0", "1"
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert example("1").returncode == 0
    for i, want in enumerate(reference.evaluate(MODEL, INPUTS[1])):
        assert_close(np.fromfile(tmp_path / str(i), np.float32), want.ravel())
    assert "must be exactly 768 bytes" in example("0").stderr
    for number in "3", "-1", "wide":
        assert "-s takes a number from 0 to 2" in example(number).stderr


def test_a_bundle_that_was_written_before_runs_any_of_its_shapes(folder):
    written, given = Written.of(folder / "libmodel.so", 2), [INPUTS[2], INPUTS[0]]
    where = toolchain.find(tvm_passes.target("host")), device.Device("here")
    results = device.run_each(written, *where, [[x["x"]] for x in given], timed_runs=2)
    for (outputs, seconds), inputs in zip(results, given, strict=True):
        assert_right(outputs, inputs)
        assert len(seconds) == 2


def test_each_shape_has_its_own_capacity(tmp_path):
    net = Net()
    model = net.model(net.op("NonZero", net.input("n", name="x")))
    write(bundle_of(model, shapes=[{"x": (3,)}, {"x": (5,)}]), tmp_path)
    assert "MODEL_OUTPUT0_CAPACITY_1 5" in (tmp_path / "model.h").read_text()
    model = imported(tmp_path / "model.py").Model()
    assert model.run({"x": np.float32([1, 0, 1])})[0].tolist() == [[0, 2]]
    out = [np.full((1, 5), -1)]
    (found,) = model.run({"x": np.float32([0, 1, 1, 1, 1])}, out=out)
    assert (found.tolist(), out[0].tolist()) == ([[1, 2, 3, 4]], [[1, 2, 3, 4, -1]])
    assert np.shares_memory(found, out[0])
    with pytest.raises(Exception, match="must be C-contiguous"):
        model.run({"x": np.ones(5, np.float32)}, out=[out[0][:, ::-1]])


def test_a_budget_holds_for_all_the_shapes():
    net = Net()
    model = net.model(net.conv(net.input(1, 128, 24, "width", name="x"), 128, 3))
    shapes = [{"x": (1, 128, 24, width)} for width in (24, 32)]
    full = bundle_of(model, "x86-64-v3", threads=1, shapes=shapes).memory
    budget = full.peak_bytes - 1
    small = bundle_of(model, "x86-64-v3", threads=1, shapes=shapes, max_ram=budget).memory
    assert small.peak_bytes <= budget
    assert small.weights.transformed_bytes < full.weights.transformed_bytes
