"""Normalizations. Each takes a variance around the mean, never as a difference of squares."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax

from ....fold.affine import along
from ....relax.constants import to_relax
from ....relax.values import cast, dtype
from ...node import Node, Value, is_same
from ...spec import GROUP_NORM_BY_CHANNEL, epsilon_of, is_training

op = relax.op


def _channel_vectors(node: Node, names: tuple[str, ...], least_rank: int) -> list[relax.Expr]:
    """All the inputs. Each after the first must have one value per channel."""
    if len(sizes := node.shape(0)) < least_rank:
        raise node.error(f"needs an input of rank {least_rank} or more, not {len(sizes)}")
    for i, name in enumerate(names, 1):
        if node.shape(i) != sizes[1:2]:
            raise node.error(f"has {sizes[1]} channels, but a {name} of shape {node.shape(i)}")
    return [node.input(i) for i in range(len(names) + 1)]


def batch_norm(node: Node) -> list[Value]:
    args = _channel_vectors(node, ("scale", "bias", "mean", "variance"), least_rank=2)
    outputs = len(node.source.outputs)
    dtypes = {dtype(arg) for arg in args}
    wide = dtypes.pop() if len(dtypes) == 1 else "float64" if "float64" in dtypes else "float32"
    results = node.emit(
        op.nn.batch_norm(
            *(cast(arg, dtype(arg), wide) for arg in args),
            axis=1,
            epsilon=epsilon_of(node.source),
            # ONNX weighs the old statistics by it, and Relax the new.
            momentum=1 - node.attribute("momentum", 0.9),
            training=is_training(node.source, node.opset),
        )
    )
    originals = [args[0], *args[3:]][:outputs]
    return [
        cast(relax.TupleGetItem(results, i), wide, dtype(original))
        for i, original in enumerate(originals)
    ]


def _epsilon(node: Node) -> float:
    if not (epsilon := epsilon_of(node.source)) >= 0:
        raise node.error(f"has the epsilon {epsilon:g}")
    return epsilon


def instance_norm(node: Node) -> relax.Expr:
    args = _channel_vectors(node, ("scale", "bias"), least_rank=3)
    if node.dtype(0) == "bfloat16":  # The kernel cannot read bfloat16.
        args = [*map(node.widened, range(3))]
    return node.narrowed(op.nn.instance_norm(*args, 1, [*range(2, node.rank(0))], _epsilon(node)))


def _moments(node: Node, x: relax.Expr, axes: Sequence[int]) -> tuple[relax.Expr, ...]:
    """`x` less its mean, the mean and the variance."""
    mean = node.let(op.mean(x, axes, keepdims=True))
    centred = node.let(x - mean)
    return centred, mean, op.mean(centred * centred, axes, keepdims=True)


def _trailing_axes(node: Node) -> list[int]:
    """The axes that a layer norm reduces. Fixes their sizes from the shape of its scale."""
    sizes = zip(range(-1, -node.rank(0) - 1, -1), node.dims(1)[::-1], strict=False)
    node.settle({axis: n for axis, n in sizes if not is_same(n, 1)})
    return [*range(node.axis(node.attribute("axis", -1)), node.rank(0))]


def _is_all(node: Node, i: int, value: int) -> bool:
    """A scale that has been folded into the next layer is all ones, and such a bias all zeros."""
    return isinstance(given := node.values[i], np.ndarray) and bool((given == value).all())


def _has_effect(node: Node, i: int, neutral: int) -> bool:
    """Whether a layer norm needs input `i`. One of the wrong shape is kept, to be refused."""
    if not node.has(i):
        return False
    sizes = zip(node.dims(i)[::-1], node.dims(0)[::-1], strict=False)
    fits = node.rank(i) <= node.rank(0) and all(is_same(n, 1) or is_same(n, m) for n, m in sizes)
    return not (fits and _is_all(node, i, neutral))


def layer_norm(node: Node) -> list[Value]:
    axes = _trailing_axes(node)
    centred, mean, variance = _moments(node, node.widened(), axes)
    inverse = node.let(op.rsqrt(variance + node.number(epsilon_of(node.source))))
    y = centred * inverse
    y = y * node.widened(1) if _has_effect(node, 1, 1) else y
    y = y + node.widened(2) if _has_effect(node, 2, 0) else y
    stashed = node.dtype_attribute("stash_type", "float32")
    return [node.narrowed(y), *(cast(value, node.wide, stashed) for value in (mean, inverse))]


def rms_norm(node: Node) -> relax.Expr:
    axes, x = _trailing_axes(node), node.widened()
    square = op.mean(x * x, axes, keepdims=True)
    y = x * op.rsqrt(square + node.number(epsilon_of(node.source)))
    return node.narrowed(y * node.widened(1) if _has_effect(node, 1, 1) else y, node.dtype(1))


def group_norm(node: Node) -> relax.Expr:
    groups, rank = node.attribute("num_groups", 0), node.rank(0)
    if rank > 1 and node.rank(1) == 1 and node.opset >= GROUP_NORM_BY_CHANNEL:
        node.settle({1: node.dims(1)[0]})
    if rank < 2 or not isinstance(channels := node.dims(0)[1], int):
        raise node.error("needs an input of rank 2 or more, with a fixed number of channels")
    count = channels if node.opset >= GROUP_NORM_BY_CHANNEL else groups
    if groups < 1 or channels % groups or {node.shape(1), node.shape(2)} != {(count,)}:
        raise node.error(f"needs groups that divide {channels}, and {count} scales and biases")
    scale, bias = (node.let(op.repeat(node.widened(i), channels // count, 0)) for i in (1, 2))
    if rank > 2 and node.is_static(0):
        # The kernel reads float16 itself.
        x = node.input(0) if node.dtype(0) == "float16" else node.widened()
        ones = np.ones(groups, dtype(x))
        grouped = op.reshape(x, [node.dims(0)[0], groups, -1])
        y = op.nn.instance_norm(grouped, to_relax(ones), to_relax(0 * ones), 1, [2], _epsilon(node))
        y = cast(op.reshape(node.emit(y), node.dims(0)), dtype(x), node.wide)
    else:
        images, _, *spatial = node.dims(0)
        grouped = node.let(
            op.reshape(node.widened(), [images, groups, channels // groups, *spatial])
        )
        centred, _, variance = _moments(node, grouped, [*range(2, rank + 1)])
        y = op.reshape(centred * op.rsqrt(variance + node.number(_epsilon(node))), node.dims(0))
    y = y if _is_all(node, 1, 1) else y * op.reshape(scale, along(1, rank))
    return node.narrowed(y if _is_all(node, 2, 0) else y + op.reshape(bias, along(1, rank)))


def mean_variance_norm(node: Node) -> relax.Expr:
    axes = node.axes(node.attribute("axes", (0, 2, 3)) or range(node.rank(0)))
    # The mean of a flat input may be off by a rounding, which the division would make 1.
    centred, _, _ = _moments(node, node.widened(), axes)
    centred, _, variance = _moments(node, centred, axes)
    deviation = op.sqrt(variance) + node.number(node.attribute("epsilon", 1e-9))
    return node.narrowed(centred / deviation)


def local_response_norm(node: Node) -> relax.Expr:
    """The window over the channels is a pool along the middle axis of `[N, 1, C, spatial]`."""
    sizes, size = node.shape(0), node.attribute("size")
    if len(sizes) < 3 or size < 1:
        raise node.error(f"needs an input of rank 3 or more and a size above 0, not {size}")
    x = node.widened()
    squares = op.reshape(x * x, [sizes[0], 1, sizes[1], math.prod(sizes[2:])])
    before, after = (min(n, sizes[1] - 1) for n in ((size - 1) // 2, size // 2))
    window = before + 1 + after
    mean = op.nn.avg_pool2d(squares, (window, 1), 1, (before, 0, after, 0), count_include_pad=True)
    alpha = node.number(node.attribute("alpha", 1e-4) * window / size)
    base = op.reshape(mean, sizes) * alpha + node.number(node.attribute("bias", 1))
    if (beta := node.attribute("beta", 0.75)) == 0.75:  # The usual beta, and a sqrt vectorises.
        root = node.let(op.sqrt(base))
        return node.narrowed(x / (root * op.sqrt(root)))
    return node.narrowed(x / op.power(base, node.number(beta)))


def lp_norm(node: Node) -> relax.Expr:
    x, axis = node.widened(), node.axis(node.attribute("axis", -1))
    if (p := node.attribute("p", 2)) not in (1, 2):
        raise node.error(f"needs p to be 1 or 2, not {p}")
    total = op.sum(op.abs(x) if p == 1 else x * x, axis, keepdims=True)
    norm = node.let(total if p == 1 else op.sqrt(total))
    return node.narrowed(x / op.where(op.equal(norm, node.number(0)), node.number(1), norm))
