"""The operators that let a scale and shift through, and how each changes it.

Going back, a rule takes the `Affine` that follows the operator and returns one for each input.
Going forward, it takes the one before each input and returns the one that follows. Either may raise
`Declined`. The operators that absorb a scale and shift are in `weights.py` and `scale_shifts.py`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .affine import Affine, Declined
from .graph import Concat, Node, Reshape, Shape, Slice, Spatial, Sum, Transpose, same_size

_LARGEST_AFFINE = 1 << 24
"""In elements. A reshape can spread a scale and shift over a whole tensor."""


@dataclass(frozen=True)
class Rule:
    back: Callable[[Any, Affine], Sequence[Affine]]
    forward: Callable[..., Affine]


def _shape(node: Node, within: Node) -> Shape:
    if node.value.shape is None:
        raise Declined(f"the shapes around {within} are not known")
    return node.value.shape


def check_no_shift(node: Node, affine: Affine) -> None:
    if affine.shift.any():
        raise Declined(f"{node} reads zero padding, which its shift does not reach")


def _spatial(node: Spatial, affine: Affine) -> Affine:
    """`mean(s * x + t) = s * mean(x) + t`, and the same for a maximum where `s > 0`."""
    if mixed := affine.axes & node.axes:
        raise Declined(f"{node} mixes axis {min(mixed)}, along which it varies")
    if node.is_max and (affine.scale <= 0).any():
        raise Declined(f"it has a negative or zero scale, which would change what {node} picks")
    if node.padded:
        check_no_shift(node, affine)
    return affine


def _sliced(node: Slice, affine: Affine) -> Affine:
    """`(s * x + t)[i] = s * x[i] + t`, where `s` and `t` are the same for every `i`."""
    if cut := affine.axes & node.axes:
        raise Declined(f"{node} picks from axis {min(cut)}, along which it varies")
    return affine


def check_not_broadcast(node: Sum, operand: Node, affine: Affine) -> None:
    if not affine.fits(_shape(operand, node)):
        raise Declined(f"{node} broadcasts {operand}")


def _sum_back(node: Sum, affine: Affine) -> list[Affine]:
    """`s * (a ± b) + t = (s * a + t) ± (s * b)`"""
    for operand in node.inputs:
        check_not_broadcast(node, operand, affine)
    return [affine, Affine.scaling(affine.scale)]


def _sum_forward(node: Sum, a: Affine, b: Affine) -> Affine:
    """`(s * a + t) ± (s * b + u) = s * (a ± b) + (t ± u)`"""
    if len({len(_shape(x, node)) for x in node.inputs}) > 1:
        raise Declined(f"{node} broadcasts an input")
    if (a.scale != b.scale).any():
        raise Declined(f"the inputs of {node} would have different scales")
    return Affine(*np.broadcast_arrays(a.scale, a.shift + node.sign * b.shift))


def _part_sizes(node: Concat) -> list[int]:
    sizes = [_shape(part, node)[node.axis] for part in node.inputs]
    if len(known := [size for size in sizes if isinstance(size, int)]) < len(sizes):
        raise Declined(f"the sizes of the parts of {node} are not known")
    return known


def _concat_back(node: Concat, affine: Affine) -> list[Affine]:
    """Each part gets its own slice of the scale and shift."""
    if node.axis not in affine.axes:
        return [affine] * len(node.inputs)
    cuts = np.cumsum(_part_sizes(node))[:-1]
    scales, shifts = (np.split(part, cuts, node.axis) for part in (affine.scale, affine.shift))
    return list(map(Affine, scales, shifts))


def _concat_forward(node: Concat, *parts: Affine) -> Affine:
    """The parts' scales and shifts are concatenated as the parts are."""
    if all(part is parts[0] for part in parts) and node.axis not in parts[0].axes:
        return parts[0]
    shape = np.max([part.shape for part in parts], axis=0)
    spread = []
    for part, size in zip(parts, _part_sizes(node), strict=True):
        shape[node.axis] = size
        spread.append([np.broadcast_to(half, shape) for half in (part.scale, part.shift)])
    return Affine(*(np.concatenate(half, node.axis) for half in zip(*spread, strict=True)))


def _common_start(a: Shape, b: Shape) -> int:
    same = list(map(same_size, a, b))
    return same.index(False) if False in same else len(same)


def _reshaped(node: Reshape, affine: Affine, source: Node, target: Node) -> Affine:
    """`affine`, reshaped as the tensor is. Sizes that it does not depend on may be unknown."""
    have, want = _shape(source, node), _shape(target, node)
    head = _common_start(have, want)
    tail = _common_start(have[head:][::-1], want[head:][::-1])
    end, new_end = len(have) - tail, len(want) - tail
    first = min((axis for axis in affine.axes if head <= axis < end), default=end)
    # The fewest axes before the tail that cover `affine` and hold as many elements on both sides.
    old: list[int] = []
    new: list[int] = []
    while len(old) < end - first or math.prod(old) != math.prod(new):
        grows_old = len(old) < end - first or math.prod(old) < math.prod(new)
        sizes, shape, stop = (old, have, end) if grows_old else (new, want, new_end)
        axis = stop - len(sizes) - 1
        if axis < head or not isinstance(size := shape[axis], int):
            raise Declined(f"{node} has sizes that are not known, and may mix channels")
        sizes.insert(0, size)
    before, after = affine.shape[:head], affine.shape[end:]
    spread = (*before, *[1] * (end - head - len(old)), *old, *after)
    if math.prod(spread) > _LARGEST_AFFINE:
        raise Declined(f"{node} mixes the channels with too large an axis")
    result = (*before, *[1] * (new_end - head - len(new)), *new, *after)
    return affine.map(lambda part: np.broadcast_to(part, spread).reshape(result)).compact()


def _transposed(affine: Affine, order: Sequence[int]) -> Affine:
    return affine.map(lambda part: part.transpose(order))


RULES: dict[type, Rule] = {
    Spatial: Rule(lambda node, affine: [_spatial(node, affine)], _spatial),
    Slice: Rule(lambda node, affine: [_sliced(node, affine)], _sliced),
    Sum: Rule(_sum_back, _sum_forward),
    Concat: Rule(_concat_back, _concat_forward),
    Reshape: Rule(
        lambda node, affine: [_reshaped(node, affine, node, node.inputs[0])],
        lambda node, affine: _reshaped(node, affine, node.inputs[0], node),
    ),
    Transpose: Rule(
        lambda node, affine: [_transposed(affine, np.argsort(node.order).tolist())],
        lambda node, affine: _transposed(affine, node.order),
    ),
}
