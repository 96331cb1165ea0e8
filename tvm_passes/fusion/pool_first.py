"""`average_pool(conv(x) + bias) = conv(average_pool(x)) + bias`, if the convolution is 1x1.

Both are linear, and one mixes only channels and the other only pixels. A DenseNet's transitions
have the pool last. With it first, their convolutions have a quarter of the pixels.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..kernels.specs import Conv, Pool, Source
from .graph import Anchor, Node, operands


def _averages(node: Node) -> Pool | None:
    """If the pool leaves a constant as it is, and at most half of the pixels."""
    spec = node.op.spec if isinstance(node.op, Anchor) else None
    if not isinstance(spec, Pool) or spec.kind != "average":
        return None
    counts_zeros = spec.count_pads and any(axis.before or axis.after for axis in spec.axes)
    shrinks = 2 * math.prod(spec.shape) <= math.prod(spec.source.shape)
    return spec if shrinks and not counts_zeros and all(a.always_meets for a in spec.axes) else None


def _is_bias(x: Node | float, spatial: int) -> bool:
    """Whether it is the same at each pixel. `spatial` counts the axes that those have."""
    return isinstance(x, Node) and math.prod(x.array.shape[-spatial:]) == 1


def _is_pointwise(spec: object) -> bool:
    if not isinstance(spec, Conv) or spec.quantized or spec.source.remaps:
        return False
    window = spec.window
    is_unpadded = not any((*window.before, *window.after))
    return (
        window.taps == 1 == max(window.strides) and is_unpadded and spec.source.dtype != "float16"
    )


def with_pool_first(node: Node, users: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """The nodes that compute `node`, which is the last of them and may have been changed."""
    if not (pool := _averages(node)):
        return [node]
    (biased,) = node.inputs
    conv, bias = operands(biased, "add") or (biased, None)
    if not isinstance(conv, Node) or not isinstance(layer := conv.op, Anchor):
        return [node]
    are_private = all(not x.escapes and len(users[x]) == 1 for x in (conv, biased))
    is_alike = conv.array.shape == biased.array.shape
    if not (are_private and is_alike and _is_pointwise(layer.spec)):
        return [node]
    if bias is not None and not _is_bias(bias, len(pool.axes)):
        return [node]
    assert isinstance(layer.spec, Conv)
    (x, *weights), pixels = conv.inputs, pool.shape[2:]
    pool = replace(pool, source=Source.of(x.array))
    pooled = Node(None, x.array.like(pool.shape, x.array.dtype), [x], Anchor(pool), absorbed=[node])
    window = replace(layer.spec.window, output=pixels)
    layer = replace(layer, spec=replace(layer.spec, source=Source.of(pooled.array), window=window))
    if bias is None:
        node.op, node.inputs, node.absorbed = layer, [pooled, *weights], [conv]
        return [pooled, node]
    product = Node(None, node.array, [pooled, *weights], layer, absorbed=[conv, biased])
    node.op, node.inputs = ("add", product, bias), [product, bias]
    return [pooled, product, node]
