"""Hold our kernels and the peers to AVX2, on a CPU that has AVX-512.

Of the peers only OpenVINO has a switch. The others take what CPUID reports, so they are held by
changing its answers, if the CPU and the kernel allow that.
"""

import ctypes
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

SWITCHES = {"OpenVINO": ("ONEDNN_MAX_CPU_ISA", "AVX2")}
"""A variable of the environment, and its value."""


def cpu_fact(key: str) -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() == key), "")


def cpu_has(flag: str) -> bool:
    return flag in cpu_fact("flags").split()


def write_profile(folder: Path, cores: int, l2_bytes: int) -> Path:
    path = folder / "avx2.toml"
    path.write_text(f'format = 1\ncpu = "x86-64-v3"\ncores = {cores}\nl2_kb = {l2_bytes >> 10}\n')
    return path


def build_mask(folder: Path) -> Path | None:
    """The library for `hold`, or None if a process here cannot change what CPUID tells it."""
    if not cpu_has("cpuid_fault"):
        return None
    source, library = Path(__file__).with_name("hide_avx512.c"), folder / "hide_avx512.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


def hold(mask: str | None) -> None:
    """For this process, before any peer is imported. Nothing may handle SIGSEGV afterwards."""
    os.environ.update(SWITCHES.values())
    if mask and ctypes.CDLL(mask).hide_avx512():
        raise SystemExit("Linux refuses to trap CPUID here: pass --only-switches")


def described(peers: Iterable[str], is_masked: bool) -> str:
    """Who is held, and how."""
    if is_masked:
        return "Our kernels are held to AVX2, and so is every peer: AVX-512 is hidden from CPUID."
    held = [f"{name} ({'='.join(SWITCHES[name])})" for name in peers if name in SWITCHES]
    free = [name for name in peers if name not in SWITCHES]
    return (
        f"Held to AVX2: {', '.join(['our kernels', *held])}. "
        f"Not held, for want of a switch: {', '.join(free) or 'none'}."
    )
