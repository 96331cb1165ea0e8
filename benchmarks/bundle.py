"""A C bundle's sizes, its speed beside `Model.run`, and what a budget of RAM costs it."""

import argparse
import ctypes
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import onnx
from networks import files

import tvm_passes
from tvm_passes.cli import compiling, output
from tvm_passes.cli.model_file import ModelFile
from tvm_passes.cli.settings import Settings
from tvm_passes.compare import peers, timing
from tvm_passes.compare.accuracy import relative_error
from tvm_passes.deploy import toolchain
from tvm_passes.deploy.bundle import Bundle
from tvm_passes.fold.plan import Options
from tvm_passes.kernels.cpu.conv.winograd_plan import direct_cycles, plan_for
from tvm_passes.kernels.cpu.machine import Machine
from tvm_passes.kernels.specs import Conv
from tvm_passes.program import read_program
from tvm_passes.relax.pipeline import Pipeline
from tvm_passes.request import Request


def written(path: Path, profile: str, folder: Path, precision: str | None = None) -> Bundle:
    program, target = read_program(path), tvm_passes.target(profile)
    request = Request(program, [program.signature], target, Options(), precision=precision)
    bundle, _ = request.bundle("model", None)
    bundle.write(folder, toolchain.find(target))
    return bundle


def show_sizes(path: Path, profiles: list[str], folder: Path) -> None:
    tensors = onnx.load(path).graph.initializer
    weights = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in tensors)
    print(f"The ONNX file's weights are {weights / 1e6:.1f} MB.\n")
    print("| Target | Precision | Threads | .so, MB | Arena, MB | Alive, MB | RAM, MB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for profile, precision in product(profiles, (None, "float16")):
        memory = written(path, profile, folder, precision).memory
        stored = (folder / "libmodel.so").stat().st_size
        sizes = stored, memory.arena_bytes, memory.live_bytes, memory.peak_bytes
        cells = [f"`{profile}`", precision or "", str(memory.threads)]
        cells += (f"{n / 1e6:.1f}" for n in sizes)
        print(f"| {' | '.join(cells)} |", flush=True)


def show_prices(path: Path, profile: str) -> None:
    """The cost model's estimate for the convolutions, at each price of a byte of RAM."""
    program, passes = read_program(path), Pipeline(Options())
    with tvm_passes.target(profile) as target:
        passes(program.folded(program.signature, Options())[0])
    convs, own = [c.spec for c in passes.calls if isinstance(c.spec, Conv)], Machine.of(target)
    machines = {
        "As fast as can be": replace(own, cycles_per_byte=0),
        "By default": own,
        "No weights grow": replace(own, cycles_per_byte=1e9),
        "No Winograd": replace(own, winograd=False),
    }
    print(f"| `{profile}` | Weights grow by, MB | Estimated time |\n|---|--:|--:|")
    cycles = []
    for name, machine in machines.items():
        plans = [(conv, plan_for(conv, machine)) for conv in convs]
        cycles.append(sum(p.cycles if p else direct_cycles(conv, machine) for conv, p in plans))
        growth = sum(plan.growth for _, plan in plans if plan)
        print(f"| {name} | {growth / 1e6:.0f} | {cycles[-1] / cycles[0]:.2f} |")


@contextmanager
def started(bundle: Bundle, library: ctypes.CDLL, threads: int) -> Iterator[peers.Engine]:
    arena = ctypes.create_string_buffer(bundle.memory.arena_bytes)

    def run(inputs: peers.Inputs) -> list[np.ndarray]:
        outputs = [np.empty(port.shape, port.dtype) for port in bundle.shapes[0].outputs]
        pointers = (ctypes.c_void_p(x.ctypes.data) for x in (*inputs.values(), *outputs))
        assert library.model_run(arena, *pointers) == 0
        return outputs

    assert library.model_start(arena, ctypes.c_size_t(len(arena)), threads) == 0
    try:
        yield run
    finally:
        library.model_stop(arena)


def show_speed(path: Path, thread_counts: list[int], rounds: int, folder: Path) -> None:
    bundle = written(path, "host", folder)
    (job,) = compiling.prepare(ModelFile(path), Settings())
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
        show_prices(path, "raspberry-pi-4")


if __name__ == "__main__":
    main()
