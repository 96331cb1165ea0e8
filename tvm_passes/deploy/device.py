"""Running a bundle's example program: here, under qemu, or on a board over ssh."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from tvm.target import Target

from ..errors import Error, reported_as
from ..files import temporary_folder
from ..kernels.notes import notes
from . import cpu, ssh
from .bundle import Bundle
from .bundle.ports import Port, Ports
from .bundle.written import Written
from .toolchain import Toolchain, debian_triple
from .tools import call


@dataclass(frozen=True)
class Device:
    where: str
    """For a sentence: "on pi.local"."""
    prefix: tuple[str, ...] = ()
    """The command that starts a program there."""
    is_remote: bool = False
    has_glibc: bool = True


def emulator(target: Target) -> Device:
    """qemu, with the target's own model of CPU if it has one."""
    triple, family = debian_triple(cpu.triple(target)), cpu.family(cpu.triple(target))
    if target.kind.name != "llvm" or cpu.is_android(triple) or "avx512f" in cpu.features(target):
        raise Error("qemu emulates no GPU, Android or AVX-512: use a machine of the target's kind")
    if not (qemu := shutil.which(f"qemu-{family}") or shutil.which(f"qemu-{family}-static")):
        raise Error(f"qemu-{family} was not found: install the package qemu-user, or use --ssh")
    model = notes(target).get("qemu_cpu") or str(target.attrs.get("mcpu", "max"))
    # It exits with 1 after listing its CPUs.
    listed = call("qemu failed", ["sh", "-c", '"$0" -cpu help; true', qemu]).decode().split()
    model = model if "qemu_cpu" in notes(target) or model in listed else "max"
    root = Path("/usr", triple)
    has_glibc = (root / "lib/libc.so.6").exists()
    prefix = qemu, "-cpu", model, *(("-L", str(root)) if has_glibc else ())
    # qemu runs more instruction sets than it reports, so it poses as a Linux that reports few.
    prefix += "-r", "6.1"
    if model == "max":
        # It lacks some instruction sets of newer CPUs, which most models never use.
        prefix += "-E", "TVM_PASSES_SKIP_CPU_CHECK=1"
    return Device(f"under qemu-{family} -cpu {model}", prefix, has_glibc=has_glibc)


def board(host: str) -> Device:
    return Device(f"on {host}", ssh.prefix(host), is_remote=True)


def check_board(device: Device, target: Target) -> None:
    """Before any long work is done. A 64-bit Arm kernel may run 32-bit programs too."""
    theirs = ssh.machine(f"cannot run a command {device.where}", device.prefix)
    ours = cpu.family(cpu.triple(target))
    if cpu.family(theirs) != ours and (ours, theirs) != ("arm", "aarch64"):
        raise Error(f"the target is {ours}, and the CPU {device.where} is {theirs}: use --target")


def run(
    bundle: Bundle | Written,
    toolchain: Toolchain,
    device: Device,
    inputs: Sequence[np.ndarray],
    timed_runs: int = 0,
) -> tuple[list[np.ndarray], list[float]]:
    """The outputs, and the seconds of each timed run."""
    return run_each(bundle, toolchain, device, [inputs], timed_runs)[0]


def run_each(
    bundle: Bundle | Written,
    toolchain: Toolchain,
    device: Device,
    input_sets: Sequence[Sequence[np.ndarray]],
    timed_runs: int = 0,
) -> list[tuple[list[np.ndarray], list[float]]]:
    """`run` for each set of inputs. The program is built once, and sent to a board once."""
    shapes = bundle.shapes
    numbers = [_shape_number(shapes, inputs) for inputs in input_sets]
    wanted = [
        [f"output{i}-{k}" for i in range(len(shapes[0].outputs))] for k in range(len(numbers))
    ]
    threads = () if device.is_remote else ("-t", str(bundle.threads))
    what = f"the model failed to run {device.where}"
    with reported_as(what), temporary_folder() as folder:
        bundle.put_example(folder, toolchain, device.has_glibc)
        commands = []
        for k, (inputs, number) in enumerate(zip(input_sets, numbers, strict=True)):
            given = [f"input{i}-{k}" for i in range(len(inputs))]
            for file, x in zip(given, inputs, strict=True):
                (folder / file).write_bytes(x.tobytes())
            # The example of a bundle from an earlier release has one shape, and no such option.
            shape = ("-s", str(number)) if number else ()
            flags = *shape, *threads, "-n", str(timed_runs)
            commands.append(["./example", *flags, *given, *wanted[k]])
        files = _executed(what, device, folder, commands, [*chain.from_iterable(wanted)])
        lines = iter(files["printed"].splitlines())
        return [
            _result(shapes[number].outputs, [files[name] for name in names], lines, timed_runs)
            for number, names in zip(numbers, wanted, strict=True)
        ]


def _shape_number(shapes: Sequence[Ports], inputs: Sequence[np.ndarray]) -> int:
    known, given = [[p.shape for p in ports.inputs] for ports in shapes], [x.shape for x in inputs]
    if given not in known:
        raise Error(f"the bundle has no function for inputs of the shapes {given}")
    return known.index(given)


def _executed(
    what: str, device: Device, folder: Path, commands: list[list[str]], wanted: list[str]
) -> dict[str, bytes]:
    """The files `wanted`, and under "printed" what the commands print."""
    if device.is_remote:
        script = " && ".join(map(shlex.join, commands))
        return ssh.exchange(what, device.prefix, folder, ["sh", "-c", script], wanted)
    printed = b"".join(call(what, [*device.prefix, *command], folder) for command in commands)
    return {"printed": printed} | {file: (folder / file).read_bytes() for file in wanted}


def _result(
    ports: Sequence[Port], contents: Sequence[bytes], lines: Iterator[bytes], timed_runs: int
) -> tuple[list[np.ndarray], list[float]]:
    """The example prints "MILLISECONDS" for each run, then "NAME: SIZE..." for each open output."""
    seconds = [float(next(lines)) / 1e3 for _ in range(timed_runs)]
    outputs = []
    for port, content in zip(ports, contents, strict=True):
        shape = [*map(int, next(lines).split()[1:])] if port.open_axes else port.shape
        outputs.append(np.frombuffer(content, port.dtype).reshape(shape))
    return outputs, seconds
