"""Dense layers and matrix products, in the shapes that the model gave them.

`nn.dense` is built only for matrices and `nn.batch_matmul` has one batch axis, so Relay's frontends
flatten the operands and reshape the result. The planner lays out tokens and heads by the axes that
this merges, so they are recovered here from the reshapes around the layer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from tvm import relay

from ...fusion import anchors
from ...fusion.graph import Node
from ...kernels.specs import Array, Shape, View
from ..graph import Expr, Graph, dtype, operator
from . import layers
from .layouts import is_static, plain, stored_shape
from .nodes import Nodes
from .terms import ELEMENTWISE
from .views import RESHAPES


def read(nodes: Nodes, call: relay.Call) -> Node:
    """For a dense layer or a `batch_matmul` that has no `layers.obstacle`."""
    if layers.is_batched(call):
        weights = _shared_weights(nodes.graph, call)
    elif call.args[1] in nodes.computed and len(stored_shape(call)) == 2:
        weights = None
    else:
        weights = layers.dense_weights(nodes.graph, call)
    node = _dense(nodes, call, weights) if weights else _product(nodes, call)
    if node.array == plain(call):
        return node
    return Node(call, plain(call), [nodes.helper(node)], View.of(stored_shape(call)))


def _shared_weights(graph: Graph, call: relay.Call) -> Node | None:
    """PyTorch's frontend makes a dense layer a `batch_matmul`, with weights for each image."""
    values = graph.constant(call.args[1])
    if values is None or call.attrs.transpose_a:
        return None
    is_repeated = all(np.array_equal(matrix, values[0]) for matrix in values[1:])
    if not is_repeated or len(values) > stored_shape(call.args[0])[0]:
        return None
    matrix = values[0].T if call.attrs.transpose_b else values[0]
    return Node(None, Array(matrix.shape, dtype(call)), constant=matrix)


def _before_reshapes(expr: Expr) -> Iterator[Expr]:
    """`expr`, and then each tensor that it is a reshape of."""
    yield expr
    while operator(expr) in RESHAPES and is_static(expr := expr.args[0]):
        yield expr


def _later_shapes(graph: Graph, expr: Expr) -> Iterator[Shape]:
    """Those that `expr` is given by reshapes, before or after a bias or an activation."""
    size = math.prod(stored_shape(expr))
    while graph.users[expr] and (expr := graph.users[expr][0]) is not None:
        if operator(expr) not in (*RESHAPES, *ELEMENTWISE) or not is_static(expr):
            return
        if math.prod(shape := stored_shape(expr)) == size:
            yield shape


def _operand(nodes: Nodes, call: relay.Call, x: Expr, shape: Shape) -> Node:
    """An argument of `call` with that shape: if it can be, the tensor that was flattened."""
    array = Array(shape, dtype(x))
    for earlier in _before_reshapes(x):
        if stored_shape(earlier) == shape:
            if not earlier.same_as(x):
                nodes.bypass(x, call)
            return nodes.of(earlier, array)
        if earlier not in nodes.computed:
            break
    return nodes.of(x, array)


def _tokens(graph: Graph, call: relay.Call) -> Shape:
    """The axes of a dense layer's input, but for the last."""
    (*rows, depth), columns = stored_shape(call.args[0]), stored_shape(call)[-1]
    before = (
        s[:-1] for s in map(stored_shape, _before_reshapes(call.args[0])) if s[-1:] == (depth,)
    )
    after = (s[:-1] for s in _later_shapes(graph, call) if s[-1:] == (columns,))
    return next((axes for axes in (*before, *after) if math.prod(axes[1:]) > 1), tuple(rows))


def _dense(nodes: Nodes, call: relay.Call, weights: Node) -> Node:
    tokens, (depth, columns) = _tokens(nodes.graph, call), weights.array.shape
    x = _operand(nodes, call, call.args[0], (*tokens, depth))
    return Node(call, Array((*tokens, columns), dtype(call)), [x], anchors.dense(x.array, weights))


def _matrices(nodes: Nodes, call: relay.Call, x: Expr, batch: Shape, is_transposed: bool) -> Node:
    *own, rows, columns = stored_shape(x)
    batch = batch if math.prod(own) > 1 else (1,) * len(batch)
    node = _operand(nodes, call, x, shape := (*batch, rows, columns))
    if not is_transposed:
        return node
    order = [*range(len(batch)), len(batch) + 1, len(batch)]
    origin, view = relay.transpose(relay.reshape(x, shape), order), View.transposing(shape, order)
    return nodes.helper(Node(origin, Array(view.shape, dtype(x)), [node], view))


def _product(nodes: Nodes, call: relay.Call) -> Node:
    shape, a = stored_shape(call), call.attrs
    later = next(_later_shapes(nodes.graph, call), shape)
    shape = later if later[-2:] == shape[-2:] and len(later) > len(shape) else shape
    flags = getattr(a, "transpose_a", False), getattr(a, "transpose_b", True)
    first, second = (
        _matrices(nodes, call, x, shape[:-2], bool(flag))
        for x, flag in zip(call.args, flags, strict=True)
    )
    result = Array(shape, dtype(call))
    return Node(call, result, [first, second], anchors.product(first.array, second.array, result))
