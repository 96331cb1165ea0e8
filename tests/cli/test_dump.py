"""`compile --dump`"""

import re
from pathlib import Path
from unittest import mock

import onnx
import pytest

from tvm_passes import Error
from tvm_passes.compare.net import Net

COMPILE = "compile model.onnx --input-shape 1,3,8,8"
PHASES = ["1-import.py", "2-canonicalize.py", "3-claim.py", "4-fallback.py", "5-lower.py"]


def files(folder="d"):
    return {path.name: path.read_text() for path in sorted(Path(folder).iterdir())}


@pytest.mark.parametrize(
    ("options", "suffix", "multiply"),
    [
        ("-o m.so --target x86-64-v3", "s", "vfmadd"),
        ("-o bundle/ --target raspberry-pi-4", "s", "fmla"),
        ("-o m.so --target cuda", "ptx", "fma.rn.f32"),
    ],
)
def test_the_phases_the_plans_and_the_assembly(cli, options, suffix, multiply):
    assert cli(f"{COMPILE} {options} --dump deep/d")[0] == 0
    found = files("deep/d")
    assert [name for name in found if name.endswith(".py")] == PHASES + ["6-memory.py"] * (
        "m.so" in options
    )
    assert "R.nn.conv2d" in found["2-canonicalize.py"]
    assert "R.nn.conv2d" not in found["3-claim.py"]
    assert "cls.tvm_passes_conv" in found["3-claim.py"]
    assert multiply in found[f"tvm_passes_conv.{suffix}"]
    plan = found["plans.txt"].partition("tvm_passes_conv\n")[2].partition("\n\n")[0]
    if "cuda" in options:
        assert re.search(r"rule: cuda.gemm.layer\n.*tile: .*blocks of \d+ threads", plan, re.DOTALL)
    else:
        assert re.search(rf"rule: cpu.conv.direct.*rows x .* lanes, {multiply}", plan, re.DOTALL)
        assert re.search(r"cycles: [1-9][\d,]*, estimated", plan)
    assert "[red]" in plan
    assert "\x1b" not in "".join(found.values())


def test_a_dump_does_not_change_the_library(cli):
    for line in "-o with.so --dump d", "-o without.so":
        assert cli(f"{COMPILE} {line}")[0] == 0
    sizes = {Path(name).stat().st_size for name in ("with.so", "without.so")}
    assert len(sizes) == 1


def test_a_new_dump_replaces_the_old_one_and_no_other_file(cli):
    cli(f"{COMPILE} -o m.so --dump d")
    kept = {"before.s": files()["tvm_passes_conv.s"], "notes.txt": "mine"}
    for name, text in kept.items():
        Path("d", name).write_text(text)
    net = Net()
    onnx.save(net.model(net.op("Sin", net.input(2, 5))), "other.onnx")
    assert cli("compile other.onnx -o m.so --dump d")[0] == 0
    assert kept.items() <= files().items()
    assert "tvm_passes_conv.s" not in files()
    assert "sin\n  rule: fallback\n  layers: ['sin1']" in files()["plans.txt"]


@pytest.mark.parametrize(
    ("folder", "message"), [("d", "plans.txt was not written by"), ("x.npy", "it is a file")]
)
def test_a_users_file_is_not_replaced(cli, folder, message):
    Path("d").mkdir()
    Path("d/plans.txt").write_text("mine")
    status, _, error = cli(f"{COMPILE} -o m.so --dump {folder}")
    assert status == 2
    assert message in error
    assert files() == {"plans.txt": "mine"}


def test_a_build_that_fails_leaves_the_phases_that_it_finished(cli):
    with mock.patch("tvm_passes.kernels.backends.Backend.kernel", side_effect=Error("no kernel")):
        status, _, error = cli(f"{COMPILE} -o m.so --dump d")
    assert (status, list(files())) == (2, PHASES[:2])
    assert "no kernel" in error
    assert not Path("m.so").exists()


def test_a_refusal_is_the_same_with_a_dump(cli):
    net = Net()
    onnx.save(net.model(net.op("Unique", net.input(3))), "unique.onnx")
    assert "a C bundle cannot hold" in cli("compile unique.onnx -o b/ --dump d")[2]
