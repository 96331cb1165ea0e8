"""Helpers that many tests share."""

import os
import re
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import tvm
from tvm import relax

import tvm_passes
from tests import reference
from tvm_passes.fold.plan import Options
from tvm_passes.kernels.cpu.machine import Machine
from tvm_passes.kernels.cuda.gpu import Gpu
from tvm_passes.onnx.batch_norm import explain
from tvm_passes.onnx.read import read, signature_of
from tvm_passes.onnx.value_info import ValueInfo

TOLERANCE = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}
"""Of the largest output."""

MACHINES = {
    "avx512": Machine(64, 32, cores=2, l2_bytes=1 << 20),
    "avx2": Machine(32, 16, cores=1),
    "tiny-cache": Machine(16, 16, cores=16, l2_bytes=8 << 10),
}
"""LLVM splits a vector that is too wide, so every machine's tiles run on any CPU."""

TARGET = os.environ.get("TVM_PASSES_TEST_TARGET", "host")
GPUS = dict(zip(MACHINES, (Gpu(), Gpu(256), Gpu(64, shared_bytes=12 << 10)), strict=True))
"""What stands for each machine in tests/cuda, which runs the kernels' tests for that target."""


def inputs_for(model, mean=0.0, std=1.0):
    rng, inputs = np.random.default_rng(1), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        values = rng.normal(mean, std, [n.dim_value for n in tensor.shape.dim])
        inputs[value.name] = values.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return inputs


def assert_close(got, want, tolerance=None):
    assert got.shape == want.shape
    tolerance = TOLERANCE.get(got.dtype.name, 0) if tolerance is None else tolerance
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=tolerance * largest)


def pretending(machine):
    """Build with the tiles of a key of `MACHINES`, or of the target itself for None."""
    described, kinds = (Gpu, GPUS) if TARGET == "cuda" else (Machine, MACHINES)
    patch = mock.patch.object(described, "of", return_value=kinds.get(machine))
    return patch if machine else nullcontext()


def check(model, inputs=None, machine=None, tolerance=None, **options):
    """Compile an ONNX model, and compare its outputs with the float64 reference's."""
    inputs = inputs_for(model) if inputs is None else inputs
    with pretending(machine):
        compiled = tvm_passes.compile(model, **{"target": TARGET} | options)
    for got, want in zip(compiled.run(inputs), reference.evaluate(model, inputs), strict=True):
        assert got.dtype == next(iter(inputs.values())).dtype
        assert_close(got, want, tolerance)
    return compiled


def onnx_report(proto, **options):
    """What `explain` says. Every adapter must say the same."""
    model = read(proto)
    return explain(model, ValueInfo(model, signature_of(model)), Options(**options))


def bytecode(compiled):
    if isinstance(compiled, tvm_passes.Model):
        compiled = relax.VMExecutable(compiled._latest.executable.module())
    return compiled.as_text()


def kernels(compiled):
    """The kernels that a `Model` or an executable calls, in order, less prefix and number."""
    lines = (line.split() for line in bytecode(compiled).splitlines())
    names = (words[1] for words in lines if words[:1] == ["call"])
    return [
        name.removeprefix("tvm_passes_").rstrip("0123456789")
        for name in names
        if not name.startswith(("vm.builtin.", "runtime."))
    ]


def layers(compiled):
    """Those of them that do more than change the layout."""
    return [name for name in kernels(compiled) if name != "relayout"]


def function_of(build, **params):
    """A Relax module whose `main` is `build(**params)`. A param is an array or a type."""
    types = {
        name: relax.TensorType(p.shape, p.dtype.name) if isinstance(p, np.ndarray) else p
        for name, p in params.items()
    }
    variables = {name: relax.Var(name, ty) for name, ty in types.items()}
    builder = relax.BlockBuilder()
    with builder.function("main", list(variables.values())):
        with builder.dataflow():
            result = builder.emit_output(build(**variables))
        builder.emit_func_output(result)
    return builder.get()


def const(array):
    return relax.const(tvm.runtime.tensor(np.ascontiguousarray(array)))


def run_main(executable, *arrays):
    machine = relax.VirtualMachine(executable, tvm.cpu())
    return machine["main"](*map(tvm.runtime.tensor, arrays)).numpy()


def calls(module, operator):
    return module.script().count(f"R.{operator}(")


def examples(language, *pages):
    text = "".join((Path(__file__).parents[1] / page).read_text("utf-8") for page in pages)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
