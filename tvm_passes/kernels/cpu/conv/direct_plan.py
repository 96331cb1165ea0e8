"""How a direct convolution is tiled.

A register tile is pixels by vectors of output channels. A task is a cache tile of the output, for
some channel tiles. The plan is the one with the fewest estimated cycles.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ....sizes import ceil_div
from ...packing import Packing
from ...specs import Array, Conv, Shape, Window
from ..machine import Machine
from ..microkernel import Tile
from ..tasks import MIN_LANES
from .cache_tiles import cache_tiles, channel_splits, grid_of, shared_cycles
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


@dataclass(frozen=True)
class Plan:
    tile: Tile
    cache_tile: Shape
    part: int
    """Tiles of channels in a task."""
    cycles: float


class Direct:
    last_axes, takes_terms = (3, 1), True
    """How the packed weights end, and whether an instruction may add several terms to a lane."""

    def __init__(self, conv: Conv, machine: Machine) -> None:
        self.conv, self.machine, self.phases = conv, machine, Phases.of(conv)
        self.source, self.window = self.phases.source, self.phases.window
        self.is_flat = self.window.taps == 1 == self.phases.count
        """With one tap the rows do not matter, so all pixels are taken as one long row."""
        if self.is_flat:
            self.window = Window((1,), (1,), (1,), (0,), (0,), (math.prod(self.window.output),))
        self.spatial, self.block = self.window.output, self.source.block
        self.run = math.gcd(conv.depth, self.block)
        """Channels of one block, which the innermost loop takes."""
        # Only constant weights can be packed with a lane's terms side by side.
        run = self.run if self.takes_terms and conv.constant_weights else 1
        self.instruction = machine.instruction(conv.types, run)

    @cached_property
    def output(self) -> Array:
        """A vector holds channels of one group only, and is no wider than they need."""
        conv, most = self.conv, self.instruction.lanes
        lanes = min(max(1 << (conv.channels - 1).bit_length(), MIN_LANES), most)
        if conv.groups > 1:
            lanes = math.gcd(conv.channels // conv.groups, most)
        return Array(conv.shape, conv.epilogue.dtype, lanes)

    @property
    def steps(self) -> int:
        """The terms of each of a register tile's sums, over all the phases."""
        return self.conv.depth * self.conv.window.taps

    def tiles(self) -> Iterator[Tile]:
        groups, blocks = self.conv.groups, self.output.blocks
        most = max(self.spatial[-1], min(_ADDRESS_REGISTERS, math.prod(self.spatial)))
        for tile in Tile.every(self.machine, self.instruction, self.output.block):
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

    def tile_cycles(self, tile: Tile) -> float:
        return tile.cycles(self.steps / self.phases.count) * self.phases.count

    def cache_tile_cycles(self, tile: Tile, cache_tile: Shape) -> float:
        """For one tile of channels, with a cycle to fetch each vector of its weights."""
        count = math.prod(self.pixel_tiles(tile, cache_tile))
        finding = tile.rows * _PIXEL_CYCLES * self.crosses_rows(tile, cache_tile)
        return count * (self.tile_cycles(tile) + finding) + self.steps * tile.vectors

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

    def _plans(self, tile: Tile) -> Iterator[Plan]:
        def fits(cache_tile: Shape) -> bool:
            return self.footprint(cache_tile).bytes <= self.machine.l2_bytes // 2

        for cache_tile in cache_tiles(self.spatial, tile.rows, fits, self.machine):
            count = self.conv.shape[0] * math.prod(grid_of(self.spatial, cache_tile))
            reading, each = self.read_cycles(cache_tile), self.cache_tile_cycles(tile, cache_tile)
            for part, tasks in channel_splits(self.channel_tiles(tile), count, self.machine):
                cycles = shared_cycles(tasks, reading + part * each, self.machine)
                yield Plan(tile, cache_tile, part, cycles)

    @cached_property
    def plan(self) -> Plan:
        tiles = self.best_tiles(self.spatial, self.tiles())
        plans = (plan for tile in tiles for plan in self._plans(tile))
        return min(plans, key=lambda plan: plan.cycles)

    def packing(self, tile: Tile) -> Packing:
        """`[O, I, *taps]` as `[channel tile, *phases, I / run, *taps, run, channel]`."""
        tiles, phases, types = self.channel_tiles(tile), self.phases, self.conv.types
        width = tile.vectors * self.output.block
        taps = [n for pair in zip(phases.counts, phases.most_taps, strict=True) for n in pair]
        split = (tiles, width, self.conv.depth // self.run, self.run, *taps)
        order = (0, *range(4, len(split), 2), 2, *range(5, len(split), 2), *self.last_axes)
        prepare = phases.sorted_weights if phases.count > 1 else None
        terms = self.instruction.terms
        return Packing(tiles * width, split, order, types.stored_weights, prepare, terms)


class Narrow(Direct):
    """For output channels too few to fill a vector, as in a last layer.

    The lanes are input channels instead, and are added up at the end. A tile is pixels of one row
    by single channels, and the output is plain.
    """

    last_axes, takes_terms = (1, 3), False

    @staticmethod
    def suits(conv: Conv, machine: Machine) -> bool:
        lanes = machine.instruction(conv.types).lanes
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

    def tile_cycles(self, tile: Tile) -> float:
        return tile.cycles(self.steps) + 4 * tile.rows * tile.vectors


def best(conv: Conv, machine: Machine) -> Direct:
    kinds = (Direct, Narrow) if Narrow.suits(conv, machine) else (Direct,)
    return min((kind(conv, machine) for kind in kinds), key=lambda direct: direct.plan.cycles)
