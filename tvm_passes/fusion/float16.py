"""What `precision="float16"` makes of convolutions and dense layers.

Each output channel's weights are divided by a power of two, which is exact, and then rounded. The
epilogue multiplies by it again, in float32. So no weight is too large or too small for float16.

Where the sums are made in float16 too, that power is so large that the magnitudes of any
`FLOAT16_TERMS` weights add up to less than 1. A partial sum is then smaller than the largest input,
and only an input can overflow.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from ..kernels.specs import Conv, Dense, NumberTypes, Pool
from ..kernels.specs.conv import needs_direct_sums
from ..kernels.specs.number_types import FLOAT16_TERMS
from .graph import Anchor, Node, users_of
from .groups import Fusion

_FORMULA_WEIGHTS = 1024
"""The most weights of a layer that is taken for a formula."""
_LEAST_TERMS = 32
"""In a shorter sum, converting the input and the result takes back much of what float16 gains."""
_ROUNDING = (1 + 2**-11) ** (FLOAT16_TERMS + 8)
"""How much a partial sum can grow by the rounding of its weights, its inputs and each addition."""


def narrowed_if_exact(weights: Node) -> Node:
    """Weights as float16 if that rounds none, as when a model stores them so and casts."""
    values = weights.constant
    if values is None or values.dtype != np.float32 or values.size <= _FORMULA_WEIGHTS:
        return weights
    with np.errstate(over="ignore"):
        # Other weights show themselves in the first few.
        parts = values.flat[:_FORMULA_WEIGHTS], values
        is_exact = all((part.astype(np.float16) == part).all() for part in parts)
    return replace(weights, constant=values.astype(np.float16)) if is_exact else weights


def allow_float16(fusions: Sequence[Fusion], sums: str) -> None:
    """Change the layers that can take it. `sums` is the dtype in which the device adds up products
    of float16, and is empty if it makes none."""
    for fusion in fusions:
        if not fusion.anchor:
            continue
        node, layer = fusion.anchor
        if _is_rounded(layer):
            is_too_rough = sums == "float16" and _is_bottleneck(fusion)
            node.op = layer = _in_float16(layer, "" if is_too_rough else sums)
        elif (
            sums == "float32" and isinstance(spec := layer.spec, Dense) and _is_product(layer, spec)
        ):
            types = replace(spec.types, multiplied=("float16", "float16"))
            node.op = layer = replace(layer, spec=replace(spec, types=types))
        fusion.anchor = node, layer


def _is_product(layer: Anchor, spec: Dense) -> bool:
    """Of two tensors that the model computes, as in attention. A short one may be geometry, such
    as points times a matrix."""
    is_computed = isinstance(layer.weights, Node) and layer.weights.constant is None
    return is_computed and spec.types.summed == "float32" and spec.depth >= _LEAST_TERMS


def _is_rounded(layer: Anchor) -> bool:
    """A depthwise layer has few weights, whose rounding costs much, and spends its time on loads.
    A few weights that were not trained are a formula, as when a detector decodes its boxes."""
    spec, weights = layer.spec, layer.weights
    if not isinstance(weights, np.ndarray) or weights.dtype not in (np.float16, np.float32):
        return False
    if (isinstance(spec, Conv) and spec.groups > spec.depth == 1) or not np.isfinite(weights).all():
        return False
    return weights.size > _FORMULA_WEIGHTS or not needs_direct_sums(weights)


def _is_bottleneck(fusion: Fusion) -> bool:
    """Whether a 1x1 convolution narrows its input, with no activation or shortcut after it.

    All that the network knows passes through such a layer, and its bias cancels most of each sum.
    A few of them make most of a trained MobileNetV2's error in float16.
    """
    spec, members = fusion.spec, set(fusion.members())
    if not isinstance(spec, Conv) or spec.window.taps > 1 or spec.channels >= spec.depth:
        return False
    are_sums = all(isinstance(x.op, tuple) and x.op[0] in ("add", "cast") for x in fusion.epilogue)
    others = (x for node in fusion.epilogue for x in node.inputs if x not in members)
    return are_sums and all(x.constant is not None for x in others)


def _in_float16(layer: Anchor, sums: str) -> Anchor:
    """`layer` with float16 weights and, if it has a dtype for their `sums`, such products too."""
    spec, weights = layer.spec, layer.weights
    assert isinstance(spec, Conv | Dense)
    assert isinstance(weights, np.ndarray)
    is_dense = isinstance(spec, Dense)
    rows = weights.T if is_dense else weights.reshape(len(weights), -1)
    types = replace(spec.types, stored_weights="float16")
    is_too_short = sums == "float16" and rows.shape[1] < _LEAST_TERMS
    if sums and types.summed == "float32" and not is_too_short:
        types = NumberTypes(("float16", "float16"), sums, "float16")
    terms = FLOAT16_TERMS if types.summed == "float16" else 1
    if weights.dtype == np.float16 and terms == 1:
        return replace(layer, spec=replace(spec, types=types))
    scale = _scale(rows := rows.astype(np.float32), terms)
    rows = (rows / scale[:, None]).astype(np.float16)
    return replace(
        layer,
        spec=replace(spec, types=types),
        weights=rows.T if is_dense else rows.reshape(weights.shape),
        scale=scale if is_dense else scale.reshape(-1, *[1] * (weights.ndim - 2)),
    )


def _scale(rows: np.ndarray, terms: int) -> np.ndarray:
    """For each row, the power of two just above the sum of its `terms` largest magnitudes."""
    first = max(rows.shape[1] - terms, 0)
    largest = np.partition(np.abs(rows), first, axis=1)[:, first:].sum(1, np.float64)
    limits = np.finfo(np.float32)
    exponents = np.clip(np.frexp(largest * _ROUNDING)[1], limits.minexp, limits.maxexp - 1)
    return np.ldexp(np.float32(1), exponents)


def stored_as_float16(nodes: Sequence[Node], fusions: Sequence[Fusion], sums: str) -> set[Node]:
    """The float32 results of anchors that are stored rounded.

    On a CPU, they are those that every reader would round. Tensor cores, whose `sums` are float32,
    wait mostly for memory. So there a reader may also be a shortcut's add, or a depthwise layer or
    a pool whose own result is stored rounded. A norm's input is not: it may vary little about a
    large mean.
    """
    users, rounded, has_tensor_cores = users_of(nodes), set[Node](), sums == "float32"
    results = {f.result: f for f in fusions if f.anchor}
    accepted: dict[Node, list[Node]] = defaultdict(list)
    """For a tensor, the operators that may read it rounded."""
    for node in reversed(nodes):
        if not (f := results.get(node)) or not f.anchor:
            continue
        is_private = users[node] and not node.escapes and node.array.dtype == "float32"
        if is_private and set(users[node]) <= set(accepted[node]):
            rounded.add(node)
        spec, (anchor, layer) = f.spec, f.anchor
        is_layer = isinstance(spec, Conv) or (has_tensor_cores and isinstance(spec, Dense))
        rounds = is_layer and cast(Conv, spec).types.input == "float16"
        passes_on = has_tensor_cores and node in rounded
        is_window = rounds or (passes_on and isinstance(spec, Conv | Pool))
        if is_window and not f.prologue and not isinstance(layer.weights, Node):
            accepted[f.source].append([anchor, *f.remaps][-1])
        if passes_on or (has_tensor_cores and rounds):
            for member in f.epilogue:
                for x in member.inputs:
                    accepted[x] += [member] * (x.array.shape == node.array.shape)
    return rounded
