"""Read a Relay function into the fusion planner's nodes.

Relay has a layout on each convolution and pool, and none on the operators between them. Those
take the layout of an input that we compute, and are left to Relay if they have no such input.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from tvm import relay

from ...fusion import anchors
from ...fusion.graph import Anchor, Movement, Node, Term, elementwise
from ...kernels.backends import Backend
from ...kernels.specs import Array, Formula, GlobalPool, InstanceNorm, Source, Window
from ...kernels.specs.pool import POOL_DTYPES, adaptive_axes, pool_spec, sliding_axes
from ...kernels.tir.formulas import OPERATORS
from ..graph import Expr, Graph, dtype, ints, operator, padding
from ..lift import POOLS
from . import layers, movements, operators
from .layouts import (
    broadcast,
    channels_last,
    is_static,
    laid_out,
    layout_of,
    logical_axis,
    plain,
    stored_shape,
)
from .movements import PADS, RESIZES, Mover

_SPELLED: dict[str, Callable[..., Term]] = {
    "bias_add": lambda _, x, bias: ("add", x, bias),
    "cast": lambda _, x: ("cast", x),
    "clip": lambda a, x: ("at_most", ("at_least", x, float(a.a_min)), float(a.a_max)),
    "leaky_relu": lambda a, x: ("leaky_relu", x, float(a.alpha)),
    "prelu": lambda _, x, slope: ("leaky_relu", x, slope),
}
"""The other keys of `OPERATORS` are Relay's own names."""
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
    def __init__(self, graph: Graph, backend: Backend, taken: Collection[relay.Call]) -> None:
        """`taken` are the convolutions and dense layers to read. With none, Relay's layouts stand,
        and only pools, norms and the elementwise operators after them are read."""
        self.graph, self.backend, self.taken = graph, backend, taken
        self.movers: dict[Node, Mover] = {}
        self._computed: dict[Expr, Node] = {}
        self._inputs: dict[tuple[Expr, Array], Node] = {}

    def nodes(self) -> list[Node]:
        nodes = self._computed
        for expr in self.graph.inputs:
            if not self.graph.is_fixed(expr) and (node := self._read(expr)):
                nodes[expr] = node
        for expr, node in nodes.items():
            users = self._users(expr)
            node.escapes = not all(user in nodes and node in nodes[user].inputs for user in users)
        return list(nodes.values())

    def _users(self, expr: Expr) -> Iterator[Expr | None]:
        """Seen through the tuple that a concat takes, and the one that a split gives."""
        for user in self.graph.users[expr]:
            if isinstance(user, relay.Tuple) or operator(user) == "split":
                yield from self._users(user)
            else:
                yield user

    def _read(self, expr: Expr) -> Node | None:
        if (kind := operator(expr)) in POOLS:
            return self._pool(expr)
        if spec := operators.unplanned_spec(expr):
            return self._claimed_norm(expr, spec)
        if kind in _SPELLED or kind in OPERATORS:
            return self._elementwise(expr)
        if expr in self.taken:
            return self._layer(expr)
        if not self.taken or not is_static(expr):
            return None
        if kind in ("mean", "max"):
            return self._global_pool(expr)
        return (self._remap(expr) if kind in (*PADS, *RESIZES) else None) or self._movement(expr)

    def _node(self, expr: Expr, array: Array) -> Node:
        """`expr` read as `array`. Readers may differ: an NHWC tensor is an NCHW one too."""
        if expr in self._computed and self._computed[expr].array == array:
            return self._computed[expr]
        node = self._inputs.setdefault((expr, array), Node(expr, array))
        if self.taken:
            node.constant = self.graph.constant(expr)
        if operator(expr) == "layout_transform" and array.is_plain:
            a = expr.attrs
            source = laid_out(expr.args[0], str(a.src_layout), self.backend)
            if source and not source.last and a.dst_layout == layout_of(array):
                node.copy_of = source if source.shape == array.shape else None
        return node

    def _image(self, expr: Expr) -> Node | None:
        """`expr`, if we compute it and it is plain or channels-last, with spatial dimensions."""
        node = self._computed.get(expr)
        has_axes = node and len(node.array.shape) == len(node.array.stored_shape) > 2
        return node if has_axes else None

    def _like(self, expr: Expr, is_last: bool) -> Array:
        return channels_last(expr, self.backend) if is_last else plain(expr)

    def _layer(self, call: relay.Call) -> Node:
        source, result = layers.arrays(call, self.backend)
        if call.args[0] not in self._computed:
            source = layers.as_input(source, self.backend)
        anchor = layers.anchor(self.graph, call, source)
        return Node(call, result, [self._node(call.args[0], source)], anchor)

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
        return Node(call, result, [self._node(x, source)], Anchor(spec))

    def _global_pool(self, call: relay.Call) -> Node | None:
        if not (x := self._image(call.args[0])) or (a := call.attrs).exclude or not a.axis:
            return None
        array, keepdims = x.array, bool(a.keepdims)
        axes = sorted(logical_axis(array, axis) for axis in ints(a.axis))
        if axes != list(range(2, len(array.shape))):
            return None
        kind = "max" if operator(call) == "max" else "average"
        spec = GlobalPool(Source.of(array), kind, keepdims, Formula.keeping(array.dtype))
        return Node(call, self._like(call, array.last and keepdims), [x], Anchor(spec))

    def _claimed_norm(self, call: relay.Call, spec: InstanceNorm) -> Node:
        arrays = spec.source.array, spec.scale, spec.bias
        x, *vectors = map(self._node, call.args, arrays)
        return Node(call, x.array, [x], Anchor(spec, vectors=vectors))

    def _elementwise(self, call: relay.Call) -> Node | None:
        """It has the layout of those of its inputs that we compute, if they agree."""
        ours = [self._computed[x].array for x in call.args if x in self._computed]
        if not ours or not all(map(is_static, (call, *call.args))):
            return None
        likes = {x.like(x.shape, dtype(call)) for x in ours if x.stored_shape == stored_shape(call)}
        if len(likes) != 1:
            return None
        like, kind, args = likes.pop(), operator(call), list[Node | float]()
        for x in call.args:
            shape, rank = stored_shape(x), len(like.stored_shape)
            if args and kind in ("bias_add", "prelu"):
                shape = tuple(shape[0] if i == call.attrs.axis % rank else 1 for i in range(rank))
            if (number := self.graph.constant(x)) is not None and number.size == 1:
                args.append(float(number.item()))
            elif array := broadcast(shape, dtype(x), like):
                args.append(self._node(x, array))
            else:
                return None
        term = _SPELLED[kind](call.attrs, *args) if kind in _SPELLED else elementwise(kind, *args)
        return Node(call, like, [x for x in args if isinstance(x, Node)], term)

    def _remap(self, call: relay.Call) -> Node | None:
        """Of a tensor that we compute, or for a layer that is its only user."""
        x, user = self._image(call.args[0]), self.graph.only_user(call)
        is_input = user is not None and user in self.taken and user.args[0] == call
        if not x and is_input and not layers.is_dense(user):
            array = self._like(call.args[0], layers.arrays(user, self.backend)[0].last)
            x = self._node(call.args[0], layers.as_input(array, self.backend))
        if not x or x.array.dtype != dtype(call):
            return None
        remap = movements.remap(self.graph, call, x.array)
        return Node(call, self._like(call, x.array.last), [x], remap) if remap else None

    def _movement(self, expr: Expr) -> Node | None:
        call = expr.tuple_value if isinstance(expr, relay.TupleGetItem) else expr
        if not (kind := operator(call)) or not call.args:
            return None
        is_concat = kind == "concatenate" and isinstance(call.args[0], relay.Tuple)
        given = call.args[0].fields if is_concat else call.args[:1]
        ours = {node.array.last for node in map(self._image, given) if node}
        if len(ours) != 1 or not all(is_static(x, (dtype(expr),)) for x in given):
            return None
        is_last, mover = ours.pop(), None
        inputs = [self._node(x, self._like(x, is_last)) for x in given]
        if is_concat:
            mover = movements.concat(call, [x.array for x in inputs])
        elif kind in _MOVEMENTS:
            mover = _MOVEMENTS[kind](expr, inputs[0].array)
        if not mover:
            return None
        array = self._like(expr, is_last != (kind == "transpose"))
        self.movers[node := Node(expr, array, inputs, Movement(inputs, mover.cuts))] = mover
        return node


_MOVEMENTS: dict[str, Callable[[Expr, Array], Mover | None]] = {
    **dict.fromkeys(RESIZES, movements.resize),
    "split": movements.part_of_split,
    "strided_slice": movements.strided_slice,
    "transpose": movements.change_of_layout,
}
