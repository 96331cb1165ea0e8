"""The geometry of a sliding window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .array import Index, Shape


@dataclass(frozen=True)
class Window:
    """Each field has one entry per spatial axis."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    output: Shape
    """Positions of the window. With `ceil_mode` the last one reaches past `after`."""

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def reach(self, output: Sequence[int]) -> Shape:
        """How many elements, padding included, that many positions read."""
        axes = zip(output, self.kernel, self.strides, self.dilations, strict=True)
        return tuple((n - 1) * stride + (k - 1) * dilation + 1 for n, k, stride, dilation in axes)

    def input_at(self, position: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
        """The element of the padded input that `tap` reads for the output at `position`."""
        axes = zip(position, tap, self.strides, self.dilations, strict=True)
        return [i * stride + k * dilation for i, k, stride, dilation in axes]
