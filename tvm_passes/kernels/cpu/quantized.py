"""Fitting a quantized layer to an instruction. A layer of floats passes through unchanged.

An instruction on bytes takes the input with its zero point still in it, so the sums start from
`bias - zero * sum(w)`. A wider one gets the input less its zero point.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from ..instruction import Instruction
from ..specs import BYTES, Array, Conv, Dense, NumberTypes
from ..tir.builder import Memory
from .builder import CpuBuilder
from .machine import Machine
from .multiply_add import excess

Layer = TypeVar("Layer", Conv, Dense)


def one_term(layer: Layer, machine: Machine) -> Instruction:
    """For loops that add one product at a time to any number of lanes. Whole numbers are multiplied
    as floats where that is exact, since few CPUs are as quick with 32-bit integers."""
    if not layer.quantized:
        return machine.instruction(layer.types)
    dtype = "float32" if layer.quantized.is_exact_in_float32 else "int32"
    return machine.instruction(NumberTypes((dtype, dtype), dtype, dtype))


def instruction_for(
    layer: Layer, machine: Machine, cycles: Callable[[Instruction], float]
) -> Instruction:
    """The row with the fewest `cycles`, which are infinite if it does not fit the layer's shape."""
    are_bytes = layer.source.dtype in BYTES and layer.types.stored_weights == "int8"
    rows = [
        row
        for row in machine.instructions
        if layer.quantized and row.summed == "int32" and cycles(row) < math.inf
        if are_bytes or row.multiplied[0] not in BYTES
    ]
    return min(rows, key=cycles, default=one_term(layer, machine))


def lowered(layer: Layer, op: Instruction) -> Layer:
    """`layer` with its source, its zero point and its types as the instruction has them."""
    if not (facts := layer.quantized):
        return layer
    dtype, shift = op.multiplied[0], facts.zero
    if dtype in BYTES:
        shift = np.iinfo(layer.source.dtype).min - np.iinfo(dtype).min
    types = NumberTypes(op.multiplied, op.summed, layer.types.stored_weights)
    facts = replace(facts, zero=facts.zero - shift)
    return replace(layer, source=layer.source.less(shift, dtype), types=types, quantized=facts)


def starts(code: CpuBuilder, layer: Layer, panels: int, width: int) -> Memory | None:
    """Declare the argument that has the value at which each channel's sums start."""
    array = Array((panels, width), layer.types.summed)
    return code.argument(array, "starts") if layer.quantized else None


def finishing(
    layer: Layer, op: Instruction, tiles: int, phases: int, width: int
) -> Callable[[np.ndarray, np.ndarray], list[np.ndarray]] | None:
    """A `Packing.finish`, for `tiles` tiles of `width` channels with a panel for each phase."""
    if not layer.quantized:
        return None
    return partial(_arguments, op, layer.quantized.zero, (tiles, phases, width))


def _arguments(
    op: Instruction, zero: int, shape: tuple[int, int, int], packed: np.ndarray, bias: np.ndarray
) -> list[np.ndarray]:
    tiles, phases, width = shape
    weights = packed.reshape(tiles, phases, -1, width, op.terms)
    return [packed, first_sums(op, zero, weights, bias, op.flips).reshape(-1, width)]


def first_sums(
    op: Instruction, zero: int, weights: np.ndarray, bias: np.ndarray, flipped: np.ndarray | bool
) -> np.ndarray:
    """For weights `[tile, phase, step, channel, term]`, of which those that are `flipped` go
    through that form of the instruction. The values may wrap, as the sums then do."""
    tiles, phases, _, width, _ = weights.shape
    padded = np.pad(bias, (0, tiles * width - len(bias))).astype(np.int64).reshape(tiles, 1, width)
    sums = padded.repeat(phases, 1)
    if zero:
        sums -= zero * weights.sum(2, np.int64).sum(-1)
    if np.any(flipped):
        sums -= (excess(weights) * flipped).sum(2, np.int64).sum(-1)
    return sums.astype(op.summed)
