"""A source written out: elementwise operators, pads and changes of layout."""

from dataclasses import dataclass

from .array import Array, Placement
from .source import Source


@dataclass(frozen=True)
class Copy:
    """Arguments: the source's operands."""

    source: Source
    block: int
    last: bool = False
    placement: Placement | None = None
    """If it writes a view, in vectors of `block` channels."""

    @property
    def output(self) -> Array:
        return Array(self.source.shape, self.source.dtype, self.block, self.last, self.placement)

    @property
    def name(self) -> str:
        steps, remaps = self.source.formula.steps, self.source.remaps
        return "relayout" if len(steps) == 1 and not remaps else "elementwise"
