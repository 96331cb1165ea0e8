"""What the launch rules know about a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from tvm.target import Target

from ...sizes import power_of_two
from ..instruction import Instruction, fastest
from ..notes import notes
from ..specs import NumberTypes

BLOCK = 256
"""Threads in a block, unless a kernel needs more. With so few, each can have 255 registers."""
ENOUGH_BLOCKS = 128
"""To give every multiprocessor of a large GPU work. A smaller one loses nothing by running them in
turn."""
TENSOR_CORES_SINCE = "sm_80"
"""Older tensor cores have other shapes, and no asynchronous copies to feed them."""


def _mma(terms: int, spelled: str, multiplied: tuple[str, str], summed: str) -> Instruction:
    name = f"mma.sync.aligned.m16n8k{terms}.row.col.{spelled}"
    return Instruction(
        name, TENSOR_CORES_SINCE, multiplied, summed, rows=16, lanes=8, terms=terms, cycles=2
    )


_INSTRUCTIONS = (
    Instruction("fma.rn.f32", "sm_20", ("float32", "float32"), "float32", 1),
    Instruction("fma.rn.f64", "sm_20", ("float64", "float64"), "float64", 1),
    _mma(16, "f32.f16.f16.f32", ("float16", "float16"), "float32"),
    _mma(32, "s32.u8.s8.s32", ("uint8", "int8"), "int32"),
    _mma(32, "s32.s8.s8.s32", ("int8", "int8"), "int32"),
)
"""A row's name is its spelling in PTX, and its feature the first architecture that has it. One
with several `rows` is a whole warp's, on the tensor cores, and its cycles are a multiprocessor's.
The others are one thread's."""


def capability(arch: str) -> int:
    """90 for "sm_90" and for "sm_90a"."""
    return int(arch.strip("sm_af"))


@dataclass(frozen=True)
class Gpu:
    threads: int = 1024
    """The most in a block."""
    warp: int = 32
    shared_bytes: int = 48 << 10
    """The most that a block has without asking the driver for more."""
    instructions: tuple[Instruction, ...] = ()
    multiprocessors: int = ENOUGH_BLOCKS

    def instruction(self, types: NumberTypes) -> Instruction:
        """For a thread by itself."""
        return fastest(self.instructions, types, run=1, lanes=1)

    @property
    def tensor_cores(self) -> dict[tuple[tuple[str, str], str], Instruction]:
        """The rows for a whole warp, by the dtypes that they multiply and sum."""
        return {(row.multiplied, row.summed): row for row in self.instructions if row.rows > 1}

    @property
    def quantized_dtype(self) -> str | None:
        """That in which to store a quantized tensor, or None if layers compute in floats. After a
        ReLU the zero point of uint8 is 0, which is what a copy pads with."""
        return "uint8" if self.tensor_cores else None

    @staticmethod
    def of(target: Target) -> Gpu:
        keys = "max_num_threads", "thread_warp_size", "max_shared_memory_per_block"
        defaults = Gpu.threads, Gpu.warp, Gpu.shared_bytes
        threads, warp, shared = map(int, map(target.attrs.get, keys, defaults))
        arch, noted = capability(str(target.attrs.get("arch", "sm_50"))), notes(target)
        rows = tuple(
            row
            for row in _INSTRUCTIONS
            if capability(row.feature) <= arch
            if row.rows == 1 or noted.get("tensor_cores") == "True"
        )
        multiprocessors = int(noted.get("multiprocessors", Gpu.multiprocessors))
        return Gpu(power_of_two(threads), warp, shared, rows, multiprocessors)

    @property
    def block(self) -> int:
        return min(BLOCK, self.threads)
