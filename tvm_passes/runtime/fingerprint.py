"""What decides a build, besides the model and the options: our code, TVM, and this machine."""

from __future__ import annotations

import hashlib
import json
import os
from functools import cache
from pathlib import Path

from .. import installed
from ..deploy.instruction_sets import usable_on_x86
from .threads import thread_count

_PACKAGE = Path(__file__).parents[1]
_CPU_KEYS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU part", "isa", "uarch")
"""Of /proc/cpuinfo, on x86, Arm and RISC-V."""


def key(*facts: object) -> str:
    """For the cache."""
    cores = len(os.sched_getaffinity(0)), thread_count(None)
    linkers = os.environ.get("CC"), os.environ.get("CXX")
    return digest(_software(), _cpu(), cores, linkers, facts)


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=repr).encode()).hexdigest()


def is_known_by_name(target: object) -> bool:
    """Whether it is a shipped profile that `key` covers. It knows nothing of this machine's GPU."""
    is_name = isinstance(target, str) and target != "cuda"
    return is_name and f"{target}.toml" in os.listdir(_PACKAGE / "targets")


@cache
def _software() -> list[object]:
    """Our own files stand for our version, which not every change moves."""
    files = {*_PACKAGE.rglob("*.*"), *(_PACKAGE / "targets").iterdir()}
    ours = hashlib.sha256()
    for path in sorted(path for path in files if path.suffix in (".py", ".ll", ".c", ".toml")):
        ours.update(hashlib.sha256(path.read_bytes()).digest())
    libraries = sorted((installed.folder("tvm") / "lib").glob("*.so"))
    return [ours.hexdigest(), installed.tvm_version(), [path.stat().st_size for path in libraries]]


@cache
def _cpu() -> list[object]:
    with open("/proc/cpuinfo", errors="replace") as file:
        first = file.read(1 << 14).partition("\n\n")[0].splitlines()
    caches = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return [
        [line for line in first if line.partition(":")[0].strip() in _CPU_KEYS],
        sorted(usable_on_x86()) if os.uname().machine == "x86_64" else os.uname().machine,
        [path.read_text() for path in caches],
    ]
