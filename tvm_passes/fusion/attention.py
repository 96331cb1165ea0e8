"""Attention, found among a product, elementwise operators, a softmax and another product.

Exporters put the scale before or after the first product, add or select the mask, merge and split
the batch's axes on the way, and may have the scores transposed throughout or in part.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..kernels.specs import FLOATS, MatMul, RowNorm, View, widened
from . import anchors, frames
from .graph import Anchor, Node, Scores, Unclaimed, operands
from .masked_rows import Zeroing, zeroing

_MOST_OPERATORS = 12
"""In a row, between the first product and the softmax."""

Path = dict[Node, bool]
"""Operators on the scores. For each, whether its last two axes are `[keys, queries]`."""


def _has_spec(node: Node, kind: type) -> bool:
    return isinstance(node.op, Anchor) and isinstance(node.op.spec, kind)


def _transposes(node: Node) -> bool | None:
    """Of a view that keeps the matrices whole and in order: whether it transposes them."""
    if not isinstance(view := node.op, View) or len(shape := node.inputs[0].array.shape) < 2:
        return None
    for is_transposed in False, True:
        wanted = frames.matrices(shape, shape[:-2], is_transposed)
        if view.shape[-2:] == wanted.shape[1:] and (view.start, view.digits) == (0, wanted.digits):
            return is_transposed
    return None


def _is_unclaimed(node: object, name: str) -> bool:
    return isinstance(node, Node) and isinstance(node.op, Unclaimed) and node.op.name == name


def _to_softmax(node: Node, is_transposed: bool) -> tuple[Path, dict[Node, Zeroing]] | None:
    """From the second product's weights back to the softmax, which is last. Also the operators on
    the way that make some rows 0."""
    path, zeroings = Path(), dict[Node, Zeroing]()
    while not _has_spec(node, RowNorm):
        path[node] = is_transposed
        if (transposes := _transposes(node)) is not None:
            node, is_transposed = node.inputs[0], is_transposed != transposes
        elif (casts := operands(node, "cast")) and node.array.dtype in FLOATS:
            (node,) = casts
        elif found := zeroing(node, len(node.array.shape) - 1 - is_transposed):
            path |= dict.fromkeys(found.members, is_transposed)
            zeroings[node], node = found, found.weights
        else:
            return None
        # A test of the scores says nothing of the weights unless they are the softmax itself.
        if any(x.rows == "masked" and not _has_spec(x.weights, RowNorm) for x in zeroings.values()):
            return None
    spec, axis = node.op.spec, len(node.array.shape) - 1 - is_transposed  # type: ignore[union-attr]
    is_softmax = isinstance(spec, RowNorm) and (spec.name, spec.axes) == ("softmax", (axis,))
    return (path | {node: is_transposed}, zeroings) if is_softmax and len(zeroings) < 2 else None


def _to_product(node: Node, is_transposed: bool, product: list[Node], depth: int = 0) -> Path:
    """The operators that lead from a product to `node`. The first product found is put in the list,
    and any other is only an operand."""
    if _has_spec(node, MatMul) and product in ([], [node]):
        product[:] = [node]
        return {node: is_transposed}
    if depth > _MOST_OPERATORS or node.array.dtype not in FLOATS:
        return {}
    inputs, before = [], is_transposed
    if (transposes := _transposes(node)) is not None:
        inputs, before = list(node.inputs), is_transposed != transposes
    elif isinstance(node.op, tuple) or _is_unclaimed(node, "where"):
        inputs = [x for x in node.inputs if x.array.shape == node.array.shape]
    path = Path()
    for x in inputs:
        found = _to_product(x, before, product, depth + 1)
        if any(path.get(each, way) != way for each, way in found.items()):
            return {}
        path |= found
    return path and path | {node: is_transposed}


def _frame(node: Node, is_transposed: bool) -> View:
    return frames.matrices(node.array.shape, node.array.shape[:-2], is_transposed)


def claim_attention(node: Node, users: Mapping[Node, Sequence[Node]]) -> None:
    """If `node` is the second product. `users` are by node."""
    if _has_spec(node, MatMul):
        any(_claim(node, is_transposed, users) for is_transposed in (False, True))


def _claim(node: Node, is_transposed: bool, users: Mapping[Node, Sequence[Node]]) -> bool:
    weights, values = node.inputs[:: -1 if is_transposed else 1]
    batch = node.array.shape[:-2]
    if weights.array.shape[:-2] != batch or not (found := _to_softmax(weights, is_transposed)):
        return False
    after, zeroings = found
    softmax, first = [*after][-1], list[Node]()
    if not (before := _to_product(root := softmax.inputs[0], after[softmax], first)):
        return False
    (product,), inside = first, {**before, **after}
    are_private = all(not x.escapes and {*users[x]} <= {*inside, node} for x in inside)
    types = {widened(x.array.dtype) for x in (node, *inside) if x.array.dtype in FLOATS}
    if not are_private or len(types) > 1 or values in inside:
        return False

    members = [x for x in before if x is not product]
    read: dict[Node, View] = {}
    for member in members:
        for x in (x for x in member.inputs if x not in before):
            view = View.broadcasting(x.array.shape, member.array.shape)
            framed = view.then(_frame(member, before[member]))
            if not framed or x in inside or read.setdefault(x, framed) != framed:
                return False
    zeroes, flags = "", None
    for where, (zeroes, _, test, _) in zeroings.items():
        if zeroes == "flagged":
            view = View.broadcasting(test.array.shape, where.array.shape)
            framed = view.then(_frame(where, after[where]))
            if not framed or test in inside or read.setdefault(flags := test, framed) != framed:
                return False
            # Such a row gets even weights, which are finite, and the kernel multiplies it by 0.
            members.append(root := Node(None, root.array, [test, root], ("where", test, 0.0, root)))
    for member in members:
        if isinstance(member.op, Unclaimed):
            member.op = ("where", *member.op.args)

    queries, keys = product.inputs[:: -1 if before[product] else 1]
    views = [
        frames.matrices(queries.array.shape, product.array.shape[:-2], before[product]),
        frames.matrices(keys.array.shape, product.array.shape[:-2], not before[product]),
        frames.matrices(values.array.shape, batch, is_transposed),
    ]
    scores = Scores(root, members, product, read, flags)
    result = frames.product(node.array.shape, is_transposed)
    node.op = anchors.attention(node.array.dtype, views, result, scores, zeroes)
    node.inputs = [queries, keys, values, *read]
    node.absorbed = [y for x in inside for y in (x, *x.absorbed)]
    return True
