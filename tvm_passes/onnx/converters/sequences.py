"""Sequences and optionals. They exist only at compile time, as tuples of values and as None."""

from __future__ import annotations

import numpy as np
from tvm import relax

from ... import limits
from ..node import Node, Value, as_expr, dims_of
from .shapes import concatenated
from .slicing import parts_along


def _items(node: Node) -> tuple[Value, ...]:
    if not isinstance(items := node.values[0], tuple):
        raise node.error("needs a sequence")
    return items


def _position(node: Node, i: int, default: int, past_the_end: bool = False) -> int:
    count, given = len(_items(node)), node.integers(i, "position") or [default]
    if len(given) != 1 or not -count <= given[0] < count + past_the_end:
        raise node.error(f"has the position {given}, in a sequence of {count}")
    return given[0] + count * (given[0] < 0)


def construct(node: Node) -> Value:
    return tuple(node.values)


def at(node: Node) -> Value:
    return _items(node)[_position(node, 1, 0)]


def length(node: Node) -> Value:
    return np.array(len(_items(node)), np.int64)


def insert(node: Node) -> Value:
    items, place = _items(node), _position(node, 2, len(_items(node)), past_the_end=True)
    return (*items[:place], node.values[1], *items[place:])


def erase(node: Node) -> Value:
    items, place = _items(node), _position(node, 1, -1)
    return items[:place] + items[place + 1 :]


def split(node: Node) -> Value:
    axis, given = node.axis(node.attribute("axis", 0)), node.integers(1, "split")
    if node.has(1) and node.rank(1):
        return tuple(parts_along(node, axis, given))
    (each,), size = given or [1], node.dims(0)[axis]
    if each < 1 or not isinstance(size, int) or size // each > limits.NODES:
        raise node.error(f"needs an axis of a fixed size, and at most {limits.NODES:,} parts")
    parts = parts_along(node, axis, [min(each, size - start) for start in range(0, size, each)])
    if node.has(1) or node.attribute("keepdims", 1):
        return tuple(parts)
    return tuple(relax.op.squeeze(as_expr(part), [axis]) for part in parts)


def concat(node: Node) -> Value:
    if not (items := _items(node)):
        raise node.error("has an empty sequence")
    axis = node.attribute("axis")
    if node.attribute("new_axis"):
        axis = node.axis(axis, len(dims_of(items[0])) + 1)
        items = tuple(node.let(relax.op.expand_dims(as_expr(item), axis)) for item in items)
    return concatenated(node, items, axis)


def unchanged(node: Node) -> Value:
    """Identity, and Optional, which is empty if it has no input."""
    return node.values[0] if node.values else None


def has_element(node: Node) -> Value:
    return np.array(node.has(0))


def get_element(node: Node) -> Value:
    if not node.has(0):
        raise node.error("has an empty optional")
    return node.values[0]
