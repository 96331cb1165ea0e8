"""Read a Relay function into the fusion planner's nodes.

Relay has a layout on each convolution and pool, and none on the operators between them. Those
take the layout of an input that we compute. With no such input they are left to Relay, unless they
lead to a dense layer, a product or a norm, which can read them in place.
"""

from __future__ import annotations

from collections.abc import Collection

from tvm import relay

from ...fusion import anchors
from ...fusion.graph import Anchor, Movement, Node
from ...kernels.backends import Backend
from ...kernels.specs import InstanceNorm, Window
from ...kernels.specs.pool import POOL_DTYPES, adaptive_axes, pool_spec, sliding_axes
from ..graph import Expr, Graph, dtype, ints, operator, padding
from ..lift import POOLS
from . import layers, movements, operators, products, resizes, rows, terms, views
from .layouts import channels_last, is_static, laid_out, plain, stored_shape
from .movements import PADS, RESIZES, Mover
from .nodes import Nodes

NORMS = ("instance_norm", "group_norm")


def norm(graph: Graph, call: relay.Call, backend: Backend) -> Anchor | None:
    """For one of Relay's own `NORMS`."""
    (x, *given), a = call.args, call.attrs
    if graph.is_fixed(call) or not all(map(is_static, call.args)):
        return None
    rank, has_groups = len(stored_shape(x)), operator(call) == "group_norm"
    if rank < 3 or (axis := a.axis % rank) not in (1, 1 if has_groups else rank - 1):
        return None
    source = plain(x) if axis == 1 else channels_last(x, backend)
    group_size, rest = divmod(source.shape[1], int(a.num_groups)) if has_groups else (1, 0)
    scale, bias = (Node(vector, plain(vector)) for vector in given)
    vectors = scale if a.scale else None, bias if a.center else None
    return None if rest else anchors.norm(source, *vectors, float(a.epsilon), group_size)


