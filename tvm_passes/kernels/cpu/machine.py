"""What the tile rules know about a CPU."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Literal

from tvm.target import Target, codegen

from ...sizes import itemsize
from ..instruction import Instruction, fastest
from ..notes import notes
from ..specs import NumberTypes
from .instructions import AARCH64, ARMV7, RISCV, X86

L3_BYTES_PER_CYCLE = 24
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_STACK_BYTES = 1024
"""TVM puts only smaller buffers on the stack, from where LLVM can move them to registers."""
_IN_ORDER = ("cortex-a34", "cortex-a35", "cortex-a53", "cortex-a55")
_OWN_ROWS = 8
"""Four unrolled steps of so many rows fill 32 scalar registers."""


@dataclass(frozen=True)
class Machine:
    """The defaults are at the small end of today's CPUs, since too large a tile costs the most."""

    vector_bytes: int
    registers: int
    """Vector registers."""
    cores: int = 8
    l2_bytes: int = 512 << 10
    """The largest cache that a core has to itself."""
    scalars: Literal["memory", "vectors", "own"] = "memory"
    """Where a multiply finds its scalar: x86 loads it as it goes, NEON keeps it in a vector
    register, and RISC-V in one of 32 registers of another kind."""
    fused: bool = True
    """False if products wait in registers of their own for the add, as on 32-bit Arm."""
    in_order: bool = False
    """True if a load takes its turn among the multiply-adds, and so is never free."""
    waits_for_lines: bool = False
    """True if the core stalls where each row of a tile starts on a new cache line at once."""
    memory_bytes_per_cycle: int = 12
    """How fast a core gets what is in no cache, in the time of two multiply-adds."""
    has_l3: bool = True
    """False if no large cache keeps a layer's weights from one pass over them to the next."""
    winograd: bool = True
    """False if the weights must not grow."""
    instructions: tuple[Instruction, ...] = ()
    cycles_per_byte: float = 0
    """What a byte of RAM is worth: a layer's weights grow only if that saves so many cycles."""
    packed: tuple[str, ...] = ()
    """The layouts in which other shapes of the model have the weights of the layer at hand."""
    repacking: float = 1
    """How many times as fast a plan must be, to be worth one more copy of those weights."""

    def penalty(self, layout: str) -> float:
        """A factor on the cycles of a plan. `layout` names all that it decides of the packing."""
        return self.repacking if self.packed and layout not in self.packed else 1

    def instruction(self, types: NumberTypes, run: int = 1) -> Instruction:
        """`run` is how many terms of a sum lie side by side, in the input and in the weights."""
        lanes = min(self.lanes(types.input), self.lanes("float32"))
        return fastest(self.instructions, types, run, lanes)

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // itemsize(dtype)

    @property
    def quantized_dtype(self) -> str:
        """The kind of byte that its instructions take as the input."""
        return "int8" if any(row.multiplied[0] == "int8" for row in self.instructions) else "uint8"

    def register_tiles(self, op: Instruction) -> Iterator[tuple[int, int]]:
        """Each (rows, vectors) of sums that leaves registers for the weights and the scalars."""
        most_rows = min(self.registers, _STACK_BYTES // self.vector_bytes)
        for vectors, rows in product(range(1, 9), range(op.rows, most_rows, op.rows)):
            free = self.registers - (rows + op.weight_registers) * vectors - op.temporaries
            if not self.fused:
                fits = free >= rows * vectors
            elif self.in_order:
                fits = free >= rows // op.rows
            elif self.scalars == "own":
                fits = free >= 1 and rows <= _OWN_ROWS
            else:
                fits = free >= (rows // op.rows + 2 if self.scalars == "vectors" else 1)
            if fits:
                yield rows, vectors

    @staticmethod
    def of(target: Target) -> Machine:
        """Describe an llvm target. Cores and cache are measured if it names this machine's CPU."""
        features = set(map(str, codegen.llvm_get_cpu_features(target)))
        cores, l2_bytes = Machine.cores, Machine.l2_bytes
        if _is_this_cpu(target):
            cores, l2_bytes = len(os.sched_getaffinity(0)), _host_l2_bytes() or l2_bytes
        cores = max(int(target.attrs.get("num-cores", cores)), 1)
        l2_bytes = int(notes(target).get("l2_kb", 0)) << 10 or l2_bytes
        winograd = notes(target).get("winograd") != "False"
        unit = _vector_unit(features)
        if unit.fused and str(target.attrs.get("mcpu")) in _IN_ORDER:
            unit = replace(unit, in_order=True)
        present = (row for row in unit.instructions if row.feature in features)
        rows = tuple(row for row in present if row.lanes == unit.lanes(row.summed))
        return replace(unit, cores=cores, l2_bytes=l2_bytes, winograd=winograd, instructions=rows)


def _is_this_cpu(target: Target) -> bool:
    return bool(target.attrs.get("mcpu") == codegen.llvm_get_system_cpu() != "generic")


def is_measured(target: Target) -> bool:
    """Whether its number of cores is that of this process."""
    return _is_this_cpu(target) and "num-cores" not in target.attrs


def _vector_unit(features: set[str]) -> Machine:
    """The registers, and all the instructions of the CPU's family."""
    # One core of an Intel server gets half as much or less from memory. Only AMD has SSE4a, and
    # a level such as x86-64-v3, which may be either maker's, lacks FSGSBASE.
    is_intel = "fsgsbase" in features and "sse4a" not in features
    if "avx512f" in features:
        return Machine(
            64,
            32,
            memory_bytes_per_cycle=4 if is_intel else 12,
            waits_for_lines=is_intel,
            instructions=X86,
        )
    if "avx" in features:
        return Machine(32, 16, memory_bytes_per_cycle=3 if is_intel else 6, instructions=X86)
    # The cores of a board share one narrow channel to memory, and there is little of it.
    board = Machine(16, 32, memory_bytes_per_cycle=3, has_l3=False, cycles_per_byte=0.5)
    if "zve32f" in features:
        # RISC-V promises a least length, and the code runs on any CPU whose vectors are longer.
        bits = max(int(found[1]) for f in features if (found := re.fullmatch(r"zvl(\d+)b", f)))
        size = min(max(bits // 8, 16), 64)
        return replace(board, vector_bytes=size, scalars="own", instructions=RISCV)
    if "neon" in features:
        # Only 32-bit Arm has "d32": 32 registers of 64 bits, which pair up.
        if "d32" in features:
            return replace(board, scalars="vectors", registers=16, fused=False, instructions=ARMV7)
        return replace(board, scalars="vectors", instructions=AARCH64)
    return Machine(16, 16)


def _host_l2_bytes() -> int | None:
    for size in _CACHES.glob("index*/size"):
        if size.with_name("level").read_text().strip() == "2":
            return int(size.read_text().strip().removesuffix("K")) << 10
    return None
