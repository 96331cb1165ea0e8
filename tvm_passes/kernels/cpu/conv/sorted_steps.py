"""The exact sums of `vpmaddubsw`, in as few instructions as each step's weights allow.

Its flipped form takes four for a step. A step with no two large neighbouring weights cannot
saturate, and takes three. Two such steps take five, if their products fit 16 bits together. In a
trained layer most steps are of those kinds. So each panel's steps are sorted at compile time, and a
table says where in the window each one reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...._tvm import Expr
from ...specs import Array
from ...tir.builder import Memory, Vector
from ..builder import CpuBuilder
from ..microkernel import Stream, Sums, Tile
from ..multiply_add import add_unflipped
from ..panels import Panel
from ..quantized import first_sums
from .direct_plan import Direct

_DOUBLED, _SINGLE, _FLIPPED = range(3)
_COUNTS = 2
_MOST_LOAD = 128
"""Of the positive weights that add to one 16-bit sum, and of the negative: 128 * 255 < 2**15."""
_TURNS = 8
_LEAST_STEPS = 16
"""Fewer are faster in one loop of fixed length."""
_MOST_PAIRS = 0.16
"""That can saturate, for each lane of a vector. With more, half the steps are flipped, and a plain
loop that flips them all is as fast."""
_SHALLOW_STEPS = 64
"""So few read from L1, where their order costs less, and twice the pairs are allowed."""
_MOST_FETCHED = 1 << 10
"""Bytes that are prefetched for one tile. More at once would stall its loads."""


class SortedSteps:
    """Making one declares the table: for each panel, where two kinds end, then the offsets."""

    @staticmethod
    def pays(direct: Direct) -> bool:
        op, is_whole = direct.instruction, direct.conv.groups == 1 == direct.phases.count
        facts, is_shallow = direct.conv.quantized, direct.steps <= _SHALLOW_STEPS * op.terms
        is_sparse = facts is not None and facts.large_pairs * op.lanes <= _MOST_PAIRS * (
            1 + is_shallow
        )
        return op.flips and is_whole and is_sparse and direct.steps >= _LEAST_STEPS * op.terms

    def __init__(self, code: CpuBuilder, direct: Direct, tile: Tile, x: Array) -> None:
        """`x` is the array that the loops read."""
        self.code, self.direct, self.tile, self.x = code, direct, tile, x
        self.steps = direct.steps // direct.instruction.terms
        shape = direct.channel_tiles(tile), _COUNTS + self.steps
        self.table = code.argument(Array(shape, "int32"), "order")

    def _offsets(self) -> np.ndarray:
        """Of each step, in the order of the packed weights."""
        direct, terms, sizes = self.direct, self.tile.instruction.terms, self.x.stored_shape
        run, *taps, k = np.indices((direct.depth // direct.run, *direct.taps, direct.run // terms))
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(1, len(sizes))]
        if direct.is_along_row:
            offsets, taps[-1] = run * strides[0], taps[-1] * terms
        else:
            block, lane = np.divmod(run * direct.run + k * terms, direct.block)
            offsets = block * strides[0] + lane
        for tap, dilation, stride in zip(taps, direct.window.dilations, strides[1:], strict=False):
            offsets = offsets + tap * dilation * stride
        return offsets.ravel()

    def arguments(self, packed: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
        """A `Packing.finish`."""
        op, rows = self.tile.instruction, packed.reshape(len(packed), self.steps, -1)
        order, kinds = _sorted(rows)
        weights = rows.reshape(len(rows), 1, self.steps, -1, op.terms)
        flipped = (kinds == _FLIPPED)[:, None, :, None, None]
        starts = first_sums(op, self.direct.conv.zero, weights, bias, flipped)[:, 0]
        ends = ((kinds <= kind).sum(1) for kind in (_DOUBLED, _SINGLE))
        table = np.column_stack([*ends, self._offsets()[order]]).astype(np.int32)
        return [rows[np.arange(len(rows))[:, None], order].reshape(packed.shape), starts, table]

    def _entry(self, channels: Expr, i: Expr) -> Expr:
        return self.code.hold(self.table(channels, i).astype("int64"))

    def safe_steps(self, channels: Expr) -> Expr:
        return self._entry(channels, _SINGLE)

    def sums(
        self,
        x: Memory,
        window: Callable[[Expr], Expr],
        weights: Memory,
        flipped: Panel,
        channels: Expr,
        streams: Sequence[Stream],
        start: Callable[[Expr, int, Expr], Expr] | None,
    ) -> Sums:
        """`window` gives the offset in `x` at which each row of the tile starts."""
        code, tile, op = self.code, self.tile, self.tile.instruction
        sums, size = Sums(code, tile, start), tile.lanes * op.terms
        doubled, safe = self._entry(channels, _DOUBLED), self.safe_steps(channels)

        def loaded(memory: Memory, starts: Sequence[Expr], count: int) -> list[Vector]:
            return code.vectors(count, lambda t: [memory.at(start + t) for start in starts])

        def add_safe(*steps: Expr) -> None:
            offsets = [self._entry(channels, _COUNTS + step) for step in steps]
            firsts = [(channels * self.steps + step) * tile.vectors * size for step in steps]
            panel = [
                loaded(weights, [at + j * size for at in firsts], size) for j in range(tile.vectors)
            ]
            with code.unrolled(tile.rows) as i:
                inputs = loaded(x, [window(i) + offset for offset in offsets], op.terms)
                for j, given in enumerate(panel):
                    add_unflipped(code, op, sums.vector(i, j), inputs, given)

        def add_flipped(step: Expr) -> None:
            offset, outer = (
                self._entry(channels, _COUNTS + step),
                [0] * (len(weights.array.shape) - 3),
            )

            def factors(i: Expr, j: int, v: Expr, t: Expr) -> tuple[Expr, ...]:
                within = j * size + v * op.terms + t
                return x.at(window(i) + offset + t), *flipped(*outer, step, within)

            sums.add_step(factors)

        for stream in streams:
            code.fetch_all(stream.memory, stream.start, min(stream.size, _MOST_FETCHED))
        with code.loop(doubled // 2) as step:
            add_safe(2 * step, 2 * step + 1)
        with code.loop(safe - doubled) as step:
            add_safe(doubled + step)
        with code.loop(self.steps - safe) as step:
            add_flipped(safe + step)
        return sums


def _sorted(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of each panel's steps, and the kind of each step, for `[panel, step, weight]`."""
    sides = (np.maximum(sign * weights.astype(np.int16), 0) for sign in (1, -1))
    loads = np.concatenate([side[..., ::2] + side[..., 1::2] for side in sides], -1)
    kinds = np.where(loads.max(-1) > _MOST_LOAD, _FLIPPED, _SINGLE)
    places = np.indices(kinds.shape)[1]
    for turn in range(_TURNS):
        # Of the steps that are still single, each even one tries another odd one in each turn.
        singles, halves = (
            np.argsort(kinds != _SINGLE, 1, kind="stable"),
            (kinds == _SINGLE).sum(1) // 2,
        )
        panel, i = np.nonzero(np.arange(kinds.shape[1]) < halves[:, None])
        a, b = singles[panel, 2 * i], singles[panel, 2 * ((i + turn) % halves[panel]) + 1]
        fit = (loads[panel, a] + loads[panel, b]).max(-1, initial=0) <= _MOST_LOAD
        panel, a, b = panel[fit], a[fit], b[fit]
        kinds[panel, a] = kinds[panel, b] = _DOUBLED
        places[panel, b] = a
    return np.lexsort((places, kinds)), kinds
