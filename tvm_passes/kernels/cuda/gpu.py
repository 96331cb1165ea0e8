"""What the launch rules know about a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from tvm.target import Target

from ...sizes import power_of_two
from ..instruction import Instruction, fastest
from ..specs import NumberTypes

BLOCK = 256
"""Threads in a block, unless a kernel needs more. With so few, each can have 255 registers."""
ENOUGH_BLOCKS = 128
"""To give every multiprocessor work. A target does not say how many it has, and this is about the
most; a smaller GPU loses nothing by running them in turn."""
_INSTRUCTIONS = (
    Instruction("fma.rn.f32", "sm_20", ("float32", "float32"), "float32", 1),
    Instruction("fma.rn.f64", "sm_20", ("float64", "float64"), "float64", 1),
)
"""Each is one thread's. Its feature is the first architecture that has it."""


@dataclass(frozen=True)
class Gpu:
    threads: int = 1024
    """The most in a block."""
    warp: int = 32
    shared_bytes: int = 48 << 10
    instructions: tuple[Instruction, ...] = ()

    def instruction(self, types: NumberTypes) -> Instruction:
        return fastest(self.instructions, types, run=1, lanes=1)

    @staticmethod
    def of(target: Target) -> Gpu:
        keys = "max_num_threads", "thread_warp_size", "max_shared_memory_per_block"
        defaults = Gpu.threads, Gpu.warp, Gpu.shared_bytes
        threads, warp, shared = map(int, map(target.attrs.get, keys, defaults))
        arch = int(str(target.attrs.get("arch", "sm_50")).strip("sm_af"))
        rows = tuple(row for row in _INSTRUCTIONS if int(row.feature.strip("sm_")) <= arch)
        return Gpu(power_of_two(threads), warp, shared, rows)

    @property
    def block(self) -> int:
        return min(BLOCK, self.threads)
