"""What the planner makes of a graph before it forms kernels, if the back end reads views."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from ..kernels.specs import FLOATS, Attention, Dense, MatMul, RowNorm, View
from . import anchors
from .attention import claim_attention
from .graph import Anchor, Movement, Node, Unclaimed, users_of
from .norms import claim_norm
from .pool_first import with_pool_first
from .resampling import claim_resize, claim_roll
from .shuffles import claim_shuffles


def needed(nodes: Sequence[Node]) -> list[Node]:
    """Less the operators that another has taken in."""
    kept = {node for node in nodes if node.escapes or node.op is None}
    for node in reversed(nodes):
        if node in kept:
            kept.update(node.inputs)
    return [node for node in nodes if node in kept]


def _is_for_tokens(node: Node) -> bool:
    spec = node.op.spec if isinstance(node.op, Anchor) else node.op
    return isinstance(spec, Attention | Dense | MatMul | RowNorm | View)


def _slices_as_views(nodes: Sequence[Node]) -> None:
    """A slice between the layers of a CNN stays a movement, which may share its input's memory."""
    users, tokens = users_of(nodes), set[Node]()
    for node in nodes:
        follows = any(x in tokens for x in node.inputs)
        is_slice = isinstance(node.op, Movement) and node.op.view
        if is_slice and (follows or any(map(_is_for_tokens, users[node]))):
            node.op = node.op.view  # type: ignore[union-attr]
        if _is_for_tokens(node) or (follows and isinstance(node.op, tuple | Movement)):
            tokens.add(node)


def _past_views(x: Node, frame: View, users: Mapping[Node, Sequence[Node]]) -> tuple[Node, View]:
    """A product's input and its frame: if it can be, the elementwise operator of which `x` is a
    view, which the kernel may then compute as it reads it."""
    node, view = x, cast(View | None, frame)
    while view and not node.escapes and len(users[node]) == 1:
        # Its operands may be broadcast along any axis, so the view must keep them apart.
        if isinstance(node.op, tuple) and view.through(shape := node.array.shape, [0] * len(shape)):
            return node, view
        if not isinstance(step := node.op, View):
            break
        node, view = node.inputs[0], step.then(view)
    return x, frame


def _reach_prologues(nodes: Sequence[Node]) -> None:
    users = users_of(nodes)
    for node in nodes:
        if isinstance(op := node.op, Anchor) and op.frames:
            found = [_past_views(*x, users) for x in zip(node.inputs, op.frames[:-1], strict=False)]
            node.inputs = [*(x for x, _ in found), *node.inputs[len(found) :]]
            node.op = replace(op, frames=[*(view for _, view in found), op.frames[-1]])


def rewritten(nodes: Sequence[Node], block_of: Callable[[str], int]) -> list[Node]:
    """With norms, attention, resizes, rolls, other reductions and shuffles as anchors. The nodes
    are changed in place. `block_of` gives the channels in a block of a dtype."""
    for node in nodes:
        claim_norm(node)
    users = users_of(nodes := needed(nodes))
    for node in nodes:
        claim_attention(node, users)
    _slices_as_views(nodes := needed(nodes))
    _reach_prologues(nodes)
    for node in reversed(nodes):
        claim_resize(node)
        claim_roll(node)
    for node in nodes:
        if isinstance(op := node.op, Unclaimed):
            is_taken = op.axes and op.name != "variance" and node.array.dtype in FLOATS
            node.op = (
                anchors.reduction(node.inputs[0].array, op.name, op.axes) if is_taken else None
            )
    users = users_of(nodes := needed(nodes))
    nodes = [x for node in nodes for x in with_pool_first(node, users)]
    claim_shuffles(nodes := needed(nodes), block_of)
    return needed(nodes)
