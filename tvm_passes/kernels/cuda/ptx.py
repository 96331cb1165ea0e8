"""The instructions around the tensor cores, as inline PTX.

They reach shared memory by addresses of 32 bits, which TVM cannot see into. So it neither resizes
that memory nor adds barriers, and a kernel has just those that it writes.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..._tvm import Expr, buffer, dtype_of, index, tir
from ..._tvm.cuda import device_call, start_of
from ..instruction import Instruction
from .builder import GpuBuilder

_REGISTERS = {"float32": ("float", "f"), "int32": ("int", "r"), "uint32": ("unsigned", "r")}
"""For each dtype, the C type and the constraint of an operand."""
_POINTER = "const void *", "l"


def _emit(
    code: GpuBuilder,
    text: str,
    inputs: Sequence[Expr] = (),
    outputs: Sequence[Expr] = (),
    is_arithmetic: bool = False,
) -> None:
    """`text` numbers the outputs first. Arithmetic also reads them, and touches no memory, so the
    compiler may move it."""
    params, written, read = [], [], []
    for i, x in enumerate((*outputs, *inputs)):
        is_pointer = not isinstance(x.ty, type(index(0).ty))
        kind, letter = _POINTER if is_pointer else _REGISTERS[dtype_of(x)]
        if i < len(outputs):
            params.append(f"{kind} &x{i}")
            written.append(f'"{"+" if is_arithmetic else "="}{letter}"(x{i})')
        else:
            params.append(f"{kind} x{i}")
            read.append(f'"{letter}"(x{i})')
    name = "ptx_" + re.sub(r"\W+", "_", re.sub(r"%\d+", "", text)).strip("_")
    operands = f'"{text};" : {", ".join(written)} : {", ".join(read)}'
    body = f"asm({operands});" if is_arithmetic else f'asm volatile({operands} : "memory");'
    source = f"__device__ __forceinline__ void {name}({', '.join(params)}) {{\n  {body}\n}}\n"
    code.emit(tir.Evaluate(device_call(name, source, *outputs, *inputs)))


def _group(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def shared_memory(code: GpuBuilder, size: int) -> Expr:
    """The address of that many bytes, which may be over 48 kB. A kernel has one such buffer."""
    memory = code.allocate(buffer([index(size)], "uint8", "tiles", "shared.dyn"))
    source = (
        "__device__ __forceinline__ int shared_address(const void *x) {\n"
        "  return __cvta_generic_to_shared(x);\n}\n"
    )
    return code.hold(device_call("shared_address", source, start_of(memory), dtype="int32"))


def copy(code: GpuBuilder, address: Expr, element: Expr, size: int, is_inside: Expr = True) -> None:
    """Start to copy 4, 8 or 16 bytes, from `element` on, to shared memory. Unless `is_inside`,
    nothing is read and zeros are written. Only a copy of 16 can bypass L1."""
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [%0], [%1], {size}, %2"
    whole, none = tir.const(size, "int32"), tir.const(0, "int32")
    read = whole if is_inside is True else tir.Select(is_inside, whole, none)
    _emit(code, text, [address, tir.address_of(element), read])


def fill(code: GpuBuilder, address: Expr, word: int, size: int) -> None:
    """Write 4, 8 or 16 bytes of shared memory, each four of them `word`."""
    count = size // 4
    text = f"st.shared{f'.v{count}' * (count > 1)}.b32 [%0], {_group(1, count)}"
    _emit(code, text, [address, *[tir.const(word, "uint32")] * count])


def end_group(code: GpuBuilder) -> None:
    """Of the copies that this thread has started since the last. A group may be empty."""
    _emit(code, "cp.async.commit_group")


def wait(code: GpuBuilder, pending: int) -> None:
    """Until all but this thread's latest `pending` groups have arrived. Other threads see them
    after a barrier."""
    _emit(code, f"cp.async.wait_group {pending}")


def load_matrices(code: GpuBuilder, registers: Sequence[Expr], address: Expr) -> None:
    """A warp loads four matrices of 8 rows of 16 bytes. Thread `8 * m + r` gives the address of
    row `r` of matrix `m`. Thread `4 * r + i` gets word `i` of row `r` of each."""
    text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {_group(0, 4)}, [%4]"
    _emit(code, text, [address], registers)


def multiply_add(
    code: GpuBuilder, row: Instruction, sums: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr]
) -> None:
    """A warp adds `[16, 32 bytes] @ [8, 32 bytes].T` to its sums.

    `a` is four matrices as `load_matrices` leaves them: the upper left, the lower left, and then
    the right two. `b` is the left one and the right one. Thread `4 * r + i` has the sums of the
    columns `2 * i` and `2 * i + 1`, in row `r` and then in row `r + 8`.
    """
    text = f"{row.name} {_group(0, 4)}, {_group(4, 4)}, {_group(8, 2)}, {_group(0, 4)}"
    _emit(code, text, [*a, *b], sums, is_arithmetic=True)
