"""How a direct convolution is tiled.

A register tile is pixels by vectors of output channels. A task is a cache tile of the output, for
some channel tiles. The plan is the one with the fewest estimated cycles.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ....sizes import ceil_div, itemsize
from ...instruction import Instruction
from ...packing import Packing
from ...specs import Array, Conv, Shape, Window
from .. import quantized
from ..machine import L3_BYTES_PER_CYCLE, Machine
from ..microkernel import Tile
from ..tasks import MIN_LANES
from .cache_tiles import (
    MOST_SPILL,
    cache_tiles,
    channel_splits,
    grid_of,
    shared_cycles,
    with_weights,
)
from .phases import Phases

_ADDRESS_REGISTERS = 7
"""Pixels of a tile that crosses rows, each of which needs a pointer of its own."""
_PIXEL_CYCLES = 5
"""To work out the pointer of such a pixel."""
_TILES_TRIED = 4
_READ_CYCLES = 4
"""For a vector of the input, which comes from beyond the core's own cache."""
_ROW_CYCLES = 20
"""To start on a row of the input."""
_STRETCH_BYTES = 20 << 10
"""Weights that stay in L1 while the input streams past."""
_LEAST_STRETCH = 128
"""Terms. With fewer, storing and loading the sums would take too large a share."""
_LEAST_DEEP = 512
"""Terms. A shorter sum gains nothing from stretches."""


@dataclass(frozen=True)
class Plan:
    tile: Tile
    cache_tile: Shape
    part: int
    """Tiles of channels in a task."""
    cycles: float


