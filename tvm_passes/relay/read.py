"""Read Relay's pools and instance norms, and the elementwise operators after them, into the fusion
planner's nodes. Relay has chosen a layout for each, and states shapes as they are stored."""

from __future__ import annotations

import re
from collections.abc import Callable

from tvm import relay

from ..fusion import anchors
from ..fusion.graph import Anchor, Node, Term, elementwise
from ..kernels.backends import Backend
from ..kernels.specs import FLOATS, Array, InstanceNorm, Shape, Window
from ..kernels.specs.pool import adaptive_axes, pool_spec, sliding_axes
from ..kernels.tir.formulas import OPERATORS
from ..sizes import power_of_two
from . import operators
from .graph import Expr, Graph, dtype, ints, operator, sizes
from .lift import POOLS

_LAYOUT = re.compile(r"N(?:C(?P<spatial>D?H?W)(?:(?P<block>\d+)c)?|(?P<last>D?H?W)C)")
_SPELLED: dict[str, Callable[..., Term]] = {
    "cast": lambda _, x: ("cast", x),
    "clip": lambda a, x: ("at_most", ("at_least", x, float(a.a_min)), float(a.a_max)),
    "leaky_relu": lambda a, x: ("leaky_relu", x, float(a.alpha)),
}
"""The other keys of `OPERATORS` are Relay's own names."""
CLAIMED_NORM = "tvm_passes.instance_norm"


def stored_shape(expr: Expr) -> Shape:
    return ints(expr.checked_type.shape)


def layout_of(array: Array) -> str:
    """Relay's name for a layout that is plain or blocked."""
    return "NC" + "DHW"[2 - len(array.shape) :] + f"{array.block}c" * (array.block > 1)


def _is_static(expr: Expr, dtypes: tuple[str, ...] = FLOATS) -> bool:
    shape = sizes(expr.checked_type)
    return shape is not None and all(shape) and dtype(expr) in dtypes


def _broadcast(expr: Expr, like: Array) -> Array | None:
    """`expr` as an operand beside a tensor that is stored as `like`, if a kernel can read it so."""
    shape = (1,) * (len(like.stored_shape) - len(stored_shape(expr))) + stored_shape(expr)
    if like.last:
        return like.like((shape[0], shape[-1], *shape[1:-1]), dtype(expr))
    if like.block == 1:
        return Array(shape, dtype(expr))
    if (channels := shape[1] * shape[-1]) not in (1, like.shape[1]):
        return None
    return Array((shape[0], channels, *shape[2:-1]), dtype(expr), shape[-1])


