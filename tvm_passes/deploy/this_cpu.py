"""What this CPU can run. TVM is imported only if nothing else can tell."""

from __future__ import annotations

import re
import sysconfig
from collections.abc import Iterable

from ..errors import Error
from .instruction_sets import reported_by_linux, usable_on_x86

_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}
_FAMILIES = ((r"(arm|thumb)(v[4-9][\w.]*)?", "arm"), (r"i[3-6]86", "i386"))


def canonical(triple: str) -> str:
    """A triple, or its architecture alone, with "x86_64" for "amd64" and "aarch64" for "arm64"."""
    arch, dash, rest = triple.partition("-")
    return _ALIASES.get(arch, arch) + dash + rest


def family(triple: str) -> str:
    """LLVM's back end for a triple: "arm" for "armv7l-linux-gnueabihf"."""
    arch = canonical(triple).partition("-")[0]
    return next((name for pattern, name in _FAMILIES if re.fullmatch(pattern, arch)), arch)


def architecture() -> str:
    """Of this process, which on a 64-bit kernel may be a 32-bit one."""
    return canonical(sysconfig.get_config_var("HOST_GNU_TYPE")).partition("-")[0]


def lacking(needed: Iterable[str]) -> list[str]:
    """An instruction set that the machine cannot tell of is taken to be there."""
    here, needed = family(architecture()), list(needed)
    if here in ("aarch64", "arm", "riscv64"):
        present = reported_by_linux(here)
    elif usable_on_x86().issuperset(needed):
        return []
    else:
        from .._tvm.codegen import host_features

        present = host_features()
    return [feature for feature in needed if not present.get(feature, True)]


def check_runs(arch: str, needed: Iterable[str]) -> None:
    if family(arch) != family(here := architecture()):
        raise Error(f"the model was compiled for {canonical(arch)}, and this machine is {here}")
    if missing := lacking(needed):
        raise Error(f"the model needs CPU features that this machine lacks: {', '.join(missing)}")
