"""Hold our kernels and the peers to AVX2, on a CPU that has AVX-512.

Of the peers only OpenVINO has a switch. The others take what CPUID reports, so they are held by
changing its answers, if the CPU and the kernel allow that.
"""

import ctypes
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import tvm_passes

SWITCHES = {"OpenVINO": ("ONEDNN_MAX_CPU_ISA", "AVX2")}
"""A variable of the environment, and its value."""
_PROFILE = "BENCHMARK_AVX2_PROFILE"


def cpu_fact(key: str) -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() == key), "")


def cpu_has(flag: str) -> bool:
    return flag in cpu_fact("flags").split()


def write_profile(folder: Path) -> Path:
    """With this machine's cores and L2 size."""
    from tvm_passes.kernels.cpu.machine import Machine

    path, host = folder / "avx2.toml", Machine.of(tvm_passes.target("host"))
    sizes = f"cores = {host.cores}\nl2_kb = {host.l2_bytes >> 10}"
    path.write_text(f'format = 1\ncpu = "x86-64-v3"\n{sizes}\n')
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


def run_held(script: Sequence[str]) -> int:
    """Run a script, with its arguments, in a process that is held from its start."""
    with tempfile.TemporaryDirectory() as folder:
        if not (mask := build_mask(Path(folder))):
            raise SystemExit("this machine cannot hide AVX-512 from a process")
        variables = os.environ | {_PROFILE: str(write_profile(Path(folder)))}
        return subprocess.run([sys.executable, __file__, mask, *script], env=variables).returncode


def profile() -> str:
    """What to compile for, in a script that `run_held` may have started."""
    return os.environ.get(_PROFILE, "host")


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


if __name__ == "__main__":
    # This loads TVM, which installs a handler of SIGSEGV, and so must come before ours.
    tvm_passes.target(profile())
    _, library, *sys.argv = sys.argv
    hold(library)
    runpy.run_path(sys.argv[0], run_name="__main__")
