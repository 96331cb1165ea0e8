"""The tiles of a product on the tensor cores: those with the fewest estimated cycles.

The rates below are round figures for sm_80 to sm_90. They have not been fitted to timings.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from ...sizes import ceil_div
from ..instruction import Instruction
from .gpu import Gpu

SLICE = 32
"""Bytes of each row that one instruction multiplies."""
_BLOCKS = (
    *((128, 128, 2, 2), (128, 64, 2, 2), (64, 128, 2, 2), (64, 64, 2, 2), (128, 32, 4, 1)),
    *((64, 32, 2, 2), (32, 64, 2, 2), (32, 32, 2, 2), (128, 16, 4, 1), (64, 16, 4, 1)),
    *((16, 64, 1, 4), (16, 32, 1, 2)),
)
"""Rows and columns, and the warps down and across. With four warps, a thread may have 255
registers and a multiprocessor still holds two blocks."""
_SHARED_BYTES = 99 << 10
"""What a block may ask for on every GPU since sm_80, any of which may load the library."""
_STAGE_BYTES = 64 << 10
"""A block has more than three stages only within this, to leave room for other blocks."""
_MOST_STAGES, _MOST_COPIES = 5, 16
"""A thread keeps an address in registers for each copy that it starts in a step."""
_REGISTERS, _RESIDENT_BYTES = 1 << 16, 160 << 10
"""Of a multiprocessor."""
_L2_BYTES_PER_CYCLE, _SHARED_BYTES_PER_CYCLE = 32, 128
_LEAST_REQUEST = 64
"""Bytes. A copy makes a request for each row, and one for fewer is taken to cost as much."""
_LATENCY, _STEP_CYCLES, _COPY_CYCLES, _LAUNCH_CYCLES = 700, 60, 12, 3000
"""Of a load; of a barrier and the first matrices after it; of an address; of one more kernel."""


@dataclass(frozen=True)
class Sizes:
    groups: int
    rows: int
    columns: int
    depth: int
    """In bytes."""
    piece: int
    """The bytes that are contiguous and aligned, in both matrices: 4, 8 or 16."""


@dataclass(frozen=True)
class Tiles:
    """A block multiplies `rows` by `columns`, `step` bytes of the depth at a time."""

    sizes: Sizes
    rows: int
    columns: int
    down: int
    across: int
    """Warps."""
    step: int
    splits: int
    """Blocks that share the depth. If there are several, a second kernel adds up their sums."""

    def __str__(self) -> str:
        parts = f", sums split {self.splits} ways" * (self.splits > 1)
        warp = f"{self.rows // self.down}x{self.columns // self.across} a warp"
        stages = f"{self.stages} stages of {self.step} bytes"
        return f"{self.rows}x{self.columns} a block, {warp}, {stages}{parts}"

    @property
    def threads(self) -> int:
        return 32 * self.down * self.across

    @property
    def grid(self) -> tuple[int, int, int, int]:
        """The columns change fastest, so that blocks which run together share their input."""
        s = self.sizes
        return self.splits, s.groups, ceil_div(s.rows, self.rows), ceil_div(s.columns, self.columns)

    @property
    def steps(self) -> int:
        """Of one block."""
        return ceil_div(self.sizes.depth, self.step * self.splits)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.step

    @property
    def stages(self) -> int:
        return min(max(_STAGE_BYTES // self.stage_bytes, 3), _MOST_STAGES, self.steps)

    @property
    def copies(self) -> int:
        return ceil_div(self.stage_bytes // self.sizes.piece, self.threads)

    @property
    def is_possible(self) -> bool:
        has_idle_split = (self.splits - 1) * self.steps * self.step >= self.sizes.depth
        fits = self.stages * self.stage_bytes <= _SHARED_BYTES and self.copies <= _MOST_COPIES
        return fits and not has_idle_split

    def cycles(self, row: Instruction, gpu: Gpu) -> float:
        """A multiprocessor is bound by its busiest unit, or by the waits of its few blocks."""
        splits, groups, *counts = self.grid
        blocks = ceil_div(splits * groups * counts[0] * counts[1], gpu.multiprocessors)
        outputs = self.rows * self.columns
        multiplying = outputs / (row.rows * row.lanes) * (self.step // SLICE) * row.cycles
        loaded = (self.rows * self.across + self.columns * self.down) * self.step
        busiest = max(
            multiplying,
            (loaded + self.stage_bytes) / _SHARED_BYTES_PER_CYCLE,
            (self.rows + self.columns) * max(self.step, _LEAST_REQUEST) / _L2_BYTES_PER_CYCLE,
        )
        writing = outputs * (4 if splits > 1 else 2) / _L2_BYTES_PER_CYCLE
        in_turn = multiplying + _STEP_CYCLES + self.copies * _COPY_CYCLES
        step = max(busiest, in_turn, _LATENCY / max(self.stages - 1, 1))
        registers = 2 * outputs + 64 * self.threads
        room = min(_REGISTERS // registers, _RESIDENT_BYTES // (self.stages * self.stage_bytes))
        alone = self.steps * step + 2 * _LATENCY + writing
        total = max(blocks * (self.steps * busiest + writing), ceil_div(blocks, room) * alone)
        if splits == 1:
            return total
        read = 4 * splits * groups * self.sizes.rows * self.sizes.columns / gpu.multiprocessors
        return total + _LAUNCH_CYCLES + _LATENCY + read / _L2_BYTES_PER_CYCLE


def candidates(sizes: Sizes) -> list[Tiles]:
    choices = product(_BLOCKS, (32, 64, 128), (1, 2, 3, 4, 6, 8, 12, 16))
    every = (Tiles(sizes, *block, step, splits) for block, step, splits in choices)
    return [tiles for tiles in every if tiles.is_possible]


def best(sizes: Sizes, row: Instruction, gpu: Gpu) -> Tiles:
    return min(candidates(sizes), key=lambda tiles: tiles.cycles(row, gpu))
