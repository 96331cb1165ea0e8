"""The other runtimes, each set up to be as fast as it can be in the model's own precision."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import reported_as

Inputs = Mapping[str, np.ndarray]
Engine = Callable[[Inputs], list[np.ndarray]]

ONNX_RUNTIME = "ONNX Runtime"
OPENVINO = "OpenVINO"
PYTORCH = "PyTorch"


def onnx_session(
    model: Path | bytes,
    threads: int,
    optimised: bool = True,
    config: Mapping[str, str] | None = None,
) -> Any:
    """Given a thread count, ONNX Runtime pins no thread to a core."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with reported_as(f"{ONNX_RUNTIME} cannot load the model"):
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_runtime(model: Path, threads: int, optimised: bool = True) -> Engine:
    session = onnx_session(model, threads, optimised)

    def run(inputs: Inputs) -> list[np.ndarray]:
        with reported_as(f"{ONNX_RUNTIME} cannot run the model"):
            return list(session.run(None, inputs))

    return run


def openvino_request(model: Path | bytes, threads: int, example: Inputs) -> Any:
    """Compiled for the shapes of `example`, in float32: by default OpenVINO would use bfloat16."""
    with reported_as(f"{OPENVINO} cannot load the model"):
        import openvino as ov

        core = ov.Core()
        network = core.read_model(model)
        network.reshape({name: ov.PartialShape(x.shape) for name, x in example.items()})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        return core.compile_model(network, "CPU", settings).create_infer_request()


def openvino(model: Path, threads: int, example: Inputs) -> Engine:
    request = openvino_request(model, threads, example)

    def run(inputs: Inputs) -> list[np.ndarray]:
        with reported_as(f"{OPENVINO} cannot run the model"):
            return list(request.infer(dict(inputs), share_inputs=True, share_outputs=True).values())

    return run
