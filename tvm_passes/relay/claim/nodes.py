"""The planner's nodes for a Relay function. One expression may have several, for readers that see
it in different shapes or layouts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from tvm import relay

from ...fusion.graph import Node
from ...kernels.backends import Backend
from ...kernels.specs import FLOATS, Array
from ..graph import Expr, Graph, operator
from . import views
from .layouts import channels_last, laid_out, layout_of, logical_values, plain


class Nodes:
    def __init__(self, graph: Graph, backend: Backend, has_views: bool) -> None:
        self.graph, self.backend, self.has_views = graph, backend, has_views
        self.computed: dict[Expr, Node] = {}
        """For each operator that is read, the node that has its value as Relay stores it."""
        self.aliases: dict[Expr | None, list[Node]] = defaultdict(list)
        """The nodes that have the same value in another shape or layout."""
        self._all: list[Node] = []
        self._others: dict[tuple[Expr, Array], Node] = {}
        self._helpers: set[Node] = set()
        self._bypassed: set[tuple[Expr, Expr]] = set()

    def add(self, expr: Expr, node: Node) -> None:
        self.computed[expr] = node
        self._all.append(node)

    def helper(self, node: Node) -> Node:
        """Add a node that is for no operator of the function's. Its origin has its elements, in the
        order in which it stores them, for the case that the planner leaves it to Relay. An anchor
        always gets its kernel, and so needs none."""
        self._helpers.add(node)
        self.aliases[node.origin].append(node)
        self._all.append(node)
        return node

    def bypass(self, expr: Expr, user: Expr) -> None:
        """Say that the node for `user` does without this argument of its."""
        self._bypassed.add((expr, user))

    def of(self, expr: Expr, array: Array) -> Node:
        """`expr` read as `array`. Readers may differ: an NHWC tensor is an NCHW one too."""
        own = self.computed.get(expr)
        if own and own.array == array:
            return own
        if (expr, array) not in self._others:
            is_viewed = own and self.has_views and array.dtype in FLOATS
            view = views.between(own.array, array) if own and is_viewed else None
            node = self.helper(Node(expr, array, [own], view)) if own and view else None
            self._others[expr, array] = node or self._input(expr, array)
        return self._others[expr, array]

    def _input(self, expr: Expr, array: Array) -> Node:
        node = Node(expr, array)
        if self.has_views and (values := self.graph.constant(expr)) is not None:
            node.constant = logical_values(values, array)
        if operator(expr) == "layout_transform" and array.is_plain:
            a = expr.attrs
            source = laid_out(expr.args[0], str(a.src_layout), self.backend)
            if source and not source.last and a.dst_layout == layout_of(array):
                node.copy_of = source if source.shape == array.shape else None
        return node

    def image(self, expr: Expr) -> Node | None:
        """`expr`, if we compute it and it is plain or channels-last, with spatial dimensions."""
        node = self.computed.get(expr)
        has_axes = node and len(node.array.shape) == len(node.array.stored_shape) > 2
        return node if has_axes else None

    def like(self, expr: Expr, is_last: bool) -> Array:
        return channels_last(expr, self.backend) if is_last else plain(expr)

    def in_order(self) -> list[Node]:
        """Once all are read."""
        for expr, node in self.computed.items():
            node.escapes = not all(self._is_served(expr, user) for user in self._users(expr))
        return self._all

    def _is_served(self, expr: Expr, user: Expr | None) -> bool:
        if user not in self.computed:
            return False
        read = [*self._inputs(self.computed[user])]
        # An input that has the same origin is the value as Relay would have it.
        if any(x.origin is not None and x.origin.same_as(expr) and not x.op for x in read):
            return False
        return (expr, user) in self._bypassed or self.computed[expr] in read

    def _inputs(self, node: Node) -> Iterator[Node]:
        for x in node.inputs:
            yield from self._inputs(x) if x in self._helpers else [x]

    def _users(self, expr: Expr) -> Iterator[Expr | None]:
        """Seen through the tuple that a concat takes, and the one that a split gives."""
        for user in self.graph.users[expr]:
            if isinstance(user, relay.Tuple) or operator(user) == "split":
                yield from self._users(user)
            else:
                yield user
