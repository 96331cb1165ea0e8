"""How much accuracy `quantize` keeps on trained models, beside ONNX Runtime's quantizer."""

import argparse
import contextlib
import io
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import public_data
import torch
import trained
from onnxruntime import quantization
from publish import publish

import tvm_passes
from tvm_passes.cli.images import Images, Preparation
from tvm_passes.compare import peers, timing
from tvm_passes.signature import Input, Signature

CALIBRATING = 40
IMAGENET = Preparation(None, "0.485,0.456,0.406", "0.229,0.224,0.225", is_bgr=False)
METHODS = quantization.CalibrationMethod.MinMax, quantization.CalibrationMethod.Percentile


class Reader(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self.samples = ({"input": x[None]} for x in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.samples, None)


def by_onnx_runtime(path: Path, images: np.ndarray, method) -> Path:
    folded, result = path.with_suffix(".folded.onnx"), path.with_suffix(f".{method.name}.onnx")
    quantization.quant_pre_process(path, folded, skip_symbolic_shape=True)
    settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    with contextlib.redirect_stdout(io.StringIO()):
        quantization.quantize_static(
            folded, result, Reader(images), calibrate_method=method, **settings
        )
    return result


def by_us(path: Path, images: np.ndarray) -> tuple[Path, float, int]:
    """The command's result, its seconds and its peak of memory in bytes."""
    np.save(data := path.with_suffix(".npy"), images)
    command = Path(sys.executable).with_name("tvm-passes"), "quantize", path, "--data", data
    result, start = path.with_suffix(".ours.onnx"), time.perf_counter()
    # A child's peak starts at its parent's size, so a small process stands between.
    watch = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], capture_output=True, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = subprocess.check_output([sys.executable, "-c", watch, *command, "-o", result])
    return result, time.perf_counter() - start, int(peak) << 10


def node_by_node(path: Path, images: np.ndarray) -> np.ndarray:
    engine = peers.onnx_runtime(path, os.cpu_count(), optimised=False)
    return np.concatenate([engine({"input": x[None]})[0] for x in images])


def closeness(got: np.ndarray, want: np.ndarray) -> tuple[float, float]:
    snr = 20 * np.log10(np.linalg.norm(want) / np.linalg.norm(got - want))
    return snr, np.mean(got.argmax(1) == want.argmax(1))


def int8_share(path: Path) -> float:
    """Of the convolutions' multiplies, counted from the file and not taken from the report."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    shapes = {x.name: [n.dim_value for n in x.type.tensor_type.shape.dim] for x in graph.value_info}
    shapes |= {x.name: list(x.dims) for x in graph.initializer}
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    convs = [node for node in graph.node if node.op_type == "Conv"]
    work = [np.prod(shapes[x.output[0]] + shapes[x.input[1]][1:]) for x in convs]
    return np.average([dequantized.issuperset(x.input[:2]) for x in convs], weights=work)


def timm_rows(folder: Path):
    images = Images(Signature((Input("input", "float32", (1, 3, 224, 224)),), ()), IMAGENET)
    photographs = np.array([images.read(path) for path in public_data.photographs(folder)])
    seen, unseen = np.split(photographs, [CALIBRATING])
    yield f"On {len(unseen)} other photographs:"
    yield ""
    yield (
        "| Model | SNR, dB | Theirs | Same top class | Theirs | In int8 | Size | Speed-up | Theirs "
        "| Seconds | Peak, GB |"
    )
    yield "|---" + "|--:" * 10 + "|"
    for name, build in trained.TIMM.items():
        onnx.save(build(), path := folder / f"{name}.onnx")
        want, (ours, seconds, peak) = node_by_node(path, unseen), by_us(path, seen)
        others = [by_onnx_runtime(path, seen, method) for method in METHODS]
        (snr, same), *theirs = (closeness(node_by_node(x, unseen), want) for x in (ours, *others))
        their_snr, their_same = np.max(theirs, 0)
        engines = {x: tvm_passes.compile(x, threads=1).run for x in (path, ours, others[0])}
        times = timing.race(engines, {"input": unseen[:1]})
        speed_ups = (f"{times[path].median / times[x].median:.2f}" for x in (ours, others[0]))
        cells = (
            *(f"{snr:.1f}", f"{their_snr:.1f}", f"{same:.0%}", f"{their_same:.0%}"),
            *(f"{int8_share(ours):.1%}", f"{ours.stat().st_size / path.stat().st_size:.0%}"),
            *(*speed_ups, f"{seconds:.0f}", f"{peak / 1e9:.1f}"),
        )
        yield f"| {name} | {' | '.join(cells)} |"


def labelled_rows(folder: Path):
    data, batch = public_data.fashion_mnist(folder), 10
    model, (images, labels) = trained.small_classifier(*data["train"]), data["t10k"]
    program = torch.export.export(model, (torch.from_numpy(images[:batch]),))
    samples = np.split(data["train"][0][: 20 * batch], 20)
    result = tvm_passes.quantize(program, ({"input": x} for x in samples))
    yield f"| Fashion-MNIST, {len(labels):,} test images | Top-1 | In int8 |"
    yield "|---|--:|--:|"
    for name, source, share in (
        ("float32", program, 0),
        ("int8", result.model, result.report.int8_share),
    ):
        run = tvm_passes.compile(source).run
        logits = np.concatenate(
            [run({"input": x})[0] for x in images.reshape(-1, batch, 1, 28, 28)]
        )
        yield f"| {name} | {np.mean(logits.argmax(1) == labels):.2%} | {share:.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' tables")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in timm_rows(Path(folder)), [""], labelled_rows(Path(folder)):
            for line in rows:
                lines.append(line)
                print(line, flush=True)
    if args.publish:
        publish("quantize", lines)


if __name__ == "__main__":
    main()
