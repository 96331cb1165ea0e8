"""What we rely on of TVM 0.27's CUDA back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module

import tvm

from . import Expr, tir

_COMPILER = "tvm_callback_cuda_compile"


def wrap_compiler(wrapper: Callable[[str, Callable[[str], bytes]], bytes]) -> None:
    """From now on TVM gives CUDA source to `wrapper`, along with the compiler that it had."""
    import_module("tvm.support.nvcc")
    earlier = tvm.get_global_func(_COMPILER)
    tvm.register_global_func(_COMPILER, lambda source: wrapper(source, earlier), override=True)


def by_nvrtc(source: str, arch: str, options: Sequence[str]) -> bytes:
    """A cubin. The options follow TVM's own, which include --use_fast_math."""
    compile_cuda = import_module("tvm.support.nvcc").compile_cuda
    return bytes(compile_cuda(source, "cubin", arch, list(options), compiler="nvrtc"))


def device_call(name: str, source: str, *args: Expr, dtype: str = "void") -> Expr:
    """A call of a `__device__` function, whose `source` joins the module's once.

    An element of a local buffer may be taken by reference. TVM sees only a read of it.
    """
    return tir.call_intrin(dtype, "tirx.cuda.func_call", name, *args, source)


def start_of(memory: tir.Buffer) -> Expr:
    """A pointer to all of it. Given the address of one element, TVM shrinks the buffer to that,
    and given a pointer for writing, it adds barriers of its own."""
    return memory.access_ptr("r")


def placed_at(memory: tir.Buffer, address: Expr) -> tir.Stmt:
    """Declares that `memory` starts at an address, which is an int64."""
    return tir.DeclBuffer(memory, data=tir.reinterpret(memory.data.ty, address))
