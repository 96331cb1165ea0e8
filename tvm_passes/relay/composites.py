"""Our fusions as a table for `MergeComposite`, so that another code generator can claim them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import tvm
from tvm import relay
from tvm.relay import dataflow_pattern as dp

from ..errors import Error
from ..fold.plan import Options
from .batch_norm import rewrite_batch_norms
from .claim import layers
from .claim.layouts import is_static
from .graph import Expr, operator, sizes
from .lift import CONVS, DENSES, POOLS
from .rewrites import any_of, batch_norm_of, with_or_without_bias

_ACTIVATIONS = ("nn.relu", "nn.leaky_relu", "clip", "sigmoid", "tanh")
_KINDS = {
    "conv": [kind for kind in CONVS if not kind.endswith("transpose")],
    "conv_transpose": [kind for kind in CONVS if kind.endswith("transpose")],
    "dense": list(DENSES),
}


def patterns() -> list[tuple[str, dp.DFPattern, Callable[[Expr], bool]]]:
    """`(name, pattern, check)` for `relay.transform.MergeComposite`, the largest fusions first.

    Each may end in an activation. They match a module before folding and after it.
    """
    conv, other = _layer("conv"), dp.wildcard()
    conv = _normed(conv) | conv
    steps = dp.wildcard() * dp.is_constant() + dp.is_constant()
    norm = dp.is_op("nn.instance_norm")(dp.wildcard(), dp.wildcard(), dp.wildcard())
    table: list[tuple[str, dp.DFPattern, Callable[[Expr], bool]]] = [
        # If both sides of an add are convolutions, TVM takes the side that the pattern names.
        ("conv_add", conv + other, partial(_has_residual, conv, 0)),
        ("add_conv", other + conv, partial(_has_residual, conv, 1)),
        *((f"{kind}_batch_norm", _normed(_layer(kind)), _is_exact_layer) for kind in _KINDS),
        *((kind, _layer(kind), _is_exact_layer) for kind in _KINDS),
        ("scale_shift", _normed(dp.wildcard()) | steps, _is_in_floats),
        ("instance_norm", norm, _is_in_floats),
        ("pool", any_of(f"nn.{kind}" for kind in POOLS)(dp.wildcard()), _is_in_floats),
    ]
    return [
        (f"tvm_passes.{name}", any_of(_ACTIVATIONS)(body) | body, partial(_checked, check))
        for name, body, check in table
    ]


def _layer(kind: str) -> dp.DFPattern:
    layer = any_of(f"nn.{name}" for name in _KINDS[kind])(dp.wildcard(), dp.wildcard())
    return with_or_without_bias(layer, dp.is_constant())


def _normed(x: dp.DFPattern) -> dp.DFPattern:
    return dp.is_tuple_get_item(batch_norm_of(x), 0)


def _checked(check: Callable[[Expr], bool], root: Expr) -> bool:
    return check(root.args[0] if operator(root) and root.op.name in _ACTIVATIONS else root)


def _typed(expr: Expr) -> Expr:
    """`MergeComposite` does not infer types before its first pattern."""
    relay.transform.InferTypeLocal(expr)
    return expr


def _is_in_floats(body: Expr) -> bool:
    return is_static(_typed(body))


def _chain(body: Expr) -> list[Expr]:
    """From a match's result back to its layer."""
    if isinstance(body, relay.TupleGetItem):
        return [body, *_chain(body.tuple_value)]
    if operator(body) in (*CONVS, *DENSES):
        return [body]
    return [body, *_chain(body.args[isinstance(body.args[0], relay.Constant)])]


def _is_exact_layer(body: Expr) -> bool:
    """Whether we have a kernel for the layer, and its weights can absorb its BatchNorm."""
    *after, layer = _chain(body)
    for expr in (*layer.args, layer):
        _typed(expr)
    if layers.obstacle(layer):
        return False
    if not isinstance(body, relay.TupleGetItem):
        return True
    rank = len(layer.checked_type.shape)
    channels = rank - 1 if layers.is_dense(layer) else layer.attrs.data_layout.index("C")
    # The match by itself, so that the check takes no longer in a larger model.
    alone = relay.ExprMutator()
    alone.memo_map[layer.args[0]] = x = relay.var("x", layer.args[0].checked_type)
    if len(relay.analysis.free_vars(body := alone.visit(body))) > 1:
        return bool(after[1].attrs.axis % rank == channels)
    try:
        _, report = rewrite_batch_norms(
            tvm.IRModule.from_expr(relay.Function([x], body)), Options()
        )
    except Error:
        return False
    return all(record.into for record in report.batch_norms)


def _has_residual(conv: dp.DFPattern, side: int, add: Expr) -> bool:
    """A residual that is computed from the convolution would have it computed twice."""
    side = side if conv.match(add.args[side]) else 1 - side
    body, residual = add.args[side], add.args[1 - side]
    sources: set[Expr] = set()
    relay.analysis.post_order_visit(residual, sources.add)
    shapes = {sizes(_typed(x).checked_type) for x in (body, residual)}
    return len(shapes) == 1 and _chain(body)[-1] not in sources and _is_exact_layer(body)