class Direct:
    last_axes = (3, 1)
    """How the packed weights end."""

    def __init__(self, conv: Conv, machine: Machine) -> None:
        self.instruction = self._instruction(conv, machine)
        self.conv = conv = quantized.lowered(conv, self.instruction)
        self.machine, self.phases, terms = machine, Phases.of(conv), self.instruction.terms
        self.source, self.window = self.phases.source, self.phases.window
        self.is_along_row = terms > 1 and _has_neighbouring_taps(conv)
        """Whether an instruction's terms are neighbouring taps, and not neighbouring channels."""
        self.taps = self.phases.most_taps
        if self.is_along_row:
            *rows, width = self.window.kernel
            self.taps = (*rows, ceil_div(width, terms))
            self.window = replace(self.window, kernel=(*rows, self.taps[-1] * terms))
            reach = self.window.reach(self.window.output)
            self.source = self.source.padded([0] * len(reach), reach)
        self.is_flat = self.window.taps == 1 == self.phases.count
        """With one tap the rows do not matter, so all pixels are taken as one long row."""
        if self.is_flat:
            self.window = Window((1,), (1,), (1,), (0,), (0,), (math.prod(self.window.output),))
        self.spatial = self.window.output
        self.block = 1 if self.is_along_row else max(self.source.block, terms)
        self.depth = terms * (conv.depth if self.is_along_row else ceil_div(conv.depth, terms))
        """With the zero weights that fill an instruction's terms."""
        self.run = terms if self.is_along_row else math.gcd(self.depth, self.block)
        """Terms that lie side by side, which the innermost loop takes."""

    def _instruction(self, conv: Conv, machine: Machine) -> Instruction:
        def cycles(op: Instruction) -> float:
            """For a row of taps of one channel, or infinite if it does not fit."""
            if conv.groups > 1 and (
                conv.depth % op.terms or conv.channels // conv.groups % op.lanes
            ):
                return math.inf
            run = conv.window.kernel[-1] if _has_neighbouring_taps(conv) else conv.depth
            return op.cycles * ceil_div(run, op.terms)

        return quantized.instruction_for(conv, machine, cycles)

    @property
    def is_in_place(self) -> bool:
        """Whether the loops read the input where it lies."""
        return self.source.is_stored_as(self.conv.types.input) and self.block == self.source.block

    @cached_property
    def output(self) -> Array:
        """A vector holds channels of one group only, and is no wider than they need."""
        conv, most = self.conv, self.instruction.lanes
        lanes = min(max(1 << (conv.channels - 1).bit_length(), MIN_LANES), most)
        if conv.groups > 1:
            lanes = math.gcd(conv.channels // conv.groups, most)
        lanes = most if self.instruction.intrinsic else lanes
        return Array(conv.shape, conv.epilogue.dtype, lanes)

    @property
    def steps(self) -> int:
        """The terms of each of a register tile's sums, over all the phases."""
        return self.depth * (math.prod(self.taps) if self.is_along_row else self.conv.window.taps)

    def tiles(self) -> Iterator[Tile]:
        groups, blocks = self.conv.groups, self.output.blocks
        most = max(self.spatial[-1], min(_ADDRESS_REGISTERS, math.prod(self.spatial)))
        most = max(most, self.instruction.rows)
        for tile in Tile.every(self.machine, self.instruction, self.output.block, self.run):
            stays_in_group = groups == 1 or blocks // groups % tile.vectors == 0
            if tile.rows <= most and tile.vectors <= blocks and stays_in_group:
                yield tile

    def crosses_rows(self, tile: Tile, cache_tile: Shape) -> bool:
        crossing = ceil_div(math.prod(cache_tile), tile.rows)
        within = math.prod(cache_tile[:-1]) * ceil_div(cache_tile[-1], tile.rows)
        pays = tile.rows <= _ADDRESS_REGISTERS and crossing < 0.95 * within
        return tile.rows > cache_tile[-1] or pays

    def pixel_tiles(self, tile: Tile, cache_tile: Shape) -> Shape:
        if self.crosses_rows(tile, cache_tile):
            return (ceil_div(math.prod(cache_tile), tile.rows),)
        return (*cache_tile[:-1], ceil_div(cache_tile[-1], tile.rows))

    def channel_tiles(self, tile: Tile) -> int:
        return ceil_div(self.output.blocks, tile.vectors)

    def stretches(self, tile: Tile, cache_tile: Shape) -> int:
        """Equal parts of the input channels, each of which is added to all of a cache tile's sums
        before the next. A deep layer's whole panel of weights would not stay in L1 and, with the
        next one on its way, would push the input out of L2."""
        types, runs = self.conv.types, self.depth // self.run
        is_wide = types.stored_weights == types.summed != "float16" and not self.conv.quantized
        if not is_wide or self.phases.count > 1 or self.steps < _LEAST_DEEP:
            return 1
        row_bytes = tile.width * itemsize(types.summed)
        tiles = math.prod(self.pixel_tiles(tile, cache_tile))
        if tiles == 1 or tiles * tile.rows * row_bytes > self.machine.l2_bytes // 8:
            return 1
        most = min(self.steps // _LEAST_STRETCH, runs)
        counts = [n for n in range(1, most + 1) if runs % n == 0]
        fitting = (n for n in counts if self.steps // n * row_bytes <= _STRETCH_BYTES)
        return min(fitting, default=counts[-1])

    def tile_cycles(self, tile: Tile) -> float:
        return tile.cycles(self.steps / self.phases.count) * self.phases.count

    def cache_tile_cycles(self, tile: Tile, cache_tile: Shape) -> float:
        """For one tile of channels, with a cycle to fetch each vector of its weights."""
        count = math.prod(self.pixel_tiles(tile, cache_tile))
        finding = tile.rows * _PIXEL_CYCLES * self.crosses_rows(tile, cache_tile)
        fetching = self.steps * tile.vectors / self.instruction.terms
        cycles = count * (self.tile_cycles(tile) + finding) + fetching
        return cycles * self.machine.penalty(self.layout(tile))

    def layout(self, tile: Tile) -> str:
        return f"{type(self).__name__.lower()}, {tile.vectors} vectors"

    def footprint(self, cache_tile: Shape) -> Array:
        """The part of the input that a cache tile reads."""
        shape = (1, self.source.shape[1], *self.window.reach(cache_tile))
        return Array(shape, self.conv.types.input, self.block)

    def read_cycles(self, cache_tile: Shape) -> float:
        footprint = self.footprint(cache_tile)
        rows = footprint.blocks * math.prod(footprint.shape[2:-1])
        return footprint.bytes / self.machine.vector_bytes * _READ_CYCLES + rows * _ROW_CYCLES

    def best_tiles(self, cache_tile: Shape, tiles: Iterable[Tile]) -> list[Tile]:
        def cycles(tile: Tile) -> float:
            return self.cache_tile_cycles(tile, cache_tile) * self.channel_tiles(tile)

        return sorted(tiles, key=cycles)[:_TILES_TRIED]

    def with_weights(self, cycles: float, tile: Tile, passes: int) -> float:
        size = self.conv.weight_bytes * self.machine.penalty(self.layout(tile))
        return with_weights(cycles, size, passes, self.machine)

    def _plans(self, tile: Tile) -> Iterator[Plan]:
        def fits(cache_tile: Shape) -> bool:
            return self.footprint(cache_tile).bytes <= self.machine.l2_bytes // 2

        conv, machine, whole = self.conv, self.machine, self.footprint(self.spatial).bytes
        # An input that spills from L2 may be better than reading larger weights twice.
        most = min(MOST_SPILL * machine.l2_bytes, conv.weight_bytes)
        may_spill = not fits(self.spatial) and whole <= most
        options = cache_tiles(self.spatial, tile.rows, fits, machine) + [self.spatial] * may_spill
        for cache_tile in options:
            count = conv.shape[0] * math.prod(grid_of(self.spatial, cache_tile))
            reading, each = self.read_cycles(cache_tile), self.cache_tile_cycles(tile, cache_tile)
            if may_spill and cache_tile == self.spatial:
                each += max(whole - machine.l2_bytes // 2, 0) / L3_BYTES_PER_CYCLE / 2
            for part, tasks in channel_splits(self.channel_tiles(tile), count, machine):
                cycles = shared_cycles(tasks, reading + part * each, machine)
                yield Plan(tile, cache_tile, part, self.with_weights(cycles, tile, count))

    @cached_property
    def plan(self) -> Plan:
        tiles = self.best_tiles(self.spatial, self.tiles())
        plans = (plan for tile in tiles for plan in self._plans(tile))
        return min(plans, key=lambda plan: plan.cycles)

    def packing(self, tile: Tile) -> Packing:
        """`[O, I, *taps]` as `[channel tile, *phases, I / run, *taps, run, channel]`."""
        tiles, phases, types = self.channel_tiles(tile), self.phases, self.conv.types
        width = tile.vectors * self.output.block
        taps = [n for pair in zip(phases.counts, self.taps, strict=True) for n in pair]
        split = (tiles, width, self.depth // self.run, self.run, *taps)
        order = (0, *range(4, len(split), 2), 2, *range(5, len(split), 2), *self.last_axes)
        terms = self.instruction.terms
        prepare = self._prepared if phases.count > 1 or terms > 1 else None
        finish = quantized.finishing(self.conv, self.instruction, tiles, phases.count, width)
        return Packing(tiles * width, split, order, types.stored_weights, prepare, terms, finish)

    def _prepared(self, weights: np.ndarray) -> np.ndarray:
        """With the taps sorted by phase, and filled up to the instruction's terms."""
        if self.phases.count > 1:
            weights = self.phases.sorted_weights(weights)
        widths, terms = [(0, 0)] * weights.ndim, self.instruction.terms
        axis = -1 if self.is_along_row else 1
        widths[axis] = (0, -weights.shape[axis] % terms)
        weights = np.pad(weights, widths)
        if self.is_along_row:
            return np.moveaxis(weights.reshape(*weights.shape[:-1], -1, terms), -1, 2)
        return weights


def _has_neighbouring_taps(conv: Conv) -> bool:
    """As in a first layer, whose few plain channels would leave terms empty."""
    window = conv.window
    is_dense = window.kernel[-1] > 1 and window.dilations[-1] == 1 and not conv.inserted_zeros
    return is_dense and conv.source.block == 1 and conv.groups == 1


class Narrow(Direct):
    """For output channels too few to fill a vector, as in a last layer.

    The lanes are input channels instead, and are added up at the end. A tile is pixels of one row
    by single channels, and the output is plain.
    """

    last_axes = (1, 3)

    def _instruction(self, conv: Conv, machine: Machine) -> Instruction:
        return quantized.one_term(conv, machine)

    @staticmethod
    def suits(conv: Conv, machine: Machine) -> bool:
        lanes = quantized.one_term(conv, machine).lanes
        is_whole = conv.source.block == lanes and conv.depth % lanes == 0
        return is_whole and conv.channels < lanes and conv.groups == 1 and not conv.inserted_zeros

    @cached_property
    def output(self) -> Array:
        return Array(self.conv.shape, self.conv.epilogue.dtype)

    @property
    def steps(self) -> int:
        return super().steps // self.block

    def tiles(self) -> Iterator[Tile]:
        for tile in Tile.every(self.machine, self.instruction, self.block):
            fits = tile.rows <= min(self.spatial[-1], self.block) and tile.rows.bit_count() == 1
            if fits and tile.vectors <= self.conv.channels:
                yield tile

    def crosses_rows(self, tile: Tile, cache_tile: Shape) -> bool:
        return False

    def stretches(self, tile: Tile, cache_tile: Shape) -> int:
        return 1

    def tile_cycles(self, tile: Tile) -> float:
        return tile.cycles(self.steps) + 4 * tile.rows * tile.vectors


def best(conv: Conv, machine: Machine) -> Direct:
    kinds = (Direct, Narrow) if Narrow.suits(conv, machine) else (Direct,)
    return min((kind(conv, machine) for kind in kinds), key=lambda direct: direct.plan.cycles)
