"""What we rely on of TVM's code generator, and of the form in which it stores a module."""

from __future__ import annotations

import fcntl
import io
import os
import resource
import struct
from collections.abc import Callable, Iterator
from functools import cache

import tvm
from tvm.target import Target

from ..errors import Error
from . import PrimFunc, tir

INCLUDE_SERIALIZED = """\
.section .rodata
.balign 64
.global __tvm_ffi__library_bin
__tvm_ffi__library_bin: .incbin "imports.bin"
.section .note.GNU-stack, "", %progbits
"""
"""Assembly that puts a `serialized` module, from `imports.bin`, where TVM's loader looks."""


def modules_in(module: tvm.runtime.Module) -> Iterator[tvm.runtime.Module]:
    yield module
    for imported in module.imports:
        yield from modules_in(imported)


def serialized(module: tvm.runtime.Module) -> memoryview:
    """All that is not machine code for the CPU, weights included, as TVM's loader reads it."""
    return tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().data


def _sized(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def with_machine_code(module: tvm.runtime.Module, compiled: Callable[[bytes], bytes]) -> bytes:
    """`module` serialized, with each CUDA source `compiled`. TVM does that only beside a driver.

    The format is two lists of numbers and then each module's kind and bytes. A CUDA module's bytes
    begin with its own format and end with its code.
    """
    stream = io.BytesIO(serialized(module)[8:])
    kernels = (part for part in modules_in(module) if part.kind == "cuda")
    sources = [part.inspect_source("cuda").encode() for part in kernels]

    def read(size: int = 1) -> bytes:
        header = stream.read(8)
        return header and header + stream.read(size * struct.unpack("<Q", header)[0])

    parts, cuda = [read(8), read(8)], _sized(b"cuda")
    while kind := read():
        parts += [kind] if kind == _sized(b"_lib") else [kind, read()]
        if kind == cuda and (content := parts[-1][8:]).startswith(cuda):
            source = next(each for each in sources if content.endswith(_sized(each)))
            functions = content[len(cuda) : -len(_sized(source))]
            parts[-1] = _sized(_sized(b"cubin") + functions + _sized(compiled(source)))
    return _sized(b"".join(parts))


def c_functions(
    module: tvm.IRModule, target: Target, for_c: Callable[[PrimFunc], PrimFunc]
) -> tvm.runtime.Module:
    """Generate code as TVM does, but with the calling convention that `for_c` gives a function."""
    pipeline, finalize, _ = tir.get_tir_pipeline("s_tir")
    storage = [tir.transform.FP8StorageLegalize(), tir.transform.BF16StorageLegalize()]
    skipped = ["tirx.MakePackedAPI", "tirx.AnnotateEntryFunc", *(p.info.name for p in storage)]
    # Outside a block, this one would give a buffer that a shuffle reads a vector for its size.
    with tvm.transform.PassContext(disabled_pass=[*skipped, "s_tir.CompactBufferAllocation"]):
        module = pipeline(tir.transform.BindTarget(target)(module))
    ours = tir.transform.prim_func_pass(lambda func, *_: for_c(func), opt_level=0)
    passes = tvm.transform.Sequential([ours, *storage, tir.transform.SkipAssert(), finalize()])
    return tvm.target.codegen.build_module(passes(module), target)


def with_private_helpers(code: bytes) -> bytes:
    """TVM adds float16 helpers to an object file, which would take the place of the C compiler's
    in a user's program. A name of the same length needs no tool to put in."""
    for helper in b"__extendhfsf2\0", b"__truncsfhf2\0":
        code = code.replace(helper, b"_T" + helper[2:])
    return code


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


@cache
def host_features() -> dict[str, bool]:
    """What the CPU reports, which under a hypervisor can be less than its name implies.

    It is whole only on x86. On Arm, LLVM leaves out what the CPU lacks, and much that it has.
    """
    features = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    return {str(name): bool(int(present)) for name, present in features.items()}


def from_llvm_ir(text: str) -> tvm.runtime.Module:
    """For this machine. TVM wants the IR to name its target, as in a module of its own making."""
    nothing = tir.PrimFunc([], tir.Evaluate(0)).with_attr("global_symbol", "nothing")
    with tvm.transform.PassContext():
        lines = tir.build(nothing, Target("llvm")).inspect_source("ll").splitlines()
    content = "\n".join([*(line for line in lines if line.startswith("target ")), text]).encode()
    # A pipe needs no disk, and no limit on the size of files holds for it.
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, len(content))
            pipe.write(content)
        return tvm.get_global_func("ffi.Module.load_from_file.ll")(f"/proc/self/fd/{reading}", "ll")
