"""A model as a folder of C: a header, two libraries, and ways to call them. It needs no TVM."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tvm.target import Target

from ..._tvm.codegen import object_code, with_private_helpers
from ...errors import Error
from ...files import MARK, check_folder, replacing_files, temporary_files
from .. import cpu
from ..toolchain import Toolchain
from . import cpu_check, names, source
from .memory import Memory
from .ports import Ports
from .stages import Stage, generate

_FAMILIES = ("x86_64", "aarch64", "arm", "riscv64")
_LIBRARIES = ("-pthread", "-lm")


def check_target(target: Target) -> None:
    if target.kind.name != "llvm":
        raise Error("a C bundle is for a CPU: for a GPU, write a library with -o MODEL.so")
    if "-linux" not in (triple := cpu.triple(target)) or cpu.family(triple) not in _FAMILIES:
        raise Error(f"a C bundle is for Linux or Android on {', '.join(_FAMILIES)}, not {triple}")


def check_destination(folder: Path, name: str) -> None:
    check_folder("a bundle", folder, names.essential_files(name))


def _is_free(path: Path) -> bool:
    """Ours begin with the mark. A user's own file may well quote it further down."""
    try:
        with path.open("rb") as file:
            return file.readline().startswith(f"# {MARK}".encode())
    except OSError:
        return not os.path.lexists(path)


@dataclass(frozen=True)
class Bundle:
    name: str
    memory: Memory
    _build: tempfile.TemporaryDirectory[str]

    @property
    def shapes(self) -> list[Ports]:
        return [program.ports for program in self.memory.programs]

    @property
    def threads(self) -> int:
        return self.memory.threads

    @staticmethod
    def of(memory: Memory, target: Target, name: str, precision: str | None) -> Bundle:
        """Generate everything that needs no C compiler."""
        actions = (step.action for program in memory.programs for step in program.steps)
        stages = dict.fromkeys(action for action in actions if isinstance(action, Stage))
        symbols = {stage: f"{name}_stage{i}" for i, stage in enumerate(stages)}
        files = source.files(name, memory, symbols, target, precision) | cpu_check.files(target)
        with temporary_files(), ExitStack() as on_failure:
            build = tempfile.TemporaryDirectory(prefix="tvm-passes-")
            on_failure.enter_context(build)
            code = with_private_helpers(object_code(generate(symbols, target)))
            Path(build.name, "stages.o").write_bytes(code)
            memory.weights.write(Path(build.name, "weights.bin"))
            for file, text in files.items():
                Path(build.name, file).write_text(text, "ascii")
            on_failure.pop_all()
        return Bundle(name, memory, build)

    def write(self, folder: Path, toolchain: Toolchain) -> list[str]:
        """Replace the bundle's own files in `folder`, all of them or none, and give their names."""
        build, library = self._compiled(toolchain), f"lib{self.name}"
        toolchain.archive(build, f"{library}.a", "run.o", "stages.o")
        flags = "-shared", "-s", f"-Wl,-soname,{library}.so", "-Wl,--version-script=exports.map"
        toolchain.cc(build, *flags, "-o", f"{library}.so", "run.o", "stages.o", *_LIBRARIES)
        check_destination(folder, self.name)
        optional = (file for file in names.optional_files(self.name) if _is_free(folder / file))
        written = [*names.essential_files(self.name), *optional]
        replacing_files(folder, [build / file for file in written])
        return written

    def remarks(self, written: list[str]) -> Iterator[str]:
        """What a user should hear, once the files `written` are in place."""
        name = self.name
        for number, ports in enumerate(self.shapes):
            if len(self.shapes) > 1:
                inputs = ", ".join(f"{port.name} {port.shown_shape}" for port in ports.inputs)
                yield f"{name}_run_{number} takes {inputs}"
            for port in ports.outputs:
                if port.open_axes:
                    shape = f"{port.shown_shape}, with a capacity of {list(port.shape)}"
                    yield f"Output {port.name!r} has a shape that depends on the data: {shape}"
        if any(program.sizes.is_capped for program in self.memory.programs):
            yield "--capacity also limits sizes inside this model: above it, a run gives no outputs"
        module, script, _ = optional = names.optional_files(name)
        advice = (
            "for the Python module, use another --name or folder",
            "for the CMake target, use another --name or folder",
            f"it can include({script})",
        )
        for file, remedy in zip(optional, advice, strict=True):
            if file not in written:
                yield f"Left {file} as it is, since tvm-passes did not write it: {remedy}"
        if module != f"{name}.py":
            yield f"The Python module is {module}, since Python has a use for {name!r}"
        if (target := names.cmake_target(name)) != name:
            yield f"The CMake target is {target}, since CMake has a use for {name!r}"

    def put_example(self, folder: Path, toolchain: Toolchain, has_glibc: bool) -> None:
        """The program, which needs no library there: a gcc's own glibc may be too new."""
        parts = f"{self.name}_example.c", "run.o", "stages.o", *_LIBRARIES
        flags = "-O2", "-s", "-o", folder / "example"
        static = not (toolchain.is_zig and has_glibc)
        toolchain.cc(self._compiled(toolchain), *flags, *parts, static=static)

    def _compiled(self, toolchain: Toolchain) -> Path:
        toolchain.cc(build := Path(self._build.name), "-O3", "-fPIC", "-c", "run.c", "-o", "run.o")
        return build
