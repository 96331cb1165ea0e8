"""The dataflow patterns that fold and lower BatchNorms. The arithmetic is that of `fold/`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import or_
from typing import Any

from tvm import relay
from tvm.relay import dataflow_pattern as dp

from ..fold.affine import Affine
from ..fold.plan import Planner
from ..fold.weights import Weights
from . import fold_results
from .graph import Expr, Graph, operator
from .lift import CONVS, DENSES, Lifted


def any_of(names: Iterable[str]) -> dp.DFPattern:
    return reduce(or_, map(dp.is_op, names))


def with_or_without_bias(layer: dp.DFPattern, added: dp.DFPattern) -> dp.DFPattern:
    """A bias comes by `nn.bias_add`, or as `added` on either side of an `add`."""
    return dp.is_op("nn.bias_add")(layer, dp.wildcard()) | (layer + added) | layer


def batch_norm_of(x: dp.DFPattern) -> dp.DFPattern:
    """The call, whose result is a tuple."""
    return dp.is_op("nn.batch_norm")(x, *(dp.wildcard() for _ in range(4)))


class FoldIntoLayer(dp.DFPatternCallback):
    """`batch_norm(layer(x, w) + b)` becomes `layer(x, s * w) + (s * b + t)`.

    The layer is a convolution, a transposed one or a dense layer. Where the planner declines, the
    match stays as it is, and the planner later tries other moves and gives the reasons.
    """

    def __init__(self, lifted: Lifted, planner: Planner) -> None:
        super().__init__(rewrite_once=True)
        self.x = dp.wildcard()
        layer = any_of(f"nn.{kind}" for kind in (*CONVS, *DENSES))(self.x, dp.wildcard())
        # Importers reshape and transpose constants, so `is_constant` would miss many.
        norm = batch_norm_of(with_or_without_bias(layer, dp.wildcard()))
        self.pattern = dp.is_tuple_get_item(norm, 0)
        self._lifted, self._planner = lifted, planner
        self.folds: dict[relay.Call, tuple[Expr, Weights]] = {}
        """For each layer, the root of its match and the weights that it was given."""
        self.replaced: dict[Expr, tuple[Expr, Expr]] = {}
        """For each such root, the layer's input before and after the rewrite."""

    def callback(self, pre: Expr, post: Expr, node_map: Any) -> Expr:
        lifted, graph, norm = self._lifted, self._lifted.graph, pre.tuple_value
        if graph.is_fixed(norm) or graph.only_user(norm) != pre:
            return post
        layer = norm.args[0]
        if operator(layer) in ("add", "bias_add"):
            layer = layer.args[int(graph.is_fixed(layer.args[0]))]
        is_layer = operator(layer) in (*CONVS, *DENSES)
        weights = is_layer and self._planner.fold_into(lifted.node(layer), lifted.node(norm))
        if not weights:
            return post
        (x,) = node_map[self.x]
        self.folds[layer], self.replaced[pre] = (pre, weights), (layer.args[0], x)
        return fold_results.layer(layer, weights, lambda _: x)


class LowerToScaleShift(dp.DFPatternCallback):
    """`batch_norm(x)` becomes `s * x + t`."""

    def __init__(self, graph: Graph, lowered: Mapping[Expr, tuple[Expr, Affine | None]]) -> None:
        """`lowered` gives each BatchNorm to lower its call in `graph`, and its `s` and `t`."""
        super().__init__(rewrite_once=True)
        self.pattern = batch_norm_of(dp.wildcard())
        self._graph, self._lowered = graph, lowered

    def callback(self, pre: Expr, post: Expr, node_map: Any) -> Expr:
        if pre not in self._lowered:
            return post
        call, affine = self._lowered[pre]
        args = dict(zip(call.args, post.args, strict=True))
        return fold_results.scale_shift(self._graph, call, affine, args.__getitem__)


class ItemOfTuple(dp.DFPatternCallback):
    """`(a, b, c)[0]` becomes `a`. A BatchNorm that is gone leaves a tuple in its place."""

    def __init__(self) -> None:
        super().__init__(rewrite_once=True)
        self.pattern = dp.is_tuple_get_item(dp.wildcard())

    def callback(self, pre: Expr, post: Expr, node_map: Any) -> Expr:
        whole = post.tuple_value
        return whole.fields[post.index] if isinstance(whole, relay.Tuple) else post
