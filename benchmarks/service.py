"""What a model costs a service: its start, an open batch, several widths, and many callers.

Each figure that depends on a fresh process has one of its own.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import onnx
from networks import NETWORKS, files

import tvm_passes
from tvm_passes.compare import timing
from tvm_passes.compare.net import Net

START = """
import hashlib, json, sys, time
start = time.perf_counter()
import numpy
{imports}
imported = time.perf_counter()
inputs = {{sys.argv[2]: numpy.ones(json.loads(sys.argv[3]), "float32")}}
y = {run}[0]
end, status = time.perf_counter(), open("/proc/self/status").read()
memory = [int(status.split(key)[1].split()[0]) / 1e3 for key in ("RssAnon:", "RssFile:")]
print(json.dumps([end - imported, end - start, *memory, hashlib.sha256(y).hexdigest()]))
"""
ENGINES = {
    "compile": ("from tvm_passes import compile", "(kept := compile(sys.argv[1])).run(inputs)"),
    "load": ("from tvm_passes import load", "(kept := load(sys.argv[1])).run(inputs)"),
    "peer": (
        "from onnxruntime import InferenceSession",
        "(kept := InferenceSession(sys.argv[1])).run(None, inputs)",
    ),
}
WIDTHS = (80, 160, 240, 320, 480, 640, 960, 1280)


def port_of(path: Path) -> tuple[str, list[int]]:
    port = onnx.load(path).graph.input[0]
    return port.name, [n.dim_value for n in port.type.tensor_type.shape.dim]


def started(engine: str, file: Path, port: tuple[str, list[int]], cache: Path | str = "") -> list:
    imports, run = ENGINES[engine]
    command = sys.executable, "-c", START.format(imports=imports, run=run), file, port[0]
    variables = os.environ | {"TVM_PASSES_CACHE": str(cache)}
    return json.loads(subprocess.check_output([*command, json.dumps(port[1])], env=variables))


def show_start(paths: list[Path], folder: Path) -> None:
    print("| Model | To the end of the first call | s | With imports, s | Own MB | Mapped MB |")
    print("|---|---|--:|--:|--:|--:|")
    for path in paths:
        port, cache = port_of(path), folder / "cache"
        runs = {"`compile`, first process": [first := started("compile", path, port, cache)]}
        tvm_passes.compile(path).save(library := folder / "model.so")
        for _ in range(5):
            runs.setdefault("`compile`, from the cache", []).append(
                started("compile", path, port, cache)
            )
            runs.setdefault("`load`", []).append(started("load", library, port))
            runs.setdefault("ONNX Runtime", []).append(started("peer", path, port))
        assert all(run[-1] == first[-1] for run in runs["`compile`, from the cache"])
        for name, each in runs.items():
            own, whole, *memory = (statistics.median(run[i] for run in each) for i in range(4))
            cells = f"{own:.2f}", f"{whole:.2f}", *(f"{mb:.0f}" for mb in memory)
            print(f"| {path.stem} | {name} | {' | '.join(cells)} |", flush=True)
    command, times = [Path(sys.executable).with_name("tvm-passes"), "--help"], []
    for _ in range(9):
        start = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        times.append(time.perf_counter() - start)
    print(f"\n`tvm-passes --help`: {statistics.median(times):.2f} s\n")


def with_open_batch(path: Path) -> onnx.ModelProto:
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    return model


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def cost_of_batches(path: Path, sizes: list[int]) -> list[float]:
    """The seconds spent on compiling, and the growth in memory, until `sizes` have all run."""
    (name, shape), graph, warm = port_of(path), with_open_batch(path), Net()
    tvm_passes.compile(warm.model(warm.conv(warm.input(1, 3, 8, 8), 8, 3)))
    x, before = np.ones((32, *shape[1:]), np.float32), resident_mb()
    start, fixed = time.perf_counter(), {name: (*sizes, *shape[1:])} if len(sizes) == 1 else None
    model = tvm_passes.compile(graph, input_shapes=fixed)
    for rows in sizes:
        model._code.plan((x[:rows].shape,))  # All that a call does before it runs.
    seconds = time.perf_counter() - start
    for rows in sizes:
        model.run({name: x[:rows]})
    return [seconds, resident_mb() - before]


def show_batches(paths: list[Path], timed: list[int]) -> None:
    def cost(path: Path, sizes: list[int]) -> list[float]:
        command = sys.executable, __file__, path, "--cost-of", *map(str, sizes)
        return json.loads(subprocess.check_output(command))

    print("| Model | Compiling | Memory |", *(f"Batch {n} |" for n in timed))
    print("|---|" + "--:|" * (2 + len(timed)))
    for path in paths:
        costs = cost(path, random.Random(0).sample(range(1, 33), 32)), cost(path, [32])
        ratios = [every / one for every, one in zip(*costs, strict=True)]
        (name, shape), graph = port_of(path), with_open_batch(path)
        model = tvm_passes.compile(graph)
        for rows in timed:
            x = np.ones((rows, *shape[1:]), np.float32)
            fixed = tvm_passes.compile(graph, input_shapes={name: x.shape})
            times = timing.race({"open": model.run, "fixed": fixed.run}, {name: x}, rounds=15)
            pairs = zip(times["open"].rounds, times["fixed"].rounds, strict=True)
            ratios.append(statistics.median(a / b for a, b in pairs))
        print(f"| {path.stem} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)
    print()


def text_recogniser() -> onnx.ModelProto:
    """The CRNN of Shi et al., for lines that are 32 high."""
    net = Net()
    x = net.input(1, 1, 32, "width", name="line")
    for channels, pool in (64, 2), (128, 2), (256, 0), (256, 1), (512, 0), (512, 1):
        x = net.relu(net.batch_norm(net.conv(x, channels, 3)))
        x = net.op("MaxPool", x, kernel_shape=[2, pool], strides=[2, pool]) if pool else x
    x = net.op("Squeeze", net.relu(net.conv(x, 512, 2, pad=0)), net.constant([2], np.int64))
    x = net.op("Transpose", x, perm=[2, 0, 1])
    for _ in range(2):
        weights = net.weights(2, 1024, 512), net.weights(2, 1024, 256)
        x = net.op("LSTM", x, *weights, hidden_size=256, direction="bidirectional")
        x = net.op("Transpose", x, perm=[0, 2, 1, 3])
        x = net.op("Reshape", x, net.constant([0, 0, 512], np.int64))
    return net.model(net.op("MatMul", x, net.weights(512, 37)))


def show_widths(graph: onnx.ModelProto, height: int, folder: Path) -> None:
    port, library = graph.graph.input[0], folder / "model.so"
    shapes = [(1, port.type.tensor_type.shape.dim[1].dim_value, height, n) for n in WIDTHS]
    tvm_passes.compile(graph, input_shapes=[{port.name: shape} for shape in shapes]).save(library)
    together, size = tvm_passes.load(library), library.stat().st_size
    print(f"The library of all the widths is {size / 1e6:.1f} MB.\n")
    print("| Width | Alone, MB | Size, all / alone | Time, all / alone |\n|--:|--:|--:|--:|")
    for shape in shapes:
        tvm_passes.compile(graph, input_shapes={port.name: shape}).save(library)
        engines, alone = {"all": together.run, "one": tvm_passes.load(library).run}, library.stat()
        times = timing.race(engines, {port.name: np.ones(shape, np.float32)})
        ratios = size / alone.st_size, times["all"].median / times["one"].median
        print(f"| {shape[-1]} | {alone.st_size / 1e6:.1f} | {ratios[0]:.2f} | {ratios[1]:.2f} |")
    print()


def calls_per_second(model: tvm_passes.Model, inputs: dict, callers: int) -> float:
    def call() -> None:
        while time.perf_counter() < start + 1:
            counts.append(len(model.run(inputs)))

    threads, counts = [threading.Thread(target=call) for _ in range(callers)], []
    start = time.perf_counter()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return len(counts) / (time.perf_counter() - start)


def show_callers(paths: list[Path]) -> None:
    print("| Model | One caller, calls/s | Eight callers | Ratio | CPU in an idle second, ms |")
    print("|---|--:|--:|--:|--:|")
    for path in paths:
        (name, shape), model = port_of(path), tvm_passes.compile(path)
        model.run(inputs := {name: np.ones(shape, np.float32)})
        rounds = [[calls_per_second(model, inputs, n) for n in (1, 8)] for _ in range(5)]
        one, eight = map(statistics.median, zip(*rounds, strict=True))
        model.run(inputs)
        before = time.process_time()
        time.sleep(1)
        idle = 1e3 * (time.process_time() - before)
        print(f"| {path.stem} | {one:.0f} | {eight:.0f} | {eight / one:.2f} | {idle:.1f} |")
    print()


def main() -> None:
    parts = "start", "batches", "widths", "callers"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"ONNX files, or any of {', '.join(NETWORKS)}")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 2, 3, 7, 13, 32])
    parser.add_argument("--recogniser", type=Path, help="an ONNX file, for lines that are 48 high")
    parser.add_argument("--cost-of", type=int, nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["TVM_PASSES_CACHE"] = ""
    if args.cost_of:
        return print(json.dumps(cost_of_batches(Path(args.models[0]), args.cost_of)))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = list(files(args.models or ["resnet18", "resnet50", "mobilenet_v2"], folder))
        if "start" in args.only:
            show_start(paths, folder)
        if "batches" in args.only:
            show_batches(paths, args.batches)
        if "widths" in args.only:
            given = args.recogniser and (onnx.load(args.recogniser), 48)
            show_widths(*given or (text_recogniser(), 32), folder)
        if "callers" in args.only:
            show_callers(paths)


if __name__ == "__main__":
    main()
