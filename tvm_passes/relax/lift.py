"""Read a Relax function into the planner's graph."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from tvm import relax

from .._tvm import operator
from ..errors import Error
from ..fold import graph as facts
from ..fold.affine import Statistics
from ..fold.weights import Weights, output_channels
from .graph import Call, Graph
from .values import CONVS, TRANSPOSED_CONVS, dtype

_WIDENINGS = {("float16", "float32"), ("bfloat16", "float32"), ("float32", "float64")}


@dataclass(frozen=True, eq=False)
class NormSite:
    """Where a BatchNorm is. Its key is the variable that holds the call."""

    data: relax.Expr
    result: relax.Var | None
    """With `data`, outside any casts around the call. None if the result is not read just once."""


@dataclass(frozen=True, eq=False)
class LinearSite:
    """Where a convolution or matmul is. Its key is the variable that holds the call."""

    result: relax.Var
    """The call's own variable, or that of the add of its bias."""


class Lifted:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: facts.Graph = {}
        self.norms: dict[facts.Key, NormSite] = {}
        self.linears: dict[facts.Key, LinearSite] = {}
        self._results: dict[relax.Var, relax.Var] = {}
        for var in graph.values:
            if call := graph.call(var, "batch_norm"):
                self._norm(var, call)

    def _past_aliases(self, var: relax.Var) -> relax.Var:
        """The last name that `var` has before more than one operator can read it."""
        while isinstance(self.graph.values.get(user := self.graph.only_user(var)), relax.Var):
            var = user
        return var

    def _origin(self, expr: relax.Expr) -> relax.Expr:
        while isinstance(alias := self.graph.values.get(expr), relax.Var):
            expr = alias
        return expr

    def _users(self, var: relax.Var) -> int:
        return len(self.graph.users[self._past_aliases(var)])

    def _norm(self, var: relax.Var, call: Call) -> None:
        graph, data, name = self.graph, call.args[0], str(var.name)
        readers = [graph.values.get(user) for user in graph.users[var]]
        firsts = [
            user
            for user, value in zip(graph.users[var], readers, strict=True)
            if not isinstance(value, relax.TupleGetItem) or value.index == 0
        ]
        unpacked = len(firsts) == 1 and isinstance(graph.values.get(firsts[0]), relax.TupleGetItem)
        result = firsts[0] if unpacked else None
        # Importers cast float16 data up to the dtype of the statistics, and the result back.
        if result is not None and (up := graph.call(data, "astype")) and self._users(data) == 1:
            narrow, down = dtype(up.args[0]), graph.only_user(result)
            is_undone = graph.call(down, "astype") and dtype(down) == narrow
            if is_undone and (narrow, dtype(data)) in _WIDENINGS:
                data, result = up.args[0], down
        if data.ty.ndim < 0:
            raise Error(f"BatchNorm {name!r} has an input of unknown rank")
        source = self._source(self._origin(data))
        self.nodes[var] = facts.BatchNorm(
            name,
            "BatchNorm",
            users=2 if result is None else self._users(result),
            source=source,
            axis=int(call.attrs.axis) % data.ty.ndim,
            statistics=self._statistics(call),
            training=bool(call.attrs.training),
        )
        self.norms[var] = NormSite(data, result)
        if result is not None:
            self._results[result] = var

    def _statistics(self, call: Call) -> Statistics | None:
        gamma, beta, mean, variance = (self.graph.constant(arg) for arg in call.args[1:])
        if mean is None or variance is None:
            return None
        gamma = gamma if call.attrs.scale else np.ones_like(mean)
        beta = beta if call.attrs.center else np.zeros_like(mean)
        if gamma is None or beta is None:
            return None
        g, b, m, v = (part.astype(np.float64) for part in (gamma, beta, mean, variance))
        return Statistics(g, b, m, v, float(call.attrs.epsilon))

    def _source(self, expr: relax.Expr) -> facts.Key:
        """The key of the node that makes `expr`, which is lifted if it has not been."""
        if expr in self._results:
            return self._results[expr]
        if (key := self._linear(expr)) is not None:
            return key
        if not isinstance(expr, relax.Var):
            self.nodes[expr] = facts.Node("", "a constant", 1)
        else:
            value = self.graph.values.get(expr)
            kind = "input" if value is None else operator(value) or "value"
            self.nodes[expr] = facts.Node(str(expr.name), kind, self._users(expr))
        return expr

    def _linear(self, result: relax.Expr) -> relax.Var | None:
        graph, var, bias = self.graph, result, None
        if add := graph.call(result, "add"):
            left, right = add.args
            var, other = (left, right) if graph.constant(left) is None else (right, left)
            var, bias = self._origin(var), graph.constant(other)
            if bias is None:
                return None
        call = graph.call(var, *CONVS, *TRANSPOSED_CONVS, "matmul")
        if call is None or var.ty.ndim != result.ty.ndim or "float" not in dtype(call.args[1]):
            return None
        if call.name == "matmul":
            if call.args[1].ty.ndim != 2:
                return None
            axis, out_axis, in_axis, groups = var.ty.ndim - 1, 1, 0, 1
        else:
            layouts = str(call.attrs.out_layout), str(call.attrs.kernel_layout)
            if not "".join(layouts).isupper() or not "".join(layouts).isalpha():
                return None
            axis, out_axis, in_axis = layouts[0].index("C"), *map(layouts[1].index, "OI")
            groups = int(call.attrs.groups) if call.name in TRANSPOSED_CONVS else 1
        weights = None
        if (kernel := graph.constant(call.args[1])) is not None:
            channels = kernel.shape[out_axis] * groups
            if (bias := _per_channel(bias, var.ty.ndim - axis, channels)) is None:
                return None
            bias = bias.astype(dtype(result))
            weights = Weights(
                kernel, bias, output_channels(kernel.shape, out_axis, in_axis, groups)
            )
        users = max(self._users(var), self._users(result))
        self.nodes[var] = facts.Linear(str(var.name), call.name, users, axis, weights)
        self.linears[var] = LinearSite(result)
        return var


def _per_channel(bias: np.ndarray | None, from_end: int, channels: int) -> np.ndarray | None:
    """`bias` as a vector, if it varies along the axis `-from_end` alone."""
    if bias is None:
        return np.zeros(channels)
    if bias.size == 1 or (bias.ndim >= from_end and bias.size == bias.shape[-from_end] == channels):
        return np.broadcast_to(bias.ravel(), channels)
    return None
