"""The spec of a convolution, in any number of dimensions."""

import math
from dataclasses import dataclass

import numpy as np

from ...sizes import size_in_bytes
from .array import Shape
from .formula import Formula
from .number_types import NumberTypes, Quantized
from .reductions import InstanceNorm
from .source import InsertZeros, Source
from .window import Window

_SMALL_WHOLE = 1 << 8


@dataclass(frozen=True)
class Conv:
    """Arguments: the source's operands, the packed weights, the epilogue's operands.

    A transposed convolution is one whose source ends in an `InsertZeros`.
    """

    source: Source
    channels: int
    groups: int
    window: Window
    epilogue: Formula
    types: NumberTypes
    constant_weights: bool = True
    direct_sums: bool = False
    """Whether each output must be the sum of its own products, which rules out Winograd's."""
    quantized: Quantized | None = None

    @property
    def shape(self) -> Shape:
        return (self.source.shape[0], self.channels, *self.window.output)

    @property
    def depth(self) -> int:
        """Input channels that each output channel reads."""
        return self.source.shape[1] // self.groups

    @property
    def weights_dtype(self) -> str:
        return self.types.stored_weights

    @property
    def weight_bytes(self) -> int:
        """As their taps."""
        shape = self.channels, self.depth, self.window.taps
        return size_in_bytes(shape, self.types.stored_weights)

    @property
    def inserted_zeros(self) -> InsertZeros | None:
        return next((r for r in self.source.remaps[-1:] if isinstance(r, InsertZeros)), None)

    @property
    def operations(self) -> int:
        """Multiplies and adds, less those of a transposed convolution's zeros."""
        phases = math.prod(self.inserted_zeros.strides) if self.inserted_zeros else 1
        return 2 * math.prod(self.shape) * self.depth * self.window.taps // phases

    @property
    def zero(self) -> int:
        """The value in the source that stands for 0."""
        return self.quantized.zero if self.quantized else 0

    @property
    def padded(self) -> Source:
        window = self.window
        return self.source.padded(window.before, window.reach(window.output), self.zero)


def needs_direct_sums(weights: np.ndarray) -> bool:
    """Whether a direct sum would be exact, or keep its sign, where Winograd's is only close.

    So it is with weights of one sign, as in a blur or a mask's coverage, whose square root or
    logarithm a model may take, and with small whole numbers, whose sums it may compare. Trained
    weights are neither.
    """
    least, most = float(weights.min()), float(weights.max())
    if not least < 0 < most:
        return True
    if weights.dtype.kind == "i":
        return False  # They are quantized, and the model sees only the scaled sums.
    scale = np.float64(math.ldexp(_SMALL_WHOLE, -math.frexp(max(-least, most))[1]))
    return all(not (each * scale % 1).any() for each in weights)


@dataclass(frozen=True)
class FusedLayers:
    """A convolution without groups, and the only reader of its result, which has no prologue.

    Arguments: the first's, and then the second's but for its input.
    """

    first: Conv
    second: Conv | InstanceNorm
    """A convolution here is depthwise."""

    @property
    def operations(self) -> int:
        return self.first.operations + getattr(self.second, "operations", 0)
