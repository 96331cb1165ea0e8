"""A bundle's shared library as it lies in its folder, so that the file that ships can be run."""

from __future__ import annotations

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ...errors import Error, reported_as
from ...files import MARK, temporary_folder
from ...sizes import size_in_bytes
from ..toolchain import Toolchain
from .ports import Port, Ports
from .source import SHAPE_HEADING, WITH_PRECISION

_PORT = re.compile(r"^/\* (\w+): (\w+), of shape \[([\d?, ]*)\](?:, at most \[(.*)\])? \*/", re.M)


@dataclass(frozen=True)
class Written:
    library: Path
    name: str
    shapes: list[Ports]
    """As the header names them, which is not as the model does."""
    threads: int

    @staticmethod
    def of(library: Path, threads: int) -> Written | None:
        """None unless `library` is a `libNAME.so` that has our `NAME.h` beside it."""
        name = library.name.removeprefix("lib").removesuffix(".so")
        if (
            library.name != f"lib{name}.so"
            or not (header := library.with_name(f"{name}.h")).exists()
        ):
            return None
        with reported_as(f"cannot read {header}"):
            if MARK not in (text := header.read_text()):
                return None
            shapes = [*map(_ports, text.split(SHAPE_HEADING)[1:] or [text])]
        return Written(library, name, shapes, threads)

    def precision(self) -> str | None:
        """What `compile` was given."""
        with reported_as(f"cannot read {self.library}"):
            found = re.search(rf"{WITH_PRECISION}(\w+)\0".encode(), self.library.read_bytes())
        return found[1].decode() if found else None

    def put_example(self, folder: Path, toolchain: Toolchain, has_glibc: bool) -> None:
        """The program, and the library that it loads from its own folder."""
        if not has_glibc:
            raise Error(
                f"to run {self.library} the emulator needs the target's glibc: install Debian's "
                "libc6-arm64-cross or its like, or use --ssh"
            )
        with reported_as(f"cannot read {self.library}"):
            shutil.copy(self.library, folder)
        source = self.library.resolve().with_name(f"{self.name}_example.c")
        flags = "-L", folder, f"-l{self.name}", "-Wl,-rpath,$ORIGIN", "-pthread", "-lm"
        with temporary_folder() as build:
            try:
                toolchain.cc(build, "-O2", "-o", folder / "example", source, *flags)
            except Error as error:
                problem = f"cannot link {self.library} for {toolchain.triple} (is --target right?)"
                raise Error(f"{problem}: {error}") from error


def _ports(text: str) -> Ports:
    ports = [_port(*found) for found in _PORT.findall(text)]
    inputs = [port for port in ports if port.name.startswith("input")]
    return Ports(inputs, ports[len(inputs) :])


def _port(name: str, dtype: str, sizes: str, capacity: str) -> Port:
    shape = tuple(json.loads(f"[{capacity or sizes}]"))
    open_axes = tuple(axis for axis, size in enumerate(sizes.split(", ")) if size == "?")
    return Port(name, dtype, shape, size_in_bytes(shape, dtype), open_axes)
