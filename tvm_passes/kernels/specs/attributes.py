"""ONNX's attributes of a window, checked, and with `auto_pad` and `ceil_mode` worked out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import Error
from .array import Index, Shape
from .window import Window


@dataclass(frozen=True)
class Attributes:
    subject: str
    """What an error is about."""
    get: Callable[[str], Any]
    """None for one that is not given."""

    def sizes(self, name: str, count: int, least: int) -> Shape:
        """An attribute that is `count` numbers, each `least` unless it is given."""
        given = self.get(name)
        values = ([] if given is None else np.ravel(given).tolist()) or [least] * count
        if len(values) != count or not all(isinstance(n, int) and n >= least for n in values):
            raise Error(
                f"{self.subject} has {name} {values}, not {count} numbers of {least} or more"
            )
        return tuple(values)

    @property
    def auto_pad(self) -> str:
        mode = self.get("auto_pad") or "NOTSET"
        if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise Error(f"{self.subject} has the unknown auto_pad {mode!r}")
        return str(mode)

    def pads(self, totals: Sequence[int] | None, rank: int) -> Shape:
        """All the pads before, then all those after. `totals` are divided as `auto_pad` says."""
        if totals is None:
            return (0,) * 2 * rank if self.auto_pad == "VALID" else self.sizes("pads", 2 * rank, 0)
        small, large = [n // 2 for n in totals], [n - n // 2 for n in totals]
        return (*small, *large) if self.auto_pad == "SAME_UPPER" else (*large, *small)

    def window(
        self,
        spatial: Shape,
        kernel: Shape,
        smaller: Callable[[Index, Index], Index] = min,
        larger: Callable[[Index, Index], Index] = max,
    ) -> Window:
        """Sizes may be expressions, given the functions that choose between two of those."""
        rank = len(kernel)
        strides, dilations = (self.sizes(name, rank, 1) for name in ("strides", "dilations"))
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
        axes, totals = list(zip(spatial, strides, spans, strict=True)), None
        if self.auto_pad.startswith("SAME"):
            totals = [larger(span - 1 - (n - 1) % s, 0) for n, s, span in axes]
        pads, output = self.pads(totals, rank), []
        for axis, (n, stride, span) in enumerate(axes):
            slack = n + pads[axis] + pads[rank + axis] - span
            if totals is not None:
                output.append((n + stride - 1) // stride)
            elif self.get("ceil_mode"):
                # A window may reach past the pads, but may not start in the pad at the end.
                output.append(smaller(slack + stride - 1, n + pads[axis] - 1) // stride + 1)
            else:
                output.append(slack // stride + 1)
            if isinstance(output[-1], int) and output[-1] < 1:
                elements = f"{span + slack} elements, pads included"
                raise Error(f"{self.subject} has a window of {span} for {elements}")
        return Window(kernel, strides, dilations, pads[:rank], pads[rank:], tuple(output))
