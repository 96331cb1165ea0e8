"""The spec of a kernel that picks channels from some images: a shuffle, a concat or a split."""

from dataclasses import dataclass

from .array import Shape
from .formula import Formula
from .source import Source


@dataclass(frozen=True)
class Shuffle:
    """Arguments: the operands of each source, then the epilogue's."""

    sources: tuple[Source, ...]
    channels: tuple[tuple[int, int], ...]
    """For each channel of the result: which source, and which of its channels."""
    epilogue: Formula

    name = "shuffle"

    @property
    def source(self) -> Source:
        return self.sources[0]

    @property
    def shape(self) -> Shape:
        images, _, *spatial = self.source.shape
        return (images, len(self.channels), *spatial)
