"""The GPU of this machine, and machine code for one that is elsewhere."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import tvm
from tvm.target import Target

from ..errors import Error
from . import tools


def architecture(target: Target) -> str:
    """Such as "sm_90". Empty for a CPU."""
    return str(target.attrs["arch"]) if target.kind.name == "cuda" else ""


def device(arch: str) -> tvm.runtime.Device:
    """The first GPU, if it can run code for `arch`."""
    prefer_nvcc()
    if not (found := tvm.cuda()).exist:
        raise Error(
            f"the model is for a CUDA GPU ({arch}), and this machine has no CUDA device, or lacks "
            "NVIDIA's driver or CUDA 13's runtime"
        )
    if int(here := found.compute_version.replace(".", "")) < int(arch[3:].rstrip("af")):
        raise Error(f"the model is for {arch}, and this GPU is sm_{here}: name that in a profile")
    return found


def prefer_nvcc() -> None:
    """TVM's default compiler, NVRTC, needs a Python package that TVM does not install."""
    if shutil.which("nvcc"):
        os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")


def compiled(kind: str, arch: str, folder: Path, source: bytes) -> bytes:
    """As "ptx", or as a "fatbin": machine code, and PTX for the driver of a later GPU."""
    (folder / "kernels.cu").write_bytes(source)
    command = "nvcc", f"--{kind}", "-O3", f"-arch={arch}", "kernels.cu"
    tools.call(f"nvcc cannot compile the kernels for {arch}", command, folder)
    return (folder / f"kernels.{kind}").read_bytes()
