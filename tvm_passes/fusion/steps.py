"""What the planner decides, for an adapter to write."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..kernels.kernel import Kernel
from ..kernels.packing import Packing
from ..kernels.specs import Array, FusedLayers, Spec
from .graph import Node


class Backend(Protocol):
    @property
    def allows_float16(self) -> bool: ...
    @property
    def float16_sums(self) -> str: ...
    def kernel(self, spec: Spec, weights: str = "") -> Kernel: ...
    def fused_kernel(self, spec: FusedLayers, weights: str = "") -> Kernel | None: ...
    def block(self, dtype: str) -> int: ...


@dataclass(frozen=True)
class Tensor:
    """A node's value in one layout."""

    node: Node
    array: Array
    packing: Packing | None = None
    """For weights that arrive at run time, and so must be packed on each call."""


Argument = Tensor | np.ndarray


@dataclass(frozen=True)
class Launch:
    """A call of one of our kernels, in place of the operators of `members`."""

    result: Tensor
    spec: Spec | FusedLayers
    kernel: Kernel
    args: Sequence[Argument]
    members: Sequence[Node]
    weights: str = ""
    """The key that the back end was given."""


@dataclass(frozen=True)
class Relayout:
    result: Tensor
    source: Tensor


@dataclass(frozen=True)
class Reshape:
    """The same memory, with the result's stored shape."""

    result: Tensor
    source: Tensor


@dataclass(frozen=True)
class Move:
    """A node's `Movement`, on inputs that all have the layout of the result."""

    result: Tensor
    inputs: Sequence[Tensor]


Step = Launch | Relayout | Reshape | Move | Node
"""A bare node is left to the IR, as it is."""
