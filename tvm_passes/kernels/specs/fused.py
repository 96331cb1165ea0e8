"""The spec of two layers in one kernel."""

from __future__ import annotations

from dataclasses import dataclass

from .conv import Conv
from .reductions import InstanceNorm


@dataclass(frozen=True)
class Pair:
    """A convolution without groups, and the only reader of its result, which has no prologue.

    Arguments: the first's, and then the second's but for its input.
    """

    first: Conv
    second: Conv | InstanceNorm
    """A convolution here is depthwise."""

    @property
    def operations(self) -> int:
        return self.first.operations + getattr(self.second, "operations", 0)