class Reader:
    def __init__(
        self, graph: Graph, backend: Backend, taken: Collection[relay.Call], has_views: bool
    ) -> None:
        """`taken` are the convolutions, dense layers and products to read. Without `has_views`
        there are none: Relay's layouts stand, and only pools, instance and group norms and the
        elementwise operators after them are read."""
        self.graph, self.backend, self.taken = graph, backend, taken
        self.nodes = Nodes(graph, backend, has_views)
        self.movers: dict[Node, Mover] = {}
        self._for_tokens = self._leading_to_tokens() if has_views else set()
        for expr in graph.inputs:
            if not graph.is_fixed(expr) and (node := self._read(expr)):
                self.nodes.add(expr, node)

    def _leading_to_tokens(self) -> set[Expr]:
        """What a dense layer, a product or an operator on rows reads, at once or through views,
        concats and elementwise operators."""
        found: set[Expr] = set()
        passed = (*views.VIEWS, *terms.ELEMENTWISE, *terms.SELECTIONS, "concatenate")
        for expr, inputs in reversed(self.graph.inputs.items()):
            kind = operator(views.call_of(expr))
            is_reduction = kind in rows.REDUCTIONS and not _may_be_pool(expr)
            is_on_the_way = expr in found and (kind in passed or isinstance(expr, relay.Tuple))
            if expr in self.taken and layers.is_dense(expr):
                found.update(inputs if layers.is_batched(expr) else inputs[:1])
            elif kind in rows.SOFTMAXES or is_reduction or is_on_the_way:
                found.update(inputs)
        return found

    def _read(self, expr: Expr) -> Node | None:
        nodes = self.nodes
        if (kind := operator(expr)) in POOLS:
            return self._pool(expr)
        if spec := operators.unplanned_spec(expr):
            return self._claimed_norm(expr, spec)
        if nodes.has_views and kind in terms.SELECTIONS and (test := terms.selection(nodes, expr)):
            return test
        if kind in terms.ELEMENTWISE:
            return terms.read(nodes, expr, expr in self._for_tokens)
        if expr in self.taken:
            return products.read(nodes, expr) if layers.is_dense(expr) else self._conv(expr)
        if nodes.has_views and kind in rows.REDUCTIONS and is_static(expr, terms.TESTED):
            return rows.reduction(nodes, expr)
        if not nodes.has_views or not is_static(expr):
            return None
        if kind in rows.SOFTMAXES:
            return rows.softmax(nodes, expr)
        if kind in RESIZES and (resize := resizes.linear(nodes, expr)):
            return resize
        remap = self._remap(expr) if kind in (*PADS, *RESIZES) else None
        return remap or self._movement(expr) or self._view(expr)

    def _conv(self, call: relay.Call) -> Node:
        source, result = layers.arrays(call, self.backend)
        if not (own := self.nodes.computed.get(call.args[0])) or own.array != source:
            source = layers.as_input(source, self.backend)
        anchor = layers.conv_anchor(self.graph, call, source)
        return Node(call, result, [self.nodes.of(call.args[0], source)], anchor)

    def _pool(self, call: relay.Call) -> Node | None:
        x, a, kind = call.args[0], call.attrs, "max" if "max" in operator(call) else "average"
        dtypes = POOL_DTYPES[kind]
        if not is_static(x, dtypes) or not is_static(call, dtypes):
            return None
        source, result = (laid_out(y, str(a.layout), self.backend) for y in (x, call))
        if not source or not result or str(a.out_layout) not in ("", str(a.layout)):
            return None
        spatial, output = source.shape[2:], result.shape[2:]
        if hasattr(a, "pool_size"):
            pads = padding(call, rank := len(spatial))
            geometry = ints(a.pool_size), ints(a.strides), ints(a.dilation)
            axes = sliding_axes(spatial, Window(*geometry, pads[:rank], pads[rank:], output))
        else:
            axes = adaptive_axes(spatial, output)
        # Relay gives a window that is all padding a value of its own.
        if not all(axis.always_meets for axis in axes):
            return None
        spec = pool_spec(source, kind, axes, bool(getattr(a, "count_include_pad", False)))
        return Node(call, result, [self.nodes.of(x, source)], Anchor(spec))

    def _claimed_norm(self, call: relay.Call, spec: InstanceNorm) -> Node:
        arrays = spec.source.array, spec.scale, spec.bias
        x, *vectors = map(self.nodes.of, call.args, arrays)
        return Node(call, x.array, [x], Anchor(spec, vectors=vectors))

    def _remap(self, call: relay.Call) -> Node | None:
        """Of a tensor that we compute, or for a convolution that is its only user."""
        nodes = self.nodes
        x, user = nodes.image(call.args[0]), self.graph.only_user(call)
        is_input = user is not None and user in self.taken and user.args[0] == call
        if is_input and not layers.is_dense(user):
            is_last = layers.arrays(user, self.backend)[0].last
            if not x or x.array.last < is_last:
                array = layers.as_input(nodes.like(call.args[0], is_last), self.backend)
                x = nodes.of(call.args[0], array)
        if not x or x.array.dtype != dtype(call):
            return None
        remap = movements.remap(self.graph, call, x.array)
        return Node(call, nodes.like(call, x.array.last), [x], remap) if remap else None

    def _movement(self, expr: Expr) -> Node | None:
        nodes, kind = self.nodes, operator(call := views.call_of(expr))
        is_concat = kind == "concatenate" and isinstance(call.args[0], relay.Tuple)
        if not is_concat and kind not in movements.MOVEMENTS:
            return None
        given = call.args[0].fields if is_concat else call.args[:1]
        ours = [node.array.last for node in map(nodes.image, given) if node]
        if not ours or not all(is_static(x, (dtype(expr),)) for x in given):
            return None
        if not (is_last := any(ours)) and kind == "transpose" and expr in self._for_tokens:
            return None  # Tokens are not a channels-last image.
        inputs = [nodes.of(x, nodes.like(x, is_last)) for x in given]
        if is_concat:
            mover: Mover | None = movements.concat(call, [x.array for x in inputs])
        else:
            mover = movements.MOVEMENTS[kind](expr, inputs[0].array)
        if not mover:
            return None
        array = nodes.like(expr, is_last != (kind == "transpose"))
        op = Movement(inputs, mover.cuts, mover.view, joins=mover.concat_axis)
        self.movers[node := Node(expr, array, inputs, op)] = mover
        return node

    def _view(self, expr: Expr) -> Node | None:
        if not (view := views.view_of(self.graph, expr)):
            return None
        x = views.call_of(expr).args[0]
        if x not in self.nodes.computed and expr not in self._for_tokens:
            return None
        return Node(expr, plain(expr), [self.nodes.of(x, plain(x))], view)


def _may_be_pool(call: relay.Call) -> bool:
    """Whether a reduction is a global pool if its input is a channels-last image."""
    if operator(call) not in ("mean", "max") or not is_static(call.args[0]):
        return False
    rank = len(stored_shape(call.args[0]))
    return rank > 3 and rows.reduced_axes(call) == tuple(range(1, rank - 1))
