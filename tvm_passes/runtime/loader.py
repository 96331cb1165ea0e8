"""Opening a saved library. Its code is copied, and its weights are mapped.

The system's loader is never given the file itself. It would hand back the old library for a path
that was loaded before, and if the file were written over, the process would crash even as it exits.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ..arena import ALIGNMENT
from ..deploy import manifest as manifests
from ..deploy import pool as pool_code
from ..deploy.weights import MappedFile
from ..errors import Error
from . import ffi
from .builds import Build, check_runs_here
from .pool import the_pool


def read(file: BinaryIO, name: object) -> Build:
    if not file.seekable():
        with open(os.memfd_create("piped"), "w+b") as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            return read(copy, name)
    _check_whole(file, name)
    content = (mapped := MappedFile(file, name)).content
    check_runs_here(manifest := manifests.find(content, name))
    contents = manifest.contents
    start = content.find(bytes.fromhex(contents.marker), 0)
    if start < 0 or start % ALIGNMENT or start + contents.size > len(content):
        raise Error(f"{name} is damaged: its weights are not where its manifest says")
    if contents.pool and contents.pool[0] == pool_code.version():
        _, offset, size = contents.pool
        the_pool(lambda: _loaded({0: content[start + offset : start + offset + size]}, _for_cpu))
    the_pool()
    places = {digest: (start + at, kind) for digest, (at, kind) in contents.weights.items()}
    first = min((at for at, _ in places.values()), default=(end := start + contents.size))
    before, after = content[:first], content[end:]
    module = _loaded(
        {0: before, end: after}, partial(_for_gpu, manifest.gpu) if manifest.gpu else _for_cpu
    )

    def write(path: Path) -> None:
        with path.open("wb") as copy:
            copy.write(before)
            if places:
                mapped.check_unchanged()
                copy.write(memoryview(content)[first:end])
            copy.write(after)

    return Build(manifest, mapped.weights(places), lambda: module, write)


def _check_whole(file: BinaryIO, path: object) -> None:
    """Loading a library that is cut short crashes. Its table of sections comes last."""
    if len(header := file.read(64)) < 64 or not header.startswith(b"\x7fELF"):
        raise Error(f"{path} is not a shared library")
    layout = "<40xQ10xHH" if header[4] == 2 else "<32xI10xHH"
    offset, entry_size, entries = struct.unpack_from(layout, header)
    if os.fstat(file.fileno()).st_size < offset + entry_size * entries:
        raise Error(f"{path} is truncated")


def _for_cpu(name: str) -> Any:
    return ffi.function("ffi.Module.load_from_file.so")(name, "so")


def _for_gpu(arch: str, name: str) -> Any:
    """A library that was saved without nvcc is compiled now."""
    from .._tvm.runtime import load_library
    from ..deploy import nvcc

    with nvcc.exactly(arch):
        return load_library(name)


def _loaded(pieces: dict[int, Any], load: Callable[[str], Any]) -> Any:
    """From a file in memory, with these bytes at these offsets and holes between them."""
    with open(os.memfd_create("tvm-passes"), "wb") as copy:
        for offset, piece in pieces.items():
            copy.seek(offset)
            copy.write(piece)
        copy.flush()
        with _unused_name(copy.fileno()) as name:
            return load(name)


@contextmanager
def _unused_name(descriptor: int) -> Iterator[str]:
    """The loader still knows an earlier library by the number of a descriptor that is closed."""
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    with ExitStack() as copies:
        while True:
            name = f"/proc/self/fd/{descriptor}"
            if not (earlier := libc.dlopen(name.encode(), os.RTLD_NOLOAD | os.RTLD_LAZY)):
                break
            libc.dlclose(ctypes.c_void_p(earlier))
            copies.callback(os.close, descriptor := os.dup(descriptor))
        yield name
