"""Quantize models with ONNX Runtime's tool, and time them beside it, OpenVINO and our float32."""

import argparse
import logging
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from networks import NETWORKS, files
from onnxruntime import quantization
from publish import publish

import tvm_passes
from tvm_passes.cli import output
from tvm_passes.cli.bench import OURS
from tvm_passes.compare import peers, reference, timing
from tvm_passes.compare.accuracy import seeded
from tvm_passes.compare.noise import noise
from tvm_passes.onnx.read import read, signature_of

MODELS = ["resnet18", "resnet50", "mobilenet_v2", "densenet121", "yolo"]
PEERS = [peers.ONNX_RUNTIME, peers.OPENVINO]
FLOAT32 = "Ours in float32"
CALIBRATING, JUDGING = 4, 8


def samples(path: Path, count: int, seed: int) -> list[dict[str, np.ndarray]]:
    ports, rng = signature_of(read(path)).inputs, np.random.default_rng(seed)
    return [{port.name: seeded(port, rng) for port in ports} for _ in range(count)]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, path: Path) -> None:
        self.samples = iter(samples(path, CALIBRATING, 0))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.samples, None)


def quantized(path: Path, folder: Path) -> Path:
    """QDQ, with uint8 activations and a scale for each channel of int8 weights."""
    folded, result = folder / "folded.onnx", folder / "int8.onnx"
    quantization.quant_pre_process(path, folded, skip_symbolic_shape=True)
    settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(folded, result, Calibration(path), **settings)
    return result


def openvino_loads(path: Path) -> bool:
    """In a process of its own, since some quantized models crash it."""
    code = "import openvino, sys; openvino.Core().compile_model(sys.argv[1], 'CPU')"
    return not subprocess.run([sys.executable, "-c", code, path], capture_output=True).returncode


def rows(path: Path, folder: Path, thread_counts: list[int]):
    """For each count of threads: the lead, and a cell for each engine."""
    int8, inputs = quantized(path, folder), samples(path, JUDGING, 1)
    libraries = {OURS: folder / "int8.so", FLOAT32: folder / "float32.so"}
    for source, library in zip((int8, path), libraries.values(), strict=True):
        tvm_passes.compile(source).save(library)

    def results(engine: peers.Engine) -> np.ndarray:
        return np.concatenate([y.flatten() for x in inputs for y in engine(x)])

    real = results(peers.onnx_runtime(path, 1))
    wanted = results(reference.of_onnx(int8, 1).engine(False))
    others = PEERS if openvino_loads(int8) else [peers.ONNX_RUNTIME]
    for threads in thread_counts:
        engines = {name: tvm_passes.load(file, threads).run for name, file in libraries.items()}
        engines[peers.ONNX_RUNTIME] = peers.onnx_runtime(int8, threads)
        if peers.OPENVINO in others:
            engines[peers.OPENVINO] = peers.openvino(int8, threads, inputs[0])
        times = timing.race(engines, inputs[0], track=output.rounds)
        ms = {name: 1e3 * each.median for name, each in times.items()}
        cells = {name: f"{each:.{1 + (each < 10)}f}" for name, each in ms.items()}
        for name in OURS, *others:
            cells[name] += f" ({noise(results(engines[name]), wanted, real):.2f})"
        yield threads, min(ms[name] for name in others) / ms[OURS], cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"float ONNX files, or {', '.join(NETWORKS)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' table")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    engines = [OURS, *PEERS, FLOAT32]
    lines = [f"| Model | Threads | Lead | {' | '.join(engines)} |", "|---" + "|--:" * 6 + "|"]
    print(*lines, sep="\n")
    leads: dict[int, list[float]] = {threads: [] for threads in args.threads}
    with tempfile.TemporaryDirectory() as folder:
        for path in files(args.models or MODELS, Path(folder)):
            for threads, lead, cells in rows(path, Path(folder), args.threads):
                leads[threads].append(lead)
                figures = " | ".join(cells.get(name, "") for name in engines)
                lines.append(f"| {path.stem} | {threads} | {lead:.2f} | {figures} |")
                print(lines[-1], flush=True)
    for threads, each in leads.items():
        mean = statistics.geometric_mean(each)
        lines.append(f"| Geometric mean | {threads} | {mean:.2f} |" + " |" * len(engines))
        print(lines[-1])
    if args.publish:
        publish("int8", lines)


if __name__ == "__main__":
    main()
