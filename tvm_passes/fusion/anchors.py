"""The spec of each operator that has a kernel. Tensors and weights are channels-first."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..kernels.specs import (
    Array,
    Attention,
    Conv,
    Dense,
    Formula,
    GlobalPool,
    InstanceNorm,
    MatMul,
    NumberTypes,
    Quantized,
    Resample,
    RowNorm,
    Shuffle,
    Source,
    View,
    Window,
)
from ..kernels.specs.conv import needs_direct_sums
from ..kernels.specs.source import InsertZeros
from . import frames
from .graph import Anchor, Node, Scores


def _unfused(x: Array) -> tuple[Source, Formula]:
    return Source.of(x), Formula.keeping(x.dtype)


def quantized(layer: Anchor, zero: int, bias: np.ndarray) -> Anchor:
    """`layer`, whose input and constant weights are whole numbers, summed exactly in int32."""
    spec, weights = layer.spec, layer.weights
    assert isinstance(spec, Conv | Dense)
    assert isinstance(weights, np.ndarray)
    dtype, stored = spec.source.dtype, spec.types.stored_weights
    facts = Quantized.of(dtype, zero, weights.T if isinstance(spec, Dense) else weights, bias)
    source = replace(spec.source, remaps=tuple(replace(r, fill=zero) for r in spec.source.remaps))
    types, epilogue = NumberTypes((dtype, stored), "int32", stored), Formula.keeping("int32")
    spec = replace(spec, source=source, epilogue=epilogue, types=types, quantized=facts)
    return replace(layer, spec=spec, bias=bias)


def _narrowest(weights: np.ndarray) -> str:
    return "int8" if weights.min() >= -128 and weights.max() <= 127 else "int16"


def _types(x: Array, weights: np.ndarray | None, terms: int) -> NumberTypes:
    """Weights that are integers or float16 are stored as such."""
    types = NumberTypes.exact(x.dtype, terms)
    if weights is not None and weights.dtype.kind in "iu":
        return replace(types, stored_weights=_narrowest(weights))
    is_half = weights is not None and weights.dtype == np.float16
    return replace(types, stored_weights="float16") if is_half else types


def conv(x: Array, weights: Node, groups: int, window: Window) -> Anchor:
    (source, epilogue), (channels, *filter_shape) = _unfused(x), weights.array.shape
    types = _types(x, values := weights.constant, math.prod(filter_shape))
    spec = Conv(source, channels, groups, window, epilogue, types, values is not None)
    if values is None:
        return Anchor(spec, weights)
    return Anchor(replace(spec, direct_sums=needs_direct_sums(values)), values)


def transposed_conv(x: Array, weights: np.ndarray, groups: int, window: Window) -> Anchor:
    """A convolution, with mirrored weights, of the input with zeros between its elements."""
    (source, epilogue), kernel = _unfused(x), weights.shape[2:]
    w = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    w = np.flip(w.reshape(-1, *w.shape[2:]), tuple(range(2, weights.ndim)))
    ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
    before = tuple(n - 1 - pad for n, pad in zip(window.reach(ones), window.before, strict=True))
    source = source if window.strides == ones else source.then(InsertZeros(window.strides))
    window = Window(kernel, ones, window.dilations, before, zeros, window.output)
    types = _types(x, w, w[0].size)
    spec = Conv(source, len(w), groups, window, epilogue, types, direct_sums=needs_direct_sums(w))
    return Anchor(spec, w, is_transposed=True)


def dense(x: Array, weights: Node) -> Anchor:
    """A batch of weights is read as it comes, even if it is constant."""
    (source, epilogue), (*batch, depth, columns) = _unfused(x), weights.array.shape
    values = None if batch else weights.constant
    types = _types(x, values, depth)
    spec = Dense(source, columns, epilogue, types, values is not None, batch=tuple(batch))
    return Anchor(spec, weights if values is None else values)


def as_convolution(layer: Anchor, source: Source, epilogue: Formula) -> Anchor:
    """A dense layer with constant weights, for a source that is `[1, depth, rows]`."""
    spec, weights = layer.spec, layer.weights
    assert isinstance(spec, Dense)
    assert isinstance(weights, np.ndarray)
    window = Window((1,), (1,), (1,), (0,), (0,), source.shape[2:])
    conv = Conv(source, spec.columns, 1, window, epilogue, spec.types, quantized=spec.quantized)
    return replace(layer, spec=conv, weights=weights.T[..., None])


def product(a: Array, b: Array, result: Array) -> Anchor:
    """Of two tensors of rank 2 or more, whose leading axes broadcast."""
    views = [frames.matrices(x.shape, result.shape[:-2]) for x in (a, b)]
    first, second = (Source.of(Array(view.shape, a.dtype)) for view in views)
    frame = frames.product(result.shape)
    spec = MatMul(first, second, Formula.keeping(a.dtype), heads=frame.shape[0])
    return Anchor(spec, frames=[*views, frame])


def attention(
    dtype: str, views: Sequence[View], frame: View, scores: Scores, zeroes: str
) -> Anchor:
    """`views` give the queries, the keys and the values, and `frame` the result."""
    queries, keys, values = (Source.of(Array(view.shape, dtype)) for view in views)
    same = Formula.keeping(dtype)
    spec = Attention(queries, keys, values, same, same, frame.shape[0], zeroes)
    return Anchor(spec, frames=[*views, frame], scores=scores)


def resample(x: Array, axis: int, indices: np.ndarray, weights: np.ndarray | None = None) -> Anchor:
    """`indices` and `weights` are `[tap, output]`."""
    (source, epilogue), table = _unfused(x), Array(indices.shape, "int32")
    factors = None if weights is None else Array(weights.shape, x.dtype)
    vectors = [indices.astype(np.int32)] + ([] if weights is None else [weights])
    return Anchor(Resample(source, axis, table, factors, epilogue), vectors=vectors)


def shuffle(images: Sequence[Array], channels: Sequence[tuple[int, int]]) -> Anchor:
    same = Formula.keeping(images[0].dtype)
    spec = Shuffle(tuple(map(Source.of, images)), tuple(channels), same)
    return Anchor(spec, frames=[*(View.of(x.shape) for x in images), View.of(spec.shape)])


def reduction(x: Array, name: str, axes: tuple[int, ...]) -> Anchor:
    source, epilogue = _unfused(x)
    return Anchor(GlobalPool(source, "average" if name == "mean" else name, True, epilogue, axes))


def row_norm(x: Array, name: str, axes: Sequence[int], epsilon: float = 0) -> Anchor:
    source, epilogue = _unfused(x)
    return Anchor(RowNorm(source, name, tuple(sorted(axes)), epsilon, epilogue))


def norm(
    x: Array, scale: Node | None, bias: Node | None, epsilon: float, group_size: int = 1
) -> Anchor:
    """An instance norm or, with several channels to a group, a group norm."""
    (source, epilogue), plain = _unfused(x), Array(x.shape[1:2], x.dtype)
    scale_array, bias_array = (each.array if each else plain for each in (scale, bias))
    vectors = scale or np.ones(plain.shape, x.dtype), bias or np.zeros(plain.shape, x.dtype)
    spec = InstanceNorm(source, scale_array, bias_array, epsilon, epilogue, group_size)
    return Anchor(spec, vectors=vectors)
