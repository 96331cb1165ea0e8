"""Channel shuffles, and concats and splits that cut through a block of channels.

Such operators only say where each channel comes from. That is followed through any number of them,
and channels are moved once: when a kernel is to read them. The half of a ShuffleNet's channels that
bypasses a unit is therefore not copied at all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..kernels.specs import FLOATS, Conv, InstanceNorm, Pool, Remap, Shuffle, View
from . import anchors
from .graph import Anchor, Movement, Node, read_by_kernels

_MOST_BLOCKS = 128
"""Each has code of its own."""

Channels = list[tuple[Node, int]]
"""For each channel of an image, the image and the channel that it is a copy of."""


def _view(node: Node) -> View | None:
    op = node.op.view if isinstance(node.op, Movement) else node.op
    return op if isinstance(op, View) else None


def _picked(node: Node, images: dict[Node, Channels]) -> Channels | None:
    """If `node` is a view of one of the `images` that leaves each pixel where it is."""
    shape, base = node.array.shape, node
    view: View | None = View.of(shape)
    while view and (step := _view(base)) and base not in images:
        view, base = step.then(view), base.inputs[0]
    have = base.array.shape
    if not view or base not in images or (have[:1], have[2:]) != (shape[:1], shape[2:]):
        return None
    pixels, others = math.prod(shape[2:]), (0, *range(2, len(shape)))
    starts = np.broadcast_to(view.at([0, np.arange(shape[1]), *[0] * len(shape[2:])]), shape[1:2])
    is_in_place = view.grouped(others).axes == View.of(have).grouped(others).axes
    if not is_in_place or (starts % pixels).any() or starts.max() >= math.prod(have[1:]):
        return None
    return [images[base][channel] for channel in starts // pixels]


def _moved(node: Node, images: dict[Node, Channels]) -> Channels | None:
    if not isinstance(op := node.op, Movement) or op.joins != 1:
        return _picked(node, images)
    is_known = all(x in images for x in op.inputs)
    return [channel for x in op.inputs for channel in images[x]] if is_known else None


def _is_image(node: Node, images: dict[Node, Channels]) -> bool:
    """Whether it is likely to be stored in blocks: a convolution's result, or what follows one."""
    op = node.op.spec if isinstance(node.op, Anchor) else node.op
    follows = any(x in images and len(x.array.shape) == len(node.array.shape) for x in node.inputs)
    keeps_layout = isinstance(op, tuple | InstanceNorm | Movement | Pool | Remap | Shuffle)
    return isinstance(op, Conv) or (follows and keeps_layout)


def _keeps_blocks(channels: Channels, block: int) -> bool:
    return all(
        x is channels[i - i % block][0] and channel == channels[i - i % block][1] + i % block
        for i, (x, channel) in enumerate(channels)
    ) and not any(channel % block for _, channel in channels[::block])


def claim_shuffles(nodes: Sequence[Node], block_of: Callable[[str], int]) -> None:
    read = read_by_kernels(nodes, lambda node: isinstance(node.op, tuple | Remap))
    images: dict[Node, Channels] = {}
    for node in (x for x in nodes if x.array.dtype in FLOATS and len(x.array.shape) > 2):
        block, size = block_of(node.array.dtype), node.array.shape[1]
        channels = _moved(node, images)
        is_taken = node in read and block <= size <= _MOST_BLOCKS * block
        if channels and is_taken and not _keeps_blocks(channels, block):
            node.inputs = [*dict.fromkeys(x for x, _ in channels)]
            numbers = [(node.inputs.index(x), channel) for x, channel in channels]
            node.op, channels = anchors.shuffle([x.array for x in node.inputs], numbers), None
        if channels or _is_image(node, images):
            images[node] = channels or [(node, i) for i in range(size)]
