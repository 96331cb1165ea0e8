"""A command imports only what it needs."""

import subprocess
import sys

from tvm_passes.cli.commands import app

SCRIPT = """
import sys
from tvm_passes.cli import main
for line in sys.argv[1:]:
    sys.argv[1:] = line.split()
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, line
print(*sys.modules)
"""
COMPILER = {"tvm", "tvm_ffi"}
OTHERS = {"PIL", "onnxruntime", "torch", "tvm_passes.quantization"}


def imported_by(*lines):
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, *lines], text=True)
    modules = set(printed.splitlines()[-1].split())
    assert "typer" in modules
    return modules


def test_help_imports_nothing_slow():
    names = [command.callback.__name__ for command in app.registered_commands]
    modules = imported_by("", "--help", *(f"{name} --help" for name in names))
    assert not modules & {*COMPILER, *OTHERS, "numpy", "onnx", "pydantic", "rich"}


def test_the_cache_is_shown_without_numpy():
    assert not imported_by("cache") & {*COMPILER, *OTHERS, "numpy", "onnx"}


def test_a_library_runs_without_tvm_or_onnx(cli):
    assert cli("compile model.onnx -o m.so --input x.npy")[0] == 0
    assert not imported_by("run m.so --input x.npy -o y.npz") & {"tvm", "onnx", *OTHERS}


def test_compiling_needs_no_other_runtime_and_no_quantizer(cli):
    # TVM imports PyTorch, if that is installed.
    assert not imported_by("run model.onnx --input x.npy") & OTHERS - {"torch"}


def test_a_model_runs_from_the_cache_without_tvm(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_PASSES_CACHE", str(tmp_path / "cache"))
    assert cli("run model.onnx --input x.npy")[0] == 0
    assert not imported_by("run model.onnx --input x.npy") & {*COMPILER, *OTHERS}


def test_folding_needs_no_compiler(cli):
    modules = imported_by("fold model.onnx -o folded.onnx")
    assert not modules & {"tvm", *OTHERS}
