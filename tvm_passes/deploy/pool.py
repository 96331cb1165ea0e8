"""The machine code of `pool.ll`. A library carries it, so that loading one needs no compiler."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, Any

from ..files import temporary_folder

if TYPE_CHECKING:
    from .toolchain import Toolchain


def _source() -> str:
    return (resources.files(__package__) / "pool.ll").read_text("ascii")


@cache
def version() -> str:
    """Another release's pool is never used: its structures may differ."""
    return hashlib.sha256(_source().encode()).hexdigest()[:16]


@cache
def compiled() -> Any:
    """As a module of TVM's, for any CPU of this machine's architecture."""
    from .._tvm.codegen import from_llvm_ir

    return from_llvm_ir(_source())


@cache
def linked(toolchain: Toolchain) -> bytes:
    """As a shared library."""
    from .._tvm.codegen import object_code

    with temporary_folder() as folder:
        (folder / "pool.o").write_bytes(object_code(compiled()))
        toolchain.cc(folder, "-shared", "-s", "-o", "pool.so", "pool.o")
        return (folder / "pool.so").read_bytes()
