"""No command loses a file, or leaves one behind."""

import io
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

from tvm_passes.deploy.toolchain import Toolchain


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "run model.onnx -o ./model.onnx",
        "run model.onnx --input a=b=x.npy -o x.npy",
        "run model.onnx -o link.so",
        "compile model.onnx -o link.so",
        "fold model.onnx -o model.onnx",
        "fold split.onnx -o weights",
    ],
)
def test_an_output_that_is_an_input_is_refused(cli, line):
    Path("link.so").symlink_to("model.onnx")
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load("model.onnx"), "split.onnx", **options)
    before = contents()
    code, _, err = cli(line)
    assert (code, "would overwrite the input" in err) == (2, True)
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "start"), [("run", b"PK"), ("compile", b"\x7fELF"), ("fold", b"\x08")]
)
def test_a_pipe_is_written_to(cli, command, start):
    os.mkfifo(pipe := Path("pipe"))
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        assert cli(f"{command} model.onnx --input x.npy -o pipe")[0] == 0
    assert received.result().startswith(start)
    assert pipe.is_fifo()


def test_stdout_gets_only_the_file(cli):
    with Path("stdout").open("wb") as file:
        saved = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            code, _, err = cli("run model.onnx --input x.npy -o /dev/stdout")
        finally:
            os.dup2(saved, 1)
            os.close(saved)
    assert (code, "Wrote" in err) == (0, True)
    (y,) = np.load(io.BytesIO(Path("stdout").read_bytes())).values()
    assert y.shape == (2, 4, 8, 8)


@pytest.mark.parametrize(
    ("line", "written"),
    [
        ("run model.onnx -o a/b/y.npz", "a/b/y.npz"),
        ("compile model.onnx -o a/b/m.so", "a/b/m.so"),
        ("compile model.onnx -o a/b/", "a/b/model.h"),
    ],
)
def test_missing_folders_are_made_and_a_second_save_keeps_the_mode(cli, line, written):
    assert cli(f"{line} --input x.npy")[0] == 0
    Path(written).chmod(0o640)
    assert cli(f"{line} --input x.npy")[0] == 0
    assert stat.S_IMODE(Path(written).stat().st_mode) == 0o640


@pytest.mark.parametrize("out", ["new/m.so", "new/"])
def test_an_interrupt_leaves_nothing(cli, out, monkeypatch):
    Path("tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", os.path.abspath("tmp"))
    before = set(Path().rglob("*"))
    with mock.patch.object(Toolchain, "cc", side_effect=KeyboardInterrupt):
        assert cli(f"compile model.onnx --input x.npy -o {out}")[0] == 130
    assert set(Path().rglob("*")) == before
