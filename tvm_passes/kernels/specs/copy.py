"""A source written out: elementwise operators, pads and changes of layout."""

from dataclasses import dataclass

from .array import Array
from .source import Source


@dataclass(frozen=True)
class Copy:
    """Arguments: the source's operands."""

    source: Source
    block: int
    last: bool = False

    @property
    def output(self) -> Array:
        return Array(self.source.shape, self.source.dtype, self.block, self.last)

    @property
    def name(self) -> str:
        steps, remaps = self.source.formula.steps, self.source.remaps
        return "relayout" if len(steps) == 1 and not remaps else "elementwise"
