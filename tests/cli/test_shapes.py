"""`--input-shape`, repeated for one input."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import reference
from tests.support import assert_close
from tvm_passes import Error
from tvm_passes.cli import inputs
from tvm_passes.cli.settings import Settings
from tvm_passes.compare.net import Net
from tvm_passes.signature import Input, Signature

SHAPES = "--input-shape 1,3,8,8 --input-shape 2,3,8,8"
OPEN = Signature(tuple(Input(name, "float32", (None,)) for name in "ab"), ("y",))
LIBRARY = OPEN.with_each([{"a": (a,), "b": (b,)} for a, b in ((1, 2), (2, 2), (3, 1))])


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """The sizes of `a` and `b` in each, with a * for one from a file. N.npy holds N numbers."""
    monkeypatch.chdir(tmp_path)
    for n in range(1, 4):
        np.save(f"{n}.npy", np.full(n, 7, np.float32))

    def of(known, shapes, files):
        found = inputs.examples(known, Settings(shapes.split(), files.split()))
        return [
            " ".join(f"{len(x)}{'*' * int(x[0] == 7)}" for x in e.arrays.values()) for e in found
        ]

    return of


@pytest.mark.parametrize(
    ("known", "shapes", "files", "wanted"),
    [
        ([OPEN], "a=1 a=2 b=3 b=4", "", ["1 3", "2 4"]),
        ([OPEN], "a=1 b=3 a=2 a=1", "", ["1 3", "2 3"]),
        ([OPEN], "a=1 a=2", "b=3.npy", ["1 3*", "2 3*"]),
        ([OPEN], "a=1 a=2 b=1", "a=2.npy", ["1 1", "2* 1"]),
        ([OPEN], "b=5 b=6", "a=3.npy a=1.npy", ["3* 5", "1* 6"]),
        (LIBRARY, "", "", ["1 2", "2 2", "3 1"]),
        (LIBRARY, "b=2", "", ["1 2", "2 2"]),
        (LIBRARY, "", "a=3.npy", ["3* 1"]),
    ],
)
def test_the_kth_of_each_input_go_together(examples, known, shapes, files, wanted):
    assert examples(known, shapes, files) == wanted


@pytest.mark.parametrize(
    ("known", "shapes", "files", "problem"),
    [
        (
            [OPEN],
            "a=1 a=2 b=1 b=2 b=3",
            "",
            "2 of --input-shape for 'a' and 3 of --input-shape for",
        ),
        ([OPEN], "a=1 a=2", "", "'b' has open dimensions"),
        ([OPEN], "a=1 a=2 b=1", "a=3.npy", "which no --input-shape has"),
        ([OPEN], "a=1 a=2 b=1", "a=2.npy a=1.npy", r"must have the shape \(1\), not \(2\)"),
        ([OPEN], "b=1", "a=2.npy a=2.npy", "given twice for 'a'"),
        ([OPEN], "b=1" + " a=1" * 65, "", "over the limit of 64"),
        (LIBRARY, "a=3 b=2", "", "not compiled for a=3 b=2, but for a=1 b=2 and a=2 b=2 and a=3"),
        (LIBRARY, "a=1", "a=2.npy", "'a' must have the shape"),
    ],
)
def test_shapes_that_do_not_go_together(examples, known, shapes, files, problem):
    with pytest.raises(Error, match=problem):
        examples(known, shapes, files)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run model.onnx -o y.npz", "pick one with --input or --input-shape"),
        ("fold model.onnx -o y.onnx", "fold takes one shape for each input"),
        ("explain model.onnx", "explain takes one shape for each input"),
    ],
)
def test_what_takes_one_shape_says_so(cli, line, message):
    code, out, err = cli(f"{line} {SHAPES}")
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_a_bundle_is_written_dumped_and_checked_in_each_shape(cli):
    code, out, _ = cli(f"compile model.onnx -o out/ {SHAPES} --dump d")
    assert (code, "model_run_1 takes a=b [2, 3, 8, 8]" in out) == (0, True)
    for number in 0, 1:
        assert (
            f"R.Tensor(({number + 1}, 3, 8, 8)" in Path(f"d/shape{number}-1-import.py").read_text()
        )
        assert "tvm_passes_conv_stage0" in Path(f"d/shape{number}-tvm_passes_conv.s").read_text()
    verify = "verify model.onnx --library out/libmodel.so"
    code, out, _ = cli(verify)
    assert (code, out.count("matches"), "for all 2 shapes" in out) == (0, 2, True)
    code, out, _ = cli(f"{verify} --input x.npy")
    assert (code, out.count("matches")) == (0, 1)


@pytest.mark.parametrize("target", ["host", "raspberry-pi-4"])
def test_verify_goes_on_after_a_shape_that_differs_and_names_it(cli, target):
    """Repairing the dead channel changes the result, unless the input there is its mean."""
    net = Net()
    vectors = map(net.constant, ([1, 1], [0, 0], [0, 0], [0, 1]))
    x = net.input("n", 2, name="x")
    onnx.save(net.model(net.op("BatchNormalization", x, *vectors)), "dead.onnx")
    np.save("mean.npy", np.float32([[0, 1]] * 4))
    options = f"--input-shape 3,2 --input-shape 4,2 --input mean.npy --target {target}"
    code, out, _ = cli(f"verify dead.onnx {options} --zero-variance repair")
    assert (code, out.count("differs"), out.count("matches")) == (1, 1, 1)
    assert out.endswith("ONNX Runtime's, for x=3,2.\n")


def test_bench_times_each_shape(cli, monkeypatch):
    monkeypatch.setattr("tvm_passes.cli.bench.installed_peers", dict)
    code, out, _ = cli(f"bench model.onnx {SHAPES} --rounds 1 --threads 1")
    assert (code, out.count("For a=b="), out.count("Time / ours")) == (0, 2, 2)


def assert_runs_x(cli, library):
    assert cli(f"run {library} --input x.npy -o y.npz")[0] == 0
    (want,) = reference.evaluate(onnx.load("model.onnx"), {"a=b": np.load("x.npy")})
    assert_close(*np.load("y.npz").values(), want)


def test_a_library_runs_each_shape_or_the_one_that_is_picked(cli):
    assert cli(f"compile model.onnx -o m.so {SHAPES}")[0] == 0
    code, out, _ = cli("run m.so")
    assert (code, "(1, 4, 8, 8)" in out, "(2, 4, 8, 8)" in out) == (0, True, True)
    assert "pick one" in cli("run m.so -o y.npz")[2]
    assert "not compiled for a=b=3,3,8,8" in cli("run m.so --input-shape 3,3,8,8")[2]
    assert_runs_x(cli, "m.so")
    code, out, _ = cli("verify model.onnx --library m.so")
    assert (code, out.count("matches")) == (0, 2)


def test_a_library_with_an_open_batch(cli):
    assert cli("compile model.onnx -o m.so")[0] == 0
    assert_runs_x(cli, "m.so")
    assert "has open dimensions" in cli("run m.so")[2]
    code, out, _ = cli(f"verify model.onnx --library m.so {SHAPES}")
    assert (code, out.count("matches")) == (0, 2)


def test_a_library_cannot_leave_other_dimensions_open(cli):
    net = Net()
    onnx.save(net.model(net.conv(net.input(1, 3, 8, "width"), 4, 3)), "wide.onnx")
    code, out, err = cli("compile wide.onnx -o m.so")
    assert (code, out, len(err.splitlines()), Path("m.so").exists()) == (2, "", 1, False)
    assert "has open dimensions" in err