class Reader:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.graph, self.backend = graph, backend
        self._computed: dict[Expr, Node] = {}
        self._inputs: dict[tuple[Expr, Array], Node] = {}

    def nodes(self) -> list[Node]:
        """The pools, the norms that were claimed earlier, and the elementwise operators on them."""
        nodes = self._computed
        for call in self.graph.inputs:
            kind = "" if self.graph.is_fixed(call) else operator(call)
            if kind in POOLS:
                node = self._pool(call)
            elif kind == CLAIMED_NORM:
                node = self._claimed_norm(call)
            else:
                node = self._elementwise(call) if kind in _SPELLED or kind in OPERATORS else None
            if node:
                nodes[call] = node
        for call, node in nodes.items():
            users = self.graph.users[call]
            node.escapes = not all(user in nodes and node in nodes[user].inputs for user in users)
        return list(nodes.values())

    def _node(self, expr: Expr, array: Array) -> Node:
        """`expr` read as `array`. Readers may differ: an NHWC tensor is an NCHW one too."""
        if expr in self._computed and self._computed[expr].array == array:
            return self._computed[expr]
        node = self._inputs.setdefault((expr, array), Node(expr, array))
        if operator(expr) == "layout_transform" and array.is_plain:
            source, a = self._array(expr.args[0], str(expr.attrs.src_layout)), expr.attrs
            if source and not source.last and a.dst_layout == layout_of(array):
                node.copy_of = source if source.shape == array.shape else None
        return node

    def _array(self, expr: Expr, layout: str) -> Array | None:
        shape, found = stored_shape(expr), _LAYOUT.fullmatch(layout)
        if not found or found["last"]:
            return self._channels_last(expr) if found else None
        if not found["block"]:
            return Array(shape, dtype(expr))
        channels_first = (shape[0], shape[1] * shape[-1], *shape[2:-1])
        return Array(channels_first, dtype(expr), shape[-1]) if shape[-1] > 1 else None

    def _channels_last(self, expr: Expr) -> Array:
        """Read in the widest vectors that its channels fill."""
        images, *spatial, channels = stored_shape(expr)
        lanes = min(self.backend.block(dtype(expr)), power_of_two(channels))
        return Array((images, channels, *spatial), dtype(expr), lanes, last=True)

    def _pool(self, call: relay.Call) -> Node | None:
        x, a, kind = call.args[0], call.attrs, "max" if "max" in operator(call) else "average"
        dtypes = (*FLOATS, "int8", "uint8") if kind == "max" else FLOATS
        if not _is_static(x, dtypes) or not _is_static(call, dtypes):
            return None
        source, result = (self._array(y, str(a.layout)) for y in (x, call))
        if not source or not result or str(a.out_layout) not in ("", str(a.layout)):
            return None
        spatial, output = source.shape[2:], result.shape[2:]
        if hasattr(a, "pool_size"):
            rank, pads = len(spatial), ints(a.padding)
            pads = pads * (2 * rank // len(pads))
            geometry = ints(a.pool_size), ints(a.strides), ints(a.dilation)
            axes = sliding_axes(spatial, Window(*geometry, pads[:rank], pads[rank:], output))
        else:
            axes = adaptive_axes(spatial, output)
        # Relay gives a window that is all padding a value of its own.
        if not all(axis.always_meets for axis in axes):
            return None
        spec = pool_spec(source, kind, axes, bool(getattr(a, "count_include_pad", False)))
        return Node(call, result, [self._node(x, source)], Anchor(spec))

    def norm(self, call: relay.Call) -> Anchor | None:
        """For Relay's own `instance_norm`."""
        (x, *given), a = call.args, call.attrs
        if self.graph.is_fixed(call) or not all(map(_is_static, call.args)):
            return None
        if (rank := len(stored_shape(x))) < 3 or (axis := a.axis % rank) not in (1, rank - 1):
            return None
        source = Array(stored_shape(x), dtype(x)) if axis == 1 else self._channels_last(x)
        scale, bias = (Node(vector, Array(stored_shape(vector), dtype(vector))) for vector in given)
        vectors = scale if a.scale else None, bias if a.center else None
        return anchors.norm(source, *vectors, float(a.epsilon))

    def _claimed_norm(self, call: relay.Call) -> Node | None:
        """One that has yet to get its layout and its epilogue."""
        spec = operators.spec_of(call)
        if not isinstance(spec, InstanceNorm) or call.attrs["final"]:
            return None
        arrays = spec.source.array, spec.scale, spec.bias
        x, *vectors = map(self._node, call.args[0].fields, arrays)
        return Node(call, x.array, [x], Anchor(spec, vectors=vectors))

    def _elementwise(self, call: relay.Call) -> Node | None:
        """It has the layout of those of its inputs that we compute, if they agree."""
        ours = [self._computed[x].array for x in call.args if x in self._computed]
        if not ours or not all(map(_is_static, (call, *call.args))):
            return None
        likes = {x.like(x.shape, dtype(call)) for x in ours if x.stored_shape == stored_shape(call)}
        if len(likes) != 1:
            return None
        like, args = likes.pop(), list[Node | float]()
        for x in call.args:
            if not stored_shape(x) and (number := self.graph.constant(x)) is not None:
                args.append(float(number))
            elif array := _broadcast(x, like):
                args.append(self._node(x, array))
            else:
                return None
        kind = operator(call)
        term = _SPELLED[kind](call.attrs, *args) if kind in _SPELLED else elementwise(kind, *args)
        return Node(call, like, [x for x in args if isinstance(x, Node)], term)
