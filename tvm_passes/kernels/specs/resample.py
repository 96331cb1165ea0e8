"""The spec of a kernel that picks elements along one axis, by a table: a resize, or a roll."""

from dataclasses import dataclass

from .array import Array, Shape
from .formula import Formula
from .source import Source


@dataclass(frozen=True)
class Resample:
    """`y[i] = sum(weights[tap, i] * x[indices[tap, i]])` along `axis`.

    Arguments: the source's operands, the indices, the weights if any, the epilogue's operands. A
    kernel takes `[images, channels, before, axis, after]`.
    """

    source: Source
    axis: int
    indices: Array
    weights: Array | None
    """With none, there is one tap."""
    epilogue: Formula

    name = "resample"

    @property
    def shape(self) -> Shape:
        sizes = self.source.shape
        return (*sizes[: self.axis], self.indices.shape[1], *sizes[self.axis + 1 :])
