"""Writing a saved model: one shared library for TVM's runtime.

Its read-only data is TVM's bytecode, which holds the manifest as plain text, and then the contents:
a marker by which to find them in the file, the packed weights, and the pool of threads.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from functools import partial
from importlib import resources
from pathlib import Path

import tvm
from tvm.target import Target
from tvm_ffi import libinfo

from .._tvm.codegen import (
    INCLUDE_SERIALIZED,
    modules_in,
    object_code,
    serialized,
    with_machine_code,
)
from ..arena import ALIGNMENT, aligned
from ..files import temporary_folder
from . import cpu, gpu, nvcc, pool, toolchain
from .executable import Executable
from .manifest import Contents

_INCLUDE_CONTENTS = f"""\
.section .rodata
.balign {ALIGNMENT}
.global tvm_passes_contents
.hidden tvm_passes_contents
tvm_passes_contents: .incbin "contents.bin"
"""


def linker(target: Target) -> toolchain.Toolchain:
    """For the target's CPU, which for a GPU is the one beside it."""
    nvcc.check_version(target)
    return toolchain.find(target, ("CXX", "CC"))


def link(executable: Executable, path: Path, scratch: Path | None = None) -> None:
    """The linker's inputs, which are as large as the library, lie in `scratch` meanwhile."""
    target = executable.target
    compiler, arch = linker(target), gpu.architecture(target)
    has_pool = not arch and cpu.is_this_system(target)
    codes = [part.object_code() for part in executable.parts]
    with temporary_folder(scratch) as folder:
        contents = _write_contents(executable, pool.linked(compiler) if has_pool else b"", folder)
        module = executable.for_library(contents)
        rest: bytes | memoryview
        if arch and nvcc.is_installed():
            rest = with_machine_code(module, partial(nvcc.compiled, "fatbin", arch))
        else:
            rest = serialized(module)
        own = [part.module for part in executable.parts]
        others = (
            m for m in modules_in(module) if m.kind == "llvm" and not any(map(m.same_as, own))
        )
        codes += map(object_code, others)
        inputs = {f"kernels{i}.o": code for i, code in enumerate(codes)}
        inputs["imports.s"] = (INCLUDE_SERIALIZED + _INCLUDE_CONTENTS).encode()
        for name, content in (*inputs.items(), ("imports.bin", rest)):
            (folder / name).write_bytes(content)
        table = [_weight_table(contents, compiler, folder)] if contents.weights else []
        compiler.cc(folder, "-shared", "-fPIC", "-o", path.absolute(), *inputs, *table, "-lm")


def _write_contents(executable: Executable, pool_code: bytes, folder: Path) -> Contents:
    marker = hashlib.sha256(f"contents {list(executable.weights)}".encode()).digest()
    places = {}
    with (folder / "contents.bin").open("wb") as file:
        file.write(marker)
        for digest, weight in executable.weights.items():
            if weight.file:
                weight.file.check_unchanged()
            places[digest] = file.seek(aligned(file.tell())), weight.kind
            file.write(weight.content.data)
        size = file.tell()
        where = (pool.version(), size, file.write(pool_code)) if pool_code else None
        return Contents(marker.hex(), size, places, where)


def _weight_table(contents: Contents, compiler: toolchain.Toolchain, folder: Path) -> str:
    """The name of its object file."""
    (folder / "weights.inc").write_text("".join(_table_lines(contents)))
    (folder / "weights.c").write_bytes((resources.files(__package__) / "weights.c").read_bytes())
    headers = libinfo.find_include_path(), libinfo.find_dlpack_include_path()
    flags = (f"-I{each}" for each in headers)
    # The linker may be a C++ compiler.
    compiler.cc(folder, "-fPIC", "-O2", *flags, "-c", "-x", "c", "weights.c", "-o", "weights.o")
    return "weights.o"


def _table_lines(contents: Contents) -> Iterator[str]:
    for offset, (name, shape) in contents.weights.values():
        dtype, strides = tvm.DataType(name), (math.prod(shape[i + 1 :]) for i in range(len(shape)))
        numbers = offset, int(dtype.type_code), dtype.bits, len(shape), *shape, *strides
        yield f"WEIGHT({', '.join(map(str, numbers))})\n"
