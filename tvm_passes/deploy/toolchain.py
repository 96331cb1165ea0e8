"""Finding a C compiler for a target."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tvm.target import Target, codegen

from ..errors import Error, reported_as
from ..kernels.notes import notes
from . import cpu
from .tools import call

GLIBC = "2.27"
"""JetPack 4's, which is older than Raspberry Pi OS's, and the first for RISC-V."""
_ZIG = (sys.executable, "-m", "ziglang")
_ANDROID_PAGES = "-Wl,-z,max-page-size=16384", "-Wl,-z,common-page-size=16384"
"""Android 15 may have pages of 16 kB, and before r28 the NDK aligns segments for 4 kB."""


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    triple: str
    """As Debian spells it."""
    model: str = ""
    """The CPU that zig compiles C for, if not the architecture's baseline."""

    @property
    def is_zig(self) -> bool:
        return self.command == _ZIG

    @property
    def name(self) -> str:
        return "ziglang" if self.is_zig else Path(self.command[0]).name

    def cc(self, folder: Path, *args: str | Path, static: bool = False) -> None:
        """Run the compiler in a temporary `folder`."""
        flags = ["-static"] if static else []
        if cpu.is_android(self.triple) and "-c" not in args:
            flags += _ANDROID_PAGES
        if self.is_zig:
            # It has no glibc to link statically, but it has musl.
            system = self.triple.replace("-gnu", "-musl") if static else self.triple
            system += f".{GLIBC}" if "-gnu" in system else ""
            # With one set of flags it builds its support libraries once, and with no sanitizer.
            flags = ["cc", "-target", system, "-O2", "-g0", "-s", *flags]
            if self.model:
                flags.append(f"-mcpu={self.model}")
        self._call(folder, [*self.command, *flags, *args])

    def archive(self, folder: Path, library: str, *objects: str) -> None:
        if self.is_zig:
            ar = [*_ZIG, "ar"]
        else:
            ar = [os.fsdecode(self._call(folder, [*self.command, "-print-prog-name=ar"])).strip()]
        self._call(folder, [*ar, "rcs", library, *objects])

    def _call(self, folder: Path, command: list[str | Path]) -> bytes:
        return call(f"{self.name} failed", command, folder)


def debian_triple(triple: str) -> str:
    """With no vendor or version: armv7-unknown-linux-gnueabihf is arm-linux-gnueabihf."""
    abi = triple.partition("-linux-")[2] or "gnu"
    return f"{cpu.family(triple)}-linux-{abi}"


def find(target: Target, variables: tuple[str, ...] = ("CC",)) -> Toolchain:
    """The profile's compiler, or else the first that this machine has for the target's CPU."""
    triple = debian_triple(cpu.triple(target))
    if "cc" in (facts := notes(cpu.host(target))):
        command = _words(facts["cc"], "the profile's cc")
        if not _builds_for(command, triple):
            raise Error(f"the profile's cc, {facts['cc']!r}, is no C compiler for {triple} here")
        return Toolchain(command, triple)
    model = str(cpu.host(target).attrs.get("mcpu", ""))
    for command in _candidates(triple, model, variables):
        if command == _ZIG or _builds_for(command, triple):
            return Toolchain(command, triple, _zig_model(cpu.host(target)))
    raise Error(f"no C compiler for {triple} was found: {_advice(triple)}")


def _zig_model(target: Target) -> str:
    """A bundle's C must run on a CPU that it refuses, and zig's 32-bit Arm is v7 with NEON."""
    if cpu.family(cpu.triple(target)) != "arm":
        return ""
    if codegen.target_has_features("v7", target):
        # A Raspberry Pi 1's CPU, but with v7's memory barriers, since v8 may trap the older ones.
        return "arm1176jzf_s+db"
    return str(target.attrs.get("mcpu", "")).replace("-", "_")


def _is_native(triple: str) -> bool:
    return triple == debian_triple(cpu.triple(Target("llvm")))


def _candidates(triple: str, model: str, variables: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """For another machine zig comes first, since a gcc's glibc may be newer than the one there."""
    yield from (_words(os.environ[name], name) for name in variables if os.environ.get(name))
    own = [("gcc",), ("clang",), ("cc",)] if _is_native(triple) else []
    if model in ("", codegen.llvm_get_system_cpu()):
        yield from own
    if not cpu.is_android(triple) and find_spec("ziglang"):
        yield _ZIG
    yield from (*own, (f"{triple}-gcc",), (_clang(triple),))


def _clang(triple: str) -> str:
    """The NDK has its own name for 32-bit Arm."""
    return f"{triple}-clang".replace("arm-linux-android", "armv7a-linux-android")


def _words(text: str, what: str) -> tuple[str, ...]:
    """A command whose program is found from any folder."""
    with reported_as(f"cannot read {what} as a command"):
        program, *flags = shlex.split(text)
    program = os.path.expanduser(program)
    return (os.path.abspath(program) if os.sep in program else program, *flags)


def _builds_for(command: tuple[str, ...], triple: str) -> bool:
    """`CC` is often set, and to a compiler for this machine."""
    if not shutil.which(command[0]):
        return False
    theirs = call(f"{command[0]} failed", [*command, "-dumpmachine"]).decode(errors="replace")
    return all(trait(theirs) == trait(triple) for trait in (cpu.family, cpu.is_android))


def _advice(triple: str) -> str:
    if cpu.is_android(triple):
        return f"install the Android NDK, and put its {_clang(triple)} on the PATH or in CC"
    package = "gcc" if _is_native(triple) else f"gcc-{triple.replace('_', '-')}"
    return f"`pip install ziglang` (the extra `edge`), or install the package {package}"
