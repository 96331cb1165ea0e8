"""What is offered beside a TVM 0.19, and what is refused."""

import subprocess
import sys

import pytest
import tvm
from tvm import relay

import tvm_passes
from tvm_passes._tvm.v0_19 import type_if_inferred


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_a_build_needs_only_numpy_beside_tvm():
    result = python("""
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "onnxruntime", "rich", "typer", "torch"]))
from tvm import relay
import tvm, tvm_passes
with tvm_passes.relay.PassContext(opt_level=3):
    y = relay.nn.max_pool2d(relay.var("x", shape=(1, 1, 4, 4)), 2)
    print(relay.build(tvm.IRModule.from_expr(y), tvm_passes.target("host")).get_graph_json())
""")
    assert "tvm_passes_max_pool" in result.stdout, result.stderr


@pytest.mark.parametrize("name", ["compile", "load", "quantize", "Model", "relax.pipeline"])
def test_the_other_version_says_what_is_installed(name):
    with pytest.raises(tvm_passes.Error, match=f"{name} needs.*{tvm.__version__}.*pip install"):
        eval(f"tvm_passes.{name}")("model.onnx")


def test_so_does_the_command_line():
    result = python("from tvm_passes.cli import main; main()")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "needs the Relax of TVM 0.27" in result.stderr


def test_type_if_inferred():
    """It reads a private field of TVM's."""
    y = relay.nn.relu(relay.var("x", shape=(2, 3)))
    assert type_if_inferred(y) is None
    typed = relay.transform.InferType()(tvm.IRModule.from_expr(y))["main"].body
    assert type_if_inferred(typed) == relay.TensorType((2, 3))
