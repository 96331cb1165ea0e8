"""Where a bundle's tensors lie, and how much RAM it needs."""

from __future__ import annotations

from collections.abc import Sequence

from ... import arena
from ...errors import Error
from .steps import Shared, Steps

_MOST_BYTES = (2 << 30) - (64 << 20)
"""Code reaches its data by 32-bit offsets, and a 32-bit board has no more addresses."""
_PROCESS_BYTES = 2_000_000
"""The pages of the C library and the loader that a small program touches."""
_STAGE_BYTES = 8 << 10
"""The code of a stage, which is not yet generated when a budget is checked."""
_STACK_BYTES = 32 << 10


def thread_group_bytes(threads: int) -> int:
    """Room at the arena's start for the thread group, and to align it. run.c checks the size."""
    return arena.ALIGNMENT + arena.aligned(512 + 32 * threads)


class Memory:
    """A run leaves nothing in the arena, so each shape lays out the same arena in its own way."""

    def __init__(self, programs: Sequence[Steps], shared: Shared) -> None:
        self.programs, self.threads, self.weights = programs, shared.threads, shared.weights
        lives = [arena.lifetimes(step.blocks for step in program.steps) for program in programs]
        self.offsets = {block: at for each in lives for block, at in arena.place(each).items()}
        self.arena_bytes = thread_group_bytes(self.threads) + arena.end_of(self.offsets)
        tensors = ({b: life for b, life in each.items() if not b.is_scratch} for each in lives)
        self.live_bytes = max(map(arena.peak, tensors))
        """The largest set of tensors alive at once, with no scratch: the arena is judged by it."""
        weight_bytes = self.weights.stored_bytes + self.weights.transformed_bytes
        if max(self.arena_bytes, weight_bytes) > _MOST_BYTES:
            raise Error("a C bundle's weights, and its arena, must each be under 2 GB")

    @property
    def peak_bytes(self) -> int:
        """A bound on the resident memory of a process that does nothing but run the model. It has
        one array for each input and output, with room for any shape."""
        alike = zip(*(program.ports.all for program in self.programs), strict=True)
        ports = sum(max(port.size for port in each) for each in alike)
        stages = len({step.action for program in self.programs for step in program.steps})
        process = _PROCESS_BYTES + stages * _STAGE_BYTES + self.threads * _STACK_BYTES
        return process + self.weights.peak_bytes(self.arena_bytes + ports)
