"""What the fusion planner needs to know of a model. An adapter reads its IR into these nodes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..kernels.specs import Array, Remap, Spec, View

Term = tuple[Any, ...]
"""An elementwise operator's name and then its arguments, each a term, a `Node` or a float.
The name is that of a formula's step, or "quantize" or "dequantize", of a node, a scale and a zero
point."""


class Scores(NamedTuple):
    """The operators between an attention's first product and its softmax."""

    root: Node
    members: Sequence[Node]
    product: Node
    operands: Mapping[Any, View]
    """The nodes that they read, each as `[batch, queries, keys]`."""
    flags: Node | None = None
    """One of those, which is true for each query whose weights the model makes 0."""


@dataclass(frozen=True, eq=False)
class Anchor:
    """An operator that has a kernel, which computes it from the node's first input, or from as
    many as it has `frames` for."""

    spec: Spec
    """For that input as the IR stores it, with no prologue and no epilogue."""
    weights: Node | np.ndarray | None = None
    vectors: Sequence[Node | np.ndarray] = ()
    """Arguments that the kernel takes as they are, such as a norm's scale and bias."""
    is_transposed: bool = False
    bias: np.ndarray | None = None
    """A quantized layer's, in int32. Any other bias is part of the epilogue."""
    scale: np.ndarray | None = None
    """What the weights were divided by. The epilogue first multiplies the result by it."""
    frames: Sequence[View] = ()
    """Of a product or a shuffle: each input, and then the result, as the spec shapes it."""
    scores: Scores | None = None


@dataclass(frozen=True, eq=False)
class Unclaimed:
    """An operator that is left to the IR, unless it is part of a norm or of an attention."""

    name: str
    """"sum", "mean", "max" or "variance", with `axes`. With `args`: "where", or a part of its
    test, which is "isnan", "equal", "logical_not" or "astype" of a bool."""
    args: Sequence[Any] = ()
    axes: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Movement:
    """An operator that has no kernel but can be written for any layout, such as a concat."""

    inputs: Sequence[Node]
    cuts: Sequence[int] = ()
    """The channels at which it joins or cuts tensors. None may fall within a block."""
    view: View | None = None
    """If it is a slice."""
    joins: int | None = None
    """The axis, if it is a concat."""
    picks: tuple[int, np.ndarray] | None = None
    """The axis and the indices, if it is a gather whose indices are known to be in range."""


Operator = Anchor | Term | Remap | Movement | View | Unclaimed


@dataclass(eq=False)
class Node:
    """A value, and the operator that computes it."""

    origin: Any
    """The value in the adapter's IR. None for a tensor that only the planner knows."""
    array: Array
    """How the IR stores it. It is read only if an operator below computes or takes the value."""
    inputs: Sequence[Node] = field(default=(), repr=False)
    op: Operator | None = field(default=None, repr=False)
    """None for an input, or for an operator that is left to the IR."""
    constant: np.ndarray | None = None
    """If it is set, the planner may give a kernel the values in another layout."""
    escapes: bool = False
    """Whether anything reads it but the nodes that are planned with it."""
    copy_of: Array | None = None
    """The layout that the IR has just copied it from, in which it costs nothing to read."""
    absorbed: Sequence[Node] = field(default=(), repr=False)
    """The operators that it stands for, to name it by."""


def users_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """A node that reads another twice is listed twice."""
    users = defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            users[x].append(node)
    return users


def read_by_kernels(nodes: Sequence[Node], passes: Callable[[Node], bool]) -> set[Node]:
    """Those that an anchor reads, at once or by way of operators for which `passes` holds."""
    read = set[Node]()
    for node in reversed(nodes):
        if isinstance(node.op, Anchor) or (node in read and passes(node)):
            read.update(node.inputs)
    return read


def operands(node: Any, name: str, number_last: bool = False) -> tuple[Any, ...]:
    """The arguments of a node or a term, if it is the elementwise operator of that name."""
    term = node.op if isinstance(node, Node) else node
    args = term[1:] if isinstance(term, tuple) and term[0] == name else ()
    return args[::-1] if number_last and args and isinstance(args[0], float) else args


def elementwise(name: str, *args: Node | float) -> Term:
    """The term for an operator that has the same name in Relax, in Relay and in a `Formula`."""
    x, last = args[0], args[-1]
    if name in ("maximum", "minimum") and isinstance(last, float) and not math.isnan(last):
        return ("at_least" if name == "maximum" else "at_most", *args)
    if name == "power" and last in (2, 3):
        return ("square", x) if last == 2 else ("multiply", ("square", x), x)
    return (name, *args)
