"""The parts of a TVM module as files for a linker."""

from __future__ import annotations

import os
import resource
from pathlib import Path

import tvm

from .._tvm.codegen import INCLUDE_SERIALIZED, modules_in
from ..errors import Error


def object_code(module: tvm.runtime.Module) -> bytes:
    """LLVM ends the process if it cannot write, so it writes to memory.

    A limit on the size of files holds there too. An object is smaller than its assembly.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit != resource.RLIM_INFINITY and limit < len(module.inspect_source("s")):
        raise Error(f"cannot write temporary files: their size is limited to {limit:,} bytes")
    with open(os.memfd_create("object"), "rb") as file:
        module.write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
        return file.read()


def write_objects(module: tvm.runtime.Module, rest: bytes | memoryview, folder: Path) -> list[str]:
    """The names of the files to link in `folder`. `rest` is the module, `serialized`."""
    (folder / "imports.bin").write_bytes(rest)
    (folder / "imports.s").write_text(INCLUDE_SERIALIZED)
    names = ["imports.s"]
    for i, part in enumerate(modules_in(module)):
        if part.kind == "llvm":
            names.append(f"kernels{i}.o")
            (folder / names[-1]).write_bytes(object_code(part))
    return names
