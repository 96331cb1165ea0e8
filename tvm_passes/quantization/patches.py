"""What a layer's weights are multiplied by: the means and covariances of its input's patches."""

from __future__ import annotations

import math

import numpy as np

from ..kernels.specs.attributes import Attributes
from ..onnx.spec import described
from .layers import Layer
from .ranges import Encoding
from .saturation import limits_of

_MOST_COLUMNS = 1152
"""Covariances are kept within blocks of about this many terms, which bounds their memory."""
_AT_ONCE = 256
"""Patches. With fewer, adding their products to the totals takes longer than making them."""


class Patches:
    """In steps of the input. A patch is the values that one output element is summed from."""

    def __init__(self, layer: Layer, encoding: Encoding) -> None:
        self.layer, self.encoding = layer, encoding
        groups, _, channels, taps = layer.weights.shape
        terms = channels * taps
        unit = max(2 * limits_of(layer).distance, 1)  # A pair of weights stays in one block.
        size = unit * math.ceil(terms / math.ceil(terms / _MOST_COLUMNS) / unit)
        self.blocks = [slice(i, min(i + size, terms)) for i in range(0, terms, size)]
        self.count = 0
        self._real, self._rounded = np.zeros((2, groups, terms))
        self._origin: np.ndarray | None = None
        """Near the mean. It is taken off first, so that float32 is enough for the products."""
        self._waiting: list[np.ndarray] = []
        self._products = [
            np.zeros((groups, b.stop - b.start, b.stop - b.start), np.float32) for b in self.blocks
        ]

    def add(self, x: np.ndarray, most: int, rng: np.random.Generator) -> None:
        """Takes up to `most` of the patches of `x`."""
        if not x.size:
            return
        real = _patches(self.layer, x, most, rng)
        shape = *self._real.shape, real.shape[-1]
        rounded = self.encoding.counts(real).reshape(shape)
        self.count += shape[-1]
        self._real += (real.sum(2, np.float64) / self.encoding.steps[:, None]).reshape(shape[:2])
        self._rounded += rounded.sum(2, np.float64)
        if self._origin is None:
            self._origin = np.rint(rounded.mean(2, keepdims=True))
        self._waiting.append(rounded - self._origin)
        if sum(each.shape[2] for each in self._waiting) >= _AT_ONCE:
            self._multiply()

    def _multiply(self) -> None:
        if self._waiting:
            patches, self._waiting = np.concatenate(self._waiting, 2), []
            for block, products in zip(self.blocks, self._products, strict=True):
                products += patches[:, block] @ patches[:, block].mT

    @property
    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each term, before the input is rounded and after."""
        return self._real / self.count, self._rounded / self.count

    def covariance(self, i: int) -> np.ndarray:
        """`[groups, terms, terms]` for block `i`, of the rounded input."""
        assert self._origin is not None
        self._multiply()
        mean = (self._rounded[..., None] / self.count - self._origin)[:, self.blocks[i]]
        return self._products[i] / np.float64(self.count) - mean * mean.mT


def _patches(layer: Layer, x: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """`[channels, taps, patches]`"""

    def chosen(count: int) -> np.ndarray:
        return np.sort(rng.choice(count, min(count, most), replace=False))

    if not layer.kernel:
        rows = x.reshape(-1, x.shape[-1])
        return rows[chosen(len(rows))].T[:, None]
    sources = _sources(layer, x.shape[2:])
    sizes = len(x), *(len(each) for each in sources)
    image, *position = np.unravel_index(chosen(math.prod(sizes)), sizes)
    index, is_inside = image[None], np.ones((1, len(image)), bool)
    for source, at, size in zip(sources, position, x.shape[2:], strict=True):
        read = source[at].T
        index = (index[:, None] * size + read).reshape(-1, len(image))
        is_inside = (is_inside[:, None] & (read >= 0) & (read < size)).reshape(index.shape)
    planes = x.swapaxes(0, 1).reshape(x.shape[1], -1)
    return planes.take(index, 1, mode="clip") * is_inside


def _sources(layer: Layer, spatial: tuple[int, ...]) -> list[np.ndarray]:
    """For each axis, `[outputs, taps]`: where a tap reads. Outside the input it reads 0."""
    node, rank = layer.node, len(spatial)
    a = Attributes(
        described(node), lambda k: node.attributes[k].value if k in node.attributes else None
    )
    if node.op_type == "Conv":
        w = a.window(spatial, layer.kernel)
        axes = zip(w.output, w.kernel, w.strides, w.dilations, w.before, strict=True)
        return [np.arange(n)[:, None] * s + np.arange(k) * d - pad for n, k, s, d, pad in axes]
    # How a transposed convolution is cropped matters only at its border, so take the middle.
    strides, dilations = (a.sizes(name, rank, 1) for name in ("strides", "dilations"))
    sources = []
    for n, k, s, d in zip(spatial, layer.kernel, strides, dilations, strict=True):
        spread = np.arange(n * s)[:, None] + max((k - 1) * d + 1 - s, 0) // 2 - np.arange(k) * d
        sources.append(np.where(spread % s, -1, spread // s))
    return sources
