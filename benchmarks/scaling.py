"""What a model costs to compile, and how its time and memory grow with the batch and the pixels."""

import argparse
import math
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnx
from networks import NETWORKS, files
from publish import publish

import tvm_passes
from tvm_passes.cli import inputs, output
from tvm_passes.cli.settings import Settings
from tvm_passes.compare import timing

BATCH, PIXELS = 8, 10
HEADINGS = (
    "Model",
    "Compile, s",
    "Compile, GB",
    f"Batch {BATCH}, time per image",
    "Larger input",
    "Its pixels",
    "Its time",
    "Its memory",
)


def larger(shape: list[int]) -> list[int]:
    """About `PIXELS` times the pixels, with sides in steps of at most 32."""
    plane, unit = shape[2:], min(32, shape[-1] // 8)
    sides = [round(n * PIXELS ** (1 / len(plane)) / unit) * unit for n in plane[:-1]]
    last = round(PIXELS * math.prod(plane) / math.prod(sides) / unit) * unit
    return [*shape[:2], *sides, last]


def status(key: str) -> int:
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def call_of(model: tvm_passes.Model) -> Callable[..., object]:
    """Runs it on seeded noise."""
    (example,) = inputs.examples([model._signature], Settings())
    return lambda *_: model.run(example.arrays)


def compile_for(path: Path, shape: list[int], library: Path) -> tuple[float, int]:
    """The seconds to the end of the first call, and the most memory by then."""
    start, model = time.perf_counter(), onnx.load(path)
    for dimension, n in zip(model.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
        dimension.dim_value = n
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    compiled = tvm_passes.compile(model)
    call_of(compiled)()
    cost = time.perf_counter() - start, status("VmHWM")
    compiled.save(library)
    return cost


def running_memory(library: Path) -> int:
    """What calls add to a process that has loaded the model: arena, scratch and outputs."""
    call = call_of(tvm_passes.load(library))
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def alone(function: Callable, *args: object):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def time_ratios(libraries: list[Path], threads: int) -> list[float]:
    """Of each later library to the first, round by round."""
    engines = {path.stem: call_of(tvm_passes.load(path, threads)) for path in libraries}
    first, *others = timing.race(engines, {}, track=output.rounds).values()
    pairs = (zip(each.rounds, first.rounds, strict=True) for each in others)
    return [statistics.median(a / b for a, b in each) for each in pairs]


def row(path: Path, thread_counts: list[int], folder: Path) -> list[str]:
    shape = [n.dim_value for n in onnx.load(path).graph.input[0].type.tensor_type.shape.dim]
    shapes = shape, [BATCH, *shape[1:]], larger(shape)
    libraries = [folder / f"{name}.so" for name in ("one", "batch", "large")]
    (seconds, peak), *_ = [
        alone(compile_for, path, *each) for each in zip(shapes, libraries, strict=True)
    ]
    small, large = (alone(running_memory, library) for library in libraries[::2])
    ratios = [time_ratios(libraries, threads) for threads in thread_counts]
    return [
        path.stem,
        f"{seconds:.1f}",
        f"{peak / 1e9:.2f}",
        " / ".join(f"{batch / BATCH:.2f}" for batch, _ in ratios),
        "x".join(map(str, shapes[2][2:])),
        f"{math.prod(shapes[2]) / math.prod(shape):.1f}",
        " / ".join(f"{pixels:.1f}" for _, pixels in ratios),
        f"{large / small:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"ONNX files, or any of {', '.join(NETWORKS)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' table")
    args = parser.parse_args()
    os.environ["TVM_PASSES_CACHE"] = ""  # It times the compiler.
    lines = [f"| {' | '.join(HEADINGS)} |", "|---" + "|--:" * (len(HEADINGS) - 1) + "|"]
    print(*lines, sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        for path in files(args.models, Path(folder)):
            lines.append(f"| {' | '.join(row(path, args.threads, Path(folder)))} |")
            print(lines[-1], flush=True)
    if args.publish:
        publish("scaling", lines)


if __name__ == "__main__":
    main()
