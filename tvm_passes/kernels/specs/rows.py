"""The spec of kernels that normalise each row of a tensor: layer norm, RMS norm and softmax."""

from dataclasses import dataclass

from .array import Array, Shape
from .formula import Formula
from .source import Source


@dataclass(frozen=True)
class RowNorm:
    """Arguments: the source's operands, then the epilogue's. A scale and a shift are the epilogue.

    A row is all the elements that differ only along `axes`. A kernel takes one axis: the channels,
    or the last.
    """

    source: Source
    name: str
    """"layer_norm", "rms_norm", "softmax" or "l2_norm", which divides by at least `epsilon`."""
    axes: tuple[int, ...]
    epsilon: float
    epilogue: Formula
    layout: Array | None = None
    """Of the output, once that is planned: blocked, or a view with vectors of `block` lanes."""

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def output(self) -> Array:
        assert self.layout
        return self.layout
