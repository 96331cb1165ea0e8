"""A C bundle's sizes, its speed beside `Model.run`, and llvm-mca's estimate for a Cortex-A72."""

import argparse
import ctypes
import json
import math
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from assembly import LAYERS, MULTIPLY, inner_loop
from networks import files

import tvm_passes
from tvm_passes.build import Request, read_program
from tvm_passes.cli import options, output
from tvm_passes.compare import peers, timing
from tvm_passes.compare.accuracy import relative_error
from tvm_passes.deploy import toolchain
from tvm_passes.deploy.bundle import Bundle
from tvm_passes.fold.plan import Options


def written(path: Path, profile: str, folder: Path) -> Bundle:
    program, target = read_program(path), tvm_passes.target(profile)
    bundle, _ = Request(program, program.signature, target, Options()).bundle("model", None)
    bundle.write(folder, toolchain.find(target))
    return bundle


def show_sizes(path: Path, profiles: list[str], folder: Path) -> None:
    tensors = onnx.load(path).graph.initializer
    weights = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in tensors)
    print(f"The ONNX file's weights are {weights / 1e6:.1f} MB.\n")
    print("| Target | Threads | .so adds, kB | .a adds, kB | Arena, MB | Alive, MB | RAM, MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for profile in profiles:
        bundle = written(path, profile, folder)
        added = [(folder / f"libmodel.{kind}").stat().st_size - weights for kind in ("so", "a")]
        arena, alive = bundle.arena_bytes, bundle.live_bytes
        print(
            f"| `{profile}` | {bundle.threads} | {added[0] / 1e3:.0f} | {added[1] / 1e3:.0f} "
            f"| {arena / 1e6:.2f} ({arena / alive:.2f}x) | {alive / 1e6:.2f} "
            f"| {(arena + bundle.weights_bytes) / 1e6:.0f} |",
            flush=True,
        )


@contextmanager
def started(bundle: Bundle, library: ctypes.CDLL, threads: int) -> Iterator[peers.Engine]:
    arena = ctypes.create_string_buffer(bundle.arena_bytes)

    def run(inputs: peers.Inputs) -> list[np.ndarray]:
        outputs = [np.empty(port.shape, port.dtype) for port in bundle.outputs]
        pointers = (ctypes.c_void_p(x.ctypes.data) for x in (*inputs.values(), *outputs))
        assert library.model_run(arena, *pointers) == 0
        return outputs

    assert library.model_start(arena, ctypes.c_size_t(len(arena)), threads) == 0
    try:
        yield run
    finally:
        library.model_stop(arena)


def show_speed(path: Path, thread_counts: list[int], rounds: int, folder: Path) -> None:
    bundle, job = written(path, "host", folder), options.prepare(path)
    library = ctypes.CDLL(folder / "libmodel.so")
    job.model.save(saved := folder / "saved.so")
    print("| Threads | Bundle, ms | `Model.run`, ms | Ratio | Difference |\n|--:|--:|--:|--:|--:|")
    for threads in thread_counts:
        with started(bundle, library, threads) as run:
            engines = {"bundle": run, "model": tvm_passes.load(saved, threads).run}
            error = max(map(relative_error, *(each(job.inputs) for each in engines.values())))
            times = timing.race(engines, job.inputs, rounds, output.rounds)
        ours, theirs = (1e3 * each.median for each in times.values())
        print(f"| {threads} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | {error:.0e} |")


def multiplies_per_cycle(loop: str) -> float:
    command = "llvm-mca", "-mtriple=aarch64", "-mcpu=cortex-a72", "-iterations=1000", "-json"
    report = json.loads(subprocess.check_output(command, input=loop + "\n", text=True))
    cycles = report["CodeRegions"][0]["SummaryView"]["TotalCycles"]
    return 1000 * len(MULTIPLY.findall(loop)) / cycles


def show_estimates() -> None:
    """The peak is what it gives a loop of nothing but independent multiply-adds."""
    peak = multiplies_per_cycle("\n".join(f"\tfmla\tv{i}.4s, v30.4s, v31.s[0]" for i in range(24)))
    print("| Convolution | Kernel | Estimated share of peak |\n|---|---|--:|")
    for layer in LAYERS:
        name, loop = inner_loop("raspberry-pi-4", layer)
        print(f"| {layer} | {name} | {math.floor(100 * multiplies_per_cycle(loop) / peak)}% |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet18", help="an ONNX file, or a network")
    parser.add_argument("--targets", nargs="+", default=["host", "raspberry-pi-4"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="0 times nothing")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (path,) = files([args.model], Path(folder))
        show_sizes(path, args.targets, Path(folder))
        print()
        if args.rounds:
            show_speed(path, args.threads, args.rounds, Path(folder))
            print()
    show_estimates()


if __name__ == "__main__":
    main()
