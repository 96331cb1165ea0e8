"""A model as a folder of C: a header, two libraries and an example. It needs no TVM to run."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm.target import Target

from ... import arena
from ..._tvm.codegen import object_code, with_private_helpers
from ...errors import Error
from ...files import check_folder, replacing_files, temporary_files
from ...kernels.cpu.machine import Machine
from ...signature import Signature
from .. import cpu
from ..toolchain import Toolchain
from . import source
from .stages import Stage, generate
from .steps import Port, Steps

_MOST_BYTES = (2 << 30) - (64 << 20)
"""Code reaches its data by 32-bit offsets, and a 32-bit board has no more addresses."""
_FAMILIES = ("x86_64", "aarch64", "arm", "riscv64")
_LIBRARIES = ("-pthread", "-lm")


def file_names(name: str) -> list[str]:
    return [f"{name}.h", f"lib{name}.a", f"lib{name}.so", f"{name}_example.c", "Makefile"]


def check_target(target: Target) -> None:
    if target.kind.name != "llvm":
        raise Error("a C bundle is for a CPU: for a GPU, write a library with -o MODEL.so")
    if "-linux" not in (triple := cpu.triple(target)) or cpu.family(triple) not in _FAMILIES:
        raise Error(f"a C bundle is for Linux or Android on {', '.join(_FAMILIES)}, not {triple}")


def check_destination(folder: Path, name: str) -> None:
    check_folder("a bundle", folder, file_names(name))


@dataclass(frozen=True)
class Bundle:
    name: str
    inputs: list[Port]
    outputs: list[Port]
    threads: int
    arena_bytes: int
    live_bytes: int
    """The largest set of tensors alive at once, with no scratch: what the arena is judged by."""
    stored_bytes: int
    weights_bytes: int
    """In RAM, which holds Winograd's as they are transformed."""
    _build: tempfile.TemporaryDirectory[str]

    @staticmethod
    def of(
        module: tvm.IRModule, signature: Signature, target: Target, name: str, threads: int | None
    ) -> Bundle:
        """Generate everything that needs no C compiler."""
        threads = threads or Machine.of(target).cores
        program = Steps(module, signature, threads)
        weights = program.weights
        lives = arena.lifetimes(step.blocks for step in program.steps)
        offsets = arena.place(lives)
        arena_bytes = source.thread_group_bytes(threads) + arena.end_of(offsets)
        if max(arena_bytes, weights.stored_bytes + weights.transformed_bytes) > _MOST_BYTES:
            raise Error("a C bundle's weights, and its arena, must each be under 2 GB")

        stages = dict.fromkeys(s.action for s in program.steps if isinstance(s.action, Stage))
        symbols = {stage: f"{name}_stage{i}" for i, stage in enumerate(stages)}
        files = source.files(name, program, symbols, offsets, threads, arena_bytes)
        with temporary_files(), ExitStack() as on_failure:
            build = tempfile.TemporaryDirectory(prefix="tvm-passes-")
            on_failure.enter_context(build)
            code = with_private_helpers(object_code(generate(symbols, target)))
            Path(build.name, "stages.o").write_bytes(code)
            weights.write(Path(build.name, "weights.bin"))
            for file, text in files.items():
                Path(build.name, file).write_text(text, "ascii")
            on_failure.pop_all()
        live = arena.peak({block: life for block, life in lives.items() if not block.is_scratch})
        sizes = arena_bytes, live, weights.stored_bytes, weights.resident_bytes
        return Bundle(name, program.inputs, program.outputs, threads, *sizes, build)

    def write(self, folder: Path, toolchain: Toolchain) -> None:
        """Replace the bundle's own files in `folder`: all of them, or none."""
        build, library = self._compiled(toolchain), f"lib{self.name}"
        toolchain.archive(build, f"{library}.a", "run.o", "stages.o")
        flags = "-shared", "-s", f"-Wl,-soname,{library}.so", "-Wl,--version-script=exports.map"
        toolchain.cc(build, *flags, "-o", f"{library}.so", "run.o", "stages.o", *_LIBRARIES)
        check_destination(folder, self.name)
        replacing_files(folder, [build / file for file in file_names(self.name)])

    def put_example(self, folder: Path, toolchain: Toolchain, has_glibc: bool) -> None:
        """The program, which needs no library there: a gcc's own glibc may be too new."""
        parts = f"{self.name}_example.c", "run.o", "stages.o", *_LIBRARIES
        flags = "-O2", "-s", "-o", folder / "example"
        static = not (toolchain.is_zig and has_glibc)
        toolchain.cc(self._compiled(toolchain), *flags, *parts, static=static)

    def _compiled(self, toolchain: Toolchain) -> Path:
        toolchain.cc(build := Path(self._build.name), "-O3", "-fPIC", "-c", "run.c", "-o", "run.o")
        return build
