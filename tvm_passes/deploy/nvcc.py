"""From CUDA source to machine code, with exact arithmetic."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import tvm
from tvm.target import Target

from .._tvm.cuda import by_nvrtc, wrap_compiler
from ..errors import Error
from ..files import temporary_folder
from ..kernels.notes import notes
from . import tools

_ARCH = ContextVar("arch", default="")
_EXACT_OPTIONS = "--ftz=false", "--prec-div=true", "--prec-sqrt=true"
_EXACT_FUNCTIONS = "".join(
    f"#define {name}f({', '.join(args)}) float({name}({', '.join(f'double({x})' for x in args)}))\n"
    for name in ("exp", "exp2", "exp10", "log", "log2", "log10", "pow", "sin", "cos", "tan", "tanh")
    for args in ["xy" if name == "pow" else "x"]
)
"""No option gives these their accuracy back, but fast math leaves those of float64 alone."""


def is_installed() -> bool:
    return shutil.which("nvcc") is not None


def compiled(kind: str, arch: str, source: bytes) -> bytes:
    """As "ptx", or as a "fatbin": machine code, and PTX for the driver of a later GPU."""
    with temporary_folder() as folder:
        (folder / "kernels.cu").write_bytes(source)
        command = "nvcc", f"--{kind}", "-O3", f"-arch={arch}", "kernels.cu"
        tools.call(f"nvcc cannot compile the kernels for {arch}", command, folder)
        return (folder / f"kernels.{kind}").read_bytes()


def check_version(target: Target) -> None:
    """A driver loads machine code from any toolkit of its own major version, or an older one."""
    if not (newest := notes(target).get("cuda")):
        return
    if not is_installed():
        if tvm.cuda().exist:  # TVM then leaves no source for the device to compile.
            raise Error(f"the target's driver is of CUDA {newest}: put that nvcc on the PATH")
        return
    said = tools.call("cannot ask nvcc for its version", ["nvcc", "--version"])
    if not (found := re.search(rb"release ((\d+)\.\d+)", said)):
        raise Error("cannot tell from `nvcc --version` which CUDA it belongs to")
    if int(found[2]) > int(newest):
        raise Error(
            f"nvcc is of CUDA {found[1].decode()}, whose code the target's driver, of CUDA "
            f"{newest}, cannot load: put an nvcc of CUDA {newest} first on the PATH. For a newer "
            "driver, set `cuda` in a profile, as jetson-orin-jetpack7 does"
        )


@contextmanager
def exactly(arch: str) -> Iterator[None]:
    """Around a build or a load, in which TVM compiles source if it has a driver.

    By itself it passes --use_fast_math, with which `pow(-2, 2)` is NaN and small numbers are zero,
    and it leaves out the PTX.
    """
    _take_over()
    token = _ARCH.set(arch)
    try:
        yield
    finally:
        _ARCH.reset(token)


@cache
def _take_over() -> None:
    """Any other build in this process is compiled as it was before."""

    def ours(source: str, theirs: Callable[[str], bytes]) -> bytes:
        if not (arch := _ARCH.get()):
            return theirs(source)
        if is_installed():
            return compiled("fatbin", arch, source.encode())
        return by_nvrtc(_EXACT_FUNCTIONS + source, arch, _EXACT_OPTIONS)

    wrap_compiler(ours)
