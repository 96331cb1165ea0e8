"""The exact sums of `vpmaddubsw`, at close to its own speed.

Its flipped form costs a fourth instruction, which only a step with two large neighbouring weights
needs. In a trained layer most steps have none. So each panel's steps are sorted at compile time,
the safe ones first, and a table says where in the window each one reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ...._tvm import Expr
from ...specs import Array
from ...tir.builder import Memory
from ..builder import CpuBuilder
from ..microkernel import Stream, Sums, Tile
from ..multiply_add import can_saturate
from ..panels import Panel
from ..quantized import first_sums
from .direct_plan import Direct

_LEAST_STEPS = 16
"""Fewer are faster in one loop of fixed length."""
_MOST_PAIRS = 0.16
"""That can saturate, for each lane of a vector. With more, half the steps are flipped, and a plain
loop that flips them all is as fast."""
_MOST_FETCHED = 1 << 10
"""Bytes that are prefetched for one tile. More at once would stall its loads."""


class SortedSteps:
    """Making one declares the table: for each panel, its count of safe steps, then the offsets."""

    @staticmethod
    def pays(direct: Direct) -> bool:
        op, is_whole = direct.instruction, direct.conv.groups == 1 == direct.phases.count
        facts = direct.conv.quantized
        is_sparse = facts is not None and facts.large_pairs * op.lanes <= _MOST_PAIRS
        return op.flips and is_whole and is_sparse and direct.steps >= _LEAST_STEPS * op.terms

    def __init__(self, code: CpuBuilder, direct: Direct, tile: Tile, x: Array) -> None:
        """`x` is the array that the loops read."""
        self.code, self.direct, self.tile, self.x = code, direct, tile, x
        self.steps = direct.steps // direct.instruction.terms
        shape = direct.channel_tiles(tile), 1 + self.steps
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
        is_flipped = np.any(can_saturate(rows), -1, keepdims=True)[..., 0]
        weights = rows.reshape(len(rows), 1, self.steps, -1, op.terms)
        flipped = is_flipped[:, None, :, None, None]
        starts = first_sums(op, self.direct.conv.zero, weights, bias, flipped)[:, 0]
        order = np.argsort(is_flipped, 1, kind="stable")
        table = np.column_stack([(~is_flipped).sum(1), self._offsets()[order]]).astype(np.int32)
        return [rows[np.arange(len(rows))[:, None], order].reshape(packed.shape), starts, table]

    def safe_steps(self, channels: Expr) -> Expr:
        return self.code.hold(self.table(channels, 0).astype("int64"))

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
        sums, safe = Sums(code, tile, start), self.safe_steps(channels)
        outer = [0] * (len(weights.array.shape) - 3)

        def stored(*at: Expr) -> tuple[Expr]:
            return (weights(channels, *at),)

        def add(step: Expr, read: Panel, form: str) -> None:
            offset = code.hold(self.table(channels, 1 + step).astype("int64"))

            def factors(i: Expr, j: int, v: Expr, t: Expr) -> tuple[Expr, ...]:
                within = (j * tile.lanes + v) * op.terms + t
                return x.at(window(i) + offset + t), *read(*outer, step, within)

            sums.add_step(factors, replace(op, form=form))

        for stream in streams:
            code.fetch_all(stream.memory, stream.start, min(stream.size, _MOST_FETCHED))
        with code.loop(safe) as step:
            add(step, stored, "saturating")
        with code.loop(self.steps - safe) as step:
            add(safe + step, flipped, op.form)
        return sums
