"""Where each buffer lies in the arena. Buffers whose lifetimes do not overlap share a place."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .sizes import ceil_div

ALIGNMENT = 64


def aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, eq=False)
class Block:
    size: int
    copies: int = 1
    """One for each thread, if the threads do not share it."""
    is_scratch: bool = False

    @property
    def extent(self) -> int:
        return aligned(self.size) * self.copies


def lifetimes(steps: Iterable[Iterable[Block]]) -> dict[Block, range]:
    """From the first step that touches each block to the last."""
    lives: dict[Block, range] = {}
    for number, blocks in enumerate(steps):
        for block in blocks:
            lives[block] = range(lives[block].start if block in lives else number, number + 1)
    return lives


def end_of(offsets: dict[Block, int]) -> int:
    return max((offset + block.extent for block, offset in offsets.items()), default=0)


def place(lives: dict[Block, range]) -> dict[Block, int]:
    """Each block's offset. No order is best for every graph, so two are tried."""
    orders = (
        sorted(lives, key=lambda block: -block.extent),
        sorted(lives, key=lambda block: -block.extent * len(lives[block])),
    )
    return min((_first_fit(order, lives) for order in orders), key=end_of)


def _first_fit(order: Sequence[Block], lives: dict[Block, range]) -> dict[Block, int]:
    offsets: dict[Block, int] = {}
    alive: list[list[Block]] = [[] for _ in range(max((r.stop for r in lives.values()), default=0))]
    for block in order:
        offset, neighbours = 0, {other for step in lives[block] for other in alive[step]}
        for other in sorted(neighbours, key=offsets.__getitem__):
            if offset + block.extent <= offsets[other]:
                break
            offset = max(offset, offsets[other] + other.extent)
        offsets[block] = offset
        for step in lives[block]:
            alive[step].append(block)
    return offsets


def peak(lives: dict[Block, range]) -> int:
    """The most bytes that are alive at once."""
    totals: Counter[int] = Counter()
    for block, life in lives.items():
        totals.update(dict.fromkeys(life, block.size))
    return max(totals.values(), default=0)
