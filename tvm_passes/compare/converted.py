"""The peers that read ONNX only through a converter of their own: ncnn and MNN."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from ..errors import Error, reported_as
from ..files import temporary_folder
from ..onnx.read import read
from .peers import Engine, Inputs

NCNN = "ncnn"
MNN = "MNN"
_MNN_CONVERT = "import sys, _tools; _tools.mnnconvert(sys.argv)"
"""The `mnnconvert` command would also post a usage log."""


def _convert(peer: str, model: Path, folder: Path, command: list[str], result: str) -> str:
    """Run a peer's converter in a subprocess, since converters print much, and may crash."""
    # The copy holds its weights: MNN would silently skip external data that it cannot find.
    onnx.save(ir.to_proto(read(model)), folder / "model.onnx")
    done = subprocess.run(command, cwd=folder, capture_output=True)
    if done.returncode or not (folder / result).exists():
        raise Error(f"{peer} cannot convert the model")
    return str(folder / result)


@contextmanager
def _without_stdout() -> Iterator[None]:
    """Send stdout to stderr: MNN's C code prints a banner, which would land among our results."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def _require_float32(peer: str, example: Inputs) -> None:
    if any(x.dtype != np.float32 for x in example.values()):
        raise Error(f"{peer} is timed only on float32 inputs")


def ncnn(model: Path, threads: int, example: Inputs) -> Engine:
    """ncnn's tensors have no batch axis."""
    _require_float32(NCNN, example)
    if any(x.shape[:1] != (1,) or not 2 <= x.ndim <= 5 for x in example.values()):
        raise Error(f"{NCNN} is timed only on a batch of one")
    with reported_as(f"{NCNN} cannot load the model"), temporary_folder() as folder:
        import ncnn

        pnnx = str(metadata.distribution("pnnx").locate_file("pnnx/pnnx"))
        shapes = ",".join(str(list(x.shape)).replace(" ", "") for x in example.values())
        command = [pnnx, "model.onnx", f"inputshape={shapes}", "fp16=0"]
        layers = _convert(NCNN, model, folder, command, "model.ncnn.param")
        net = ncnn.Net()
        net.opt.num_threads = threads
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        net.opt.use_bf16_storage = False
        if net.load_param(layers) or net.load_model(str(folder / "model.ncnn.bin")):
            raise Error(f"{NCNN} cannot load the model")
    outputs = [f"out{i}" for i in range(len(net.output_names()))]

    def run(inputs: Inputs) -> list[np.ndarray]:
        with reported_as(f"{NCNN} cannot run the model"), net.create_extractor() as extractor:
            for i, x in enumerate(inputs.values()):
                extractor.input(f"in{i}", ncnn.Mat(x[0]).clone())
            return [np.array(extractor.extract(name)[1])[None] for name in outputs]

    return run


def mnn(model: Path, threads: int, example: Inputs) -> Engine:
    _require_float32(MNN, example)
    problem = f"{MNN} cannot load the model"
    with reported_as(problem), _without_stdout(), temporary_folder() as folder:
        import MNN as mnn

        outputs = [value.name for value in onnx.load(model, load_external_data=False).graph.output]
        flags = ["-f", "ONNX", "--modelFile", "model.onnx", "--MNNModel", "model.mnn"]
        command = [sys.executable, "-c", _MNN_CONVERT, *flags]
        path = _convert(MNN, model, folder, command, "model.mnn")
        settings = {"backend": 0, "precision": "high", "numThread": threads}
        runtime = mnn.nn.create_runtime_manager((settings,))
        net = mnn.nn.load_module_from_file(
            path, list(example), outputs, runtime_manager=runtime, shape_mutable=False
        )

    def run(inputs: Inputs) -> list[np.ndarray]:
        with reported_as(f"{MNN} cannot run the model"):
            given = [mnn.expr.const(x, list(x.shape), mnn.expr.NCHW) for x in inputs.values()]
            if len(results := net.forward(given)) != len(outputs):
                raise Error(f"{MNN} cannot run the model")
            return [mnn.expr.convert(y, mnn.expr.NCHW).read().copy() for y in results]

    return run
