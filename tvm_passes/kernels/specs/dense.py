"""The spec of `x @ w` for a matrix `w`, or a batch of them."""

import math
from dataclasses import dataclass

from .array import Shape
from .formula import Formula
from .number_types import NumberTypes, Quantized
from .source import Source


@dataclass(frozen=True)
class Dense:
    """Arguments: the source's operands, the weights, the epilogue's operands."""

    source: Source
    columns: int
    epilogue: Formula
    types: NumberTypes
    constant_weights: bool = True
    """Constant weights are packed. Others are read as they come, `[depth, columns]`."""
    quantized: Quantized | None = None
    batch: Shape = ()
    """Only on a GPU: the leading axes of the source, if the weights have them too."""

    @property
    def weights_dtype(self) -> str:
        return self.types.stored_weights if self.constant_weights else self.source.dtype

    @property
    def shape(self) -> Shape:
        return (*self.source.shape[:-1], self.columns)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def depth(self) -> int:
        return self.source.shape[-1]

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.depth * self.columns
