"""What the planner needs to know of a model. An adapter reads its IR into these nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from .affine import Affine
from .statistics import Statistics
from .weights import Weights

Size = int | str | None
"""A string names a size that is not known. Two of one name are equal; two `None`s may not be."""
Shape = tuple[Size, ...]

FLOATS = ("float16", "bfloat16", "float32", "float64")
ARITHMETIC = ("add", "subtract", "multiply", "divide")


def same_size(a: Size, b: Size) -> bool:
    return a is not None and a == b


@dataclass(frozen=True, eq=False)
class Value:
    """The tensor that a node computes."""

    name: str
    shape: Shape | None
    dtype: str


@dataclass(frozen=True, eq=False)
class Node:
    """An operator or input that has no rule, and the base class of the operators that do."""

    value: Value
    kind: str
    """What the report's reasons call the node, such as "conv" or "input"."""
    inputs: tuple[Node, ...] = field(default=(), repr=False)
    obstacle: str = field(default="cannot absorb it", kw_only=True)
    """Why a scale and shift stops here, if no rule applies."""

    def __str__(self) -> str:
        return f"{self.kind} {self.value.name!r}" if self.value.name else self.kind


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Node):
    """A convolution, a dense layer, or a norm's gamma and beta."""

    weights: Weights | None
    """None if the weights arrive at run time."""
    quantized: bool = False
    """Whether `weights` is None because they are stored as integers, which must not change."""
    biased: bool = False
    """Whether the layer has a bias. If not, a constant added to its result counts as one."""
    padded: bool = False
    """Whether the layer reads zeros around or between the elements of its input."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Norm(Linear):
    """A layer, RMS or group norm. It has `weights` if its gamma is a vector that can be changed."""

    affine: Affine | None
    """Its gamma and beta. None if they arrive at run time."""


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchNorm(Node):
    axis: int
    epsilon: float
    statistics: Statistics | None
    """None if the statistics arrive at run time."""
    training: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(Node):
    """An add, subtract, multiply or divide by a constant."""

    affine: Affine


@dataclass(frozen=True, eq=False, kw_only=True)
class Sum(Node):
    sign: int
    """The sign of the second input: 1 for an add, -1 for a subtract."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Node):
    axis: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Spatial(Node):
    """A pool, resize or pad: each result is a mean or a maximum of elements along `axes`."""

    axes: frozenset[int]
    is_max: bool = False
    padded: bool = False
    """Whether zero padding is among the elements of a mean or a maximum."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Node):
    """Picks elements along `axes`, and keeps the other axes whole."""

    axes: frozenset[int]


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Node):
    """Any operator that keeps the order of the elements."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(Node):
    order: tuple[int, ...]


N = TypeVar("N", bound=Node)


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    """Producers come before their users."""
    outputs: list[Node] = field(default_factory=list)
    """Whatever must keep its value: results, of branches too, and operators with effects."""

    def add(self, node: N) -> N:
        self.nodes.append(node)
        return node

    def reduction(
        self, value: Value, source: Node, axes: Iterable[int], is_max: bool, keepdims: bool
    ) -> Node:
        """The node for a mean or a maximum over whole axes."""
        if (shape := source.value.shape) is None:
            return Node(value, "pool", (source,), obstacle="has an unknown rank")
        axes = {axis % len(shape) for axis in axes if shape}
        if keepdims:
            return pool(value, source, axes, is_max)
        ones = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        kept = self.add(pool(Value(value.name, ones, value.dtype), source, axes, is_max))
        return Reshape(value, kept.kind, (kept,))

    def gather(self, value: Value, source: Node, axis: int, indices: np.ndarray) -> Node | None:
        """The node that takes the elements at constant `indices` along `axis`."""
        if not (shape := source.value.shape) or not -len(shape) <= axis < len(shape):
            return None
        axis %= len(shape)
        in_a_row = Value(value.name, (*shape[:axis], indices.size, *shape[axis + 1 :]), value.dtype)
        taken = self.add(Slice(in_a_row, "gather", (source,), axes=frozenset([axis])))
        return Reshape(value, taken.kind, (taken,))


def pool(
    value: Value, source: Node, axes: Iterable[int], is_max: bool, counts_pads: bool = False
) -> Node:
    kind, mixed = "max pool" if is_max else "average pool", frozenset(axes)
    return Spatial(value, kind, (source,), axes=mixed, is_max=is_max, padded=counts_pads)


def resize(value: Value, source: Node, axes: Iterable[int], coordinates: str) -> Node:
    if coordinates == "tf_crop_and_resize":
        return Node(value, "resize", (source,), obstacle="may extrapolate with a constant")
    return Spatial(value, "resize", (source,), axes=frozenset(axes))


def pad(
    value: Value, source: Node, before: Sequence[int], after: Sequence[int], fill: float | None
) -> Node:
    """`fill` is None for the modes that copy elements."""
    axes = frozenset(axis for axis, n in enumerate(zip(before, after, strict=True)) if any(n))
    fills = fill is not None and max((*before, *after), default=0) > 0
    if fills and fill != 0:
        return Node(value, "pad", (source,), obstacle="pads with a constant")
    return Spatial(value, "pad", (source,), axes=axes, padded=fills)


def sliced(value: Value, source: Node, steps: Iterable[int]) -> Node | None:
    """A strided slice. Unless it runs backwards, an axis that keeps its size is kept whole."""
    have, want = source.value.shape, value.shape
    if have is None or want is None or len(have) != len(want) or min(steps, default=1) < 1:
        return None
    axes = frozenset(axis for axis, same in enumerate(map(same_size, have, want)) if not same)
    return Slice(value, "slice", (source,), axes=axes)


def transpose(value: Value, source: Node, order: Sequence[int] | None) -> Node:
    """With no `order`, the axes are reversed."""
    if not order and value.shape is None:
        return Node(value, "transpose", (source,), obstacle="has an unknown rank")
    order = order or range(len(value.shape or ()))[::-1]
    return Transpose(value, "transpose", (source,), order=tuple(a % len(order) for a in order))


def arithmetic(value: Value, kind: str, operands: Sequence[Node | np.ndarray]) -> Node:
    """The node for one of `ARITHMETIC`."""
    inputs = tuple(x for x in operands if isinstance(x, Node))
    if value.dtype in FLOATS:
        if len(inputs) == 2 and kind in ("add", "subtract"):
            return Sum(value, kind, inputs, sign=1 if kind == "add" else -1)
        if len(inputs) == 1 and (affine := _step(kind, inputs[0], operands)):
            return Step(value, kind, inputs, affine=affine)
    return Node(value, kind, inputs)


def _step(kind: str, x: Node, operands: Sequence[Node | np.ndarray]) -> Affine | None:
    """`x` with a constant as an `Affine`. None if not affine, not finite, or `x` broadcasts."""
    (c,) = (operand for operand in operands if isinstance(operand, np.ndarray))
    shape, x_is_first = x.value.shape, operands[0] is x
    if shape is None or c.ndim > len(shape) or not c.size or (kind == "divide" and not x_is_first):
        return None
    c = c.astype(np.float64).reshape((1,) * (len(shape) - c.ndim) + c.shape)
    if any(n not in (1, size) for n, size in zip(c.shape, shape, strict=True)):
        return None
    if not np.isfinite(c).all() or (kind == "divide" and not c.all()):
        return None
    if kind in ("multiply", "divide"):
        return Affine.scaling(c if kind == "multiply" else 1 / c)
    ones = np.ones(c.shape)
    if kind == "add":
        return Affine(ones, c)
    return Affine(ones, -c) if x_is_first else Affine(-ones, c)
