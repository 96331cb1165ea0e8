"""The GPU of this machine, and machine code for one that is elsewhere."""

from __future__ import annotations

import io
import os
import shutil
import struct
from pathlib import Path

import tvm
from tvm.target import Target

from ..errors import Error
from . import objects, tools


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


def machine_code(source: bytes, arch: str, folder: Path) -> bytes:
    """With PTX too, which the driver of a later GPU can compile."""
    (folder / "kernels.cu").write_bytes(source)
    command = "nvcc", "--fatbin", "-O3", f"-arch={arch}", "kernels.cu"
    tools.call(f"nvcc cannot compile the kernels for {arch}", command, folder)
    return (folder / "kernels.fatbin").read_bytes()


def _sized(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def with_machine_code(module: tvm.runtime.Module, arch: str, folder: Path) -> bytes:
    """`module` serialized, with machine code where TVM would leave CUDA source.

    It compiles only on a machine with a driver. Its format is two lists of numbers and then each
    module's kind and bytes. A CUDA module's bytes begin with its format and end with its code.
    """
    stream = io.BytesIO(objects.serialized(module)[8:])
    kernels = (part for part in objects.modules_in(module) if part.kind == "cuda")
    sources = [part.inspect_source("cuda").encode() for part in kernels]

    def read(size: int = 1) -> bytes:
        header = stream.read(8)
        return header and header + stream.read(size * struct.unpack("<Q", header)[0])

    parts, cuda = [read(8), read(8)], _sized(b"cuda")
    while kind := read():
        parts += [kind] if kind == _sized(b"_lib") else [kind, read()]
        if kind == cuda and (content := parts[-1][8:]).startswith(cuda):
            source = next(each for each in sources if content.endswith(_sized(each)))
            code = machine_code(source, arch, folder)
            functions = content[len(cuda) : -len(_sized(source))]
            parts[-1] = _sized(_sized(b"cubin") + functions + _sized(code))
    return _sized(b"".join(parts))
