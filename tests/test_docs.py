"""The examples in the manual run, and its lists are the code's."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests import reference
from tests.deploy.support import bundle_of
from tests.reference import windows
from tests.support import assert_close, examples
from tvm_passes.compare.net import Net
from tvm_passes.deploy import toolchain
from tvm_passes.deploy.profile import resolve
from tvm_passes.kernels.cuda.gpu import Gpu
from tvm_passes.onnx.converters import CONVERTERS, tvm_converters
from tvm_passes.onnx.spec import has_definition


@pytest.mark.filterwarnings("ignore:.*type:UserWarning")
def test_python_examples(tmp_path, monkeypatch):
    net = Net()
    y = net.batch_norm(net.conv(net.input(1, 3, 224, 224, name="input"), 4, 1, 32))
    monkeypatch.chdir(tmp_path)
    onnx.save(model := net.model(y), "model.onnx")
    (want,) = reference.evaluate(model, {"input": np.zeros((1, 3, 224, 224))})
    results = []
    for code in examples(
        "python",
        "README.md",
        "docs/python.md",
        "docs/relax.md",
        "docs/deploy.md",
        "docs/service.md",
    ):
        exec(code, names := {})
        results += [names["y"]] if "y" in names else []
    assert len(results) == 4
    for got in results:
        assert_close(got, want)


def test_the_example_of_quantizing(tmp_path, monkeypatch):
    net = Net()
    monkeypatch.chdir(tmp_path)
    onnx.save(model := net.model(net.conv(net.input(1, 3, 8, 8, name="input"), 4, 3)), "model.onnx")
    np.save("samples.npy", x := net.rng.standard_normal((20, 3, 8, 8), np.float32))
    (code,) = examples("python", "docs/quantize.md")
    exec(code, {})
    got, want = (reference.evaluate(m, {"input": x})[0] for m in (onnx.load("int8.onnx"), model))
    assert 0 < np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)


def test_the_examples_of_kernels_alone():
    kernel, symbolic, _, training = examples("python", "docs/ops.md")
    exec(kernel, names := {})
    assert_close(names["means"].numpy(), names["image"].astype(np.float64).mean((2, 3)))
    exec(symbolic, names := {})
    want = windows.average_pool(names["image"].astype(np.float64), [3, 3], pads=[1] * 4)
    assert_close(names["result"].numpy(), np.maximum(want, 0))
    exec(training, names := {})
    assert_close(names["dbias"].numpy(), np.full(8, 2.0 * 16 * 16))


def test_the_example_profiles(tmp_path):
    for name in "deploy", "cuda":
        (text,) = examples("toml", f"docs/{name}.md")
        (tmp_path / name).write_text(text)
    assert resolve(tmp_path / "deploy").attrs["mcpu"] == "znver3"
    assert Gpu.of(resolve(tmp_path / "cuda")).tensor_cores


def test_the_example_in_c(tmp_path):
    net = Net()
    bundle_of(net.model(net.relu(net.input(4)))).write(tmp_path, toolchain.find(resolve("host")))
    (text,) = examples("c", "docs/edge.md")
    (tmp_path / "main.c").write_text(text)
    command = "gcc -Wall -Werror main.c libmodel.a -pthread -lm && ./a.out"
    assert subprocess.run(command, shell=True, cwd=tmp_path).returncode == 0


def test_the_list_of_operators():
    text = (Path(__file__).parents[1] / "docs/limits.md").read_text("utf-8")
    rows = re.findall(r"^\| (?:Our|TVM's|ONNX's) .*? \| (.*)", text, re.MULTILINE)
    ours, tvms, defined = (set(re.findall(r"`(\w+)`", row)) for row in rows)
    assert ours == {*CONVERTERS, "Constant", "If"}
    assert tvms == set(tvm_converters.ALLOWED)
    # SequenceMap is defined as a Loop.
    others = {schema.name for schema in onnx.defs.get_all_schemas()} - ours - tvms - {"SequenceMap"}
    assert defined == {name for name in others if has_definition(ir.node(name, []))}


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_each_file_that_the_guides_name_exists(page):
    root = Path(__file__).parents[1]
    files = [
        f"/{path}" for folder in ("tvm_passes", "tests") for path in (root / folder).rglob("*.py")
    ]
    names = re.findall(r"`([\w/]+\.py)`", (root / page).read_text("utf-8"))
    assert names
    assert [name for name in names if not any(f.endswith(f"/{name}") for f in files)] == []
