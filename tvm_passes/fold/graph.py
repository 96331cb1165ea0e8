"""What the planner needs to know of a model. An adapter reads its IR into these nodes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from .affine import Statistics
from .weights import Weights

Key = Hashable
"""The adapter's handle on a value."""


@dataclass(frozen=True, eq=False)
class Node:
    """An operator or input that no rule knows, and the base of those that one does."""

    name: str
    kind: str
    """What a reason calls it, such as "conv2d" or "input"."""
    users: int
    """The operators that read its value, and 1 more if the value is an output."""


@dataclass(frozen=True, eq=False)
class Linear(Node):
    """A convolution or dense layer, with its bias."""

    axis: int
    """The channel axis of its output."""
    weights: Weights | None
    """None if they arrive at run time."""


@dataclass(frozen=True, eq=False)
class BatchNorm(Node):
    source: Key
    axis: int
    statistics: Statistics | None
    """None if they arrive at run time."""
    training: bool


Graph = dict[Key, Node]
"""Producers come before their users."""
