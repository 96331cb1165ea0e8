"""Evaluate an ONNX model with every float widened to float64."""

import math
from functools import reduce

import numpy as np
from onnx import helper, numpy_helper

from . import recurrent, windows


def _along_channels(x, *vectors):
    return (v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors)


def _plane(x):
    return tuple(range(2, x.ndim))


def _normalized(x, mean, variance, gamma, beta, epsilon):
    return gamma * (x - mean) / np.sqrt(variance + float(np.float32(epsilon))) + beta


def batch_norm(x, gamma, beta, mean, variance, epsilon=1e-5, training_mode=0, momentum=0.9):
    if not training_mode:
        return _normalized(x, *_along_channels(x, mean, variance, gamma, beta), epsilon)
    seen = x.mean((0, *_plane(x))), x.var((0, *_plane(x)))
    y = batch_norm(x, gamma, beta, *seen, epsilon)
    return (
        y,
        mean + (1 - momentum) * (seen[0] - mean),
        variance + (1 - momentum) * (seen[1] - variance),
    )


def instance_norm(x, gamma, beta, epsilon=1e-5):
    moments = x.mean(_plane(x), keepdims=True), x.var(_plane(x), keepdims=True)
    return _normalized(x, *moments, *_along_channels(x, gamma, beta), epsilon)


def gemm(a, b, c=0, alpha=1, beta=1, transA=0, transB=0):
    return alpha * (a.mT if transA else a) @ (b.T if transB else b) + beta * c


def pad(x, pads, fill=None, mode="constant"):
    options = {"constant_values": 0 if fill is None else fill} if mode == "constant" else {}
    before, after = pads.reshape(2, -1)
    kept = (
        slice(max(-a, 0), n - max(-b, 0)) for a, b, n in zip(before, after, x.shape, strict=True)
    )
    return np.pad(x[*kept], np.maximum(pads, 0).reshape(2, -1).T, mode, **options)


def resize(x, _, scales, mode="nearest", coordinate_transformation_mode="half_pixel", **attributes):
    """Nearest and linear, with half-pixel or asymmetric coordinates."""
    offset = {"half_pixel": 0.5, "asymmetric": 0}[coordinate_transformation_mode]
    for axis, scale in enumerate(scales):
        size = x.shape[axis]
        at = (np.arange(int(size * scale)) + offset) / scale - offset
        if mode == "nearest":
            at = np.floor(at) if attributes.get("nearest_mode") == "floor" else np.ceil(at - 0.5)
        matrix = np.maximum(1 - np.abs(at.clip(0, size - 1)[:, None] - np.arange(size)), 0)
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def attention(q, k, v, mask=None, is_causal=0, scale=None):
    """Of tensors that have an axis for the heads. Keys and values may have fewer heads."""
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    return np.where(np.isneginf(scores).all(-1, keepdims=True), 0, softmax(scores)) @ v


def local_response_norm(x, size, alpha=1e-4, beta=0.75, bias=1):
    near = (x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(x.shape[1]))
    return x / (bias + alpha / size * np.stack([(part**2).sum(1) for part in near], 1)) ** beta


def layer_norm(x, gamma, beta=0, axis=-1, epsilon=1e-5):
    axes = tuple(range(axis % x.ndim, x.ndim))
    moments = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return _normalized(x, *moments, gamma, beta, epsilon)


def rms_norm(x, gamma, axis=-1, epsilon=1e-5):
    square = (x * x).mean(tuple(range(axis % x.ndim, x.ndim)), keepdims=True)
    return _normalized(x, 0, square, gamma, 0, epsilon)


def group_norm(x, gamma, beta, num_groups, epsilon=1e-5):
    """Gamma and beta have a value for each channel, or for each group."""
    y = instance_norm(x.reshape(len(x), num_groups, -1), np.ones(1), np.zeros(1), epsilon)
    gamma, beta = _along_channels(x, *(v.repeat(x.shape[1] // len(v)) for v in (gamma, beta)))
    return gamma * y.reshape(x.shape) + beta


def lp_norm(x, axis=-1, p=2):
    return np.nan_to_num(x / np.linalg.norm(x, p, axis, keepdims=True))


def strided_slice(x, starts, ends, axes=None, steps=None):
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        n, step = x.shape[axis], 1 if steps is None else int(steps[i])
        start, end = (int(at) + n * (int(at) < 0) for at in (starts[i], ends[i]))
        last = n if step > 0 else n - 1
        elements = range(min(max(start, 0), last), min(max(end, last - n), last), step)
        x = x.take(np.array(elements, int), axis)
    return x


def quantize(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return (np.rint(x / scale) + zero).clip(limits.min, limits.max).astype(zero.dtype)


def dequantize(q, scale, zero=0, axis=1):
    shape = [-1 if i == axis else 1 for i in range(q.ndim)]
    return (q.astype(np.float64) - np.reshape(zero, shape)) * scale.reshape(shape)


def _reduction(function):
    def apply(x, axes=None, keepdims=1):
        return function(x, None if axes is None else tuple(axes), keepdims=bool(keepdims))

    return apply


OPERATORS = {
    "Abs": np.abs,
    "Add": np.add,
    "Attention": attention,
    "AveragePool": windows.average_pool,
    "BatchNormalization": batch_norm,
    "Cast": lambda x, to: x,
    "Clip": np.clip,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Constant": lambda value: _widened(numpy_helper.to_array(value)),
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "Cosh": np.cosh,
    "DequantizeLinear": dequantize,
    "Div": np.divide,
    "Einsum": lambda *operands, equation: np.einsum(equation, *operands),
    "Elu": lambda x, alpha=1: np.where(x < 0, alpha * np.expm1(x), x),
    "Equal": np.equal,
    "Erf": np.vectorize(math.erf),
    "Exp": np.exp,
    "Expand": lambda x, sizes: x * np.ones(sizes),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, indices, axis=0: x.take(indices, axis),
    "Gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: x.mean(_plane(x), keepdims=True),
    "GlobalMaxPool": lambda x: x.max(_plane(x), keepdims=True),
    "GroupNormalization": group_norm,
    "GRU": recurrent.gru,
    "HardSwish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "Identity": lambda x: x,
    "InstanceNormalization": instance_norm,
    "IsNaN": np.isnan,
    "LRN": local_response_norm,
    "LSTM": recurrent.lstm,
    "LayerNormalization": layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "Log": np.log,
    "LpNormalization": lp_norm,
    "MatMul": np.matmul,
    "Max": lambda *parts: reduce(np.maximum, parts),
    "MaxPool": windows.max_pool,
    "Mul": np.multiply,
    "PRelu": lambda x, slope: np.where(x < 0, slope * x, x),
    "Pad": pad,
    "Pow": np.power,
    "QuantizeLinear": quantize,
    "RMSNormalization": rms_norm,
    "RNN": recurrent.rnn,
    "Reciprocal": np.reciprocal,
    "ReduceL2": _reduction(lambda x, *axes, **options: np.sqrt((x * x).sum(*axes, **options))),
    "ReduceMax": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceSum": _reduction(np.sum),
    "Relu": lambda x: np.maximum(x, 0),
    "Reshape": lambda x, sizes: x.reshape([n or x.shape[i] for i, n in enumerate(sizes)]),
    "Resize": resize,
    "Selu": lambda x, alpha, gamma: gamma * np.where(x < 0, alpha * np.expm1(x), x),
    "Shape": lambda x: np.array(x.shape),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Slice": strided_slice,
    "Split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "Softmax": softmax,
    "Sqrt": np.sqrt,
    "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
    "Sub": np.subtract,
    "Swish": lambda x, alpha=1: x / (1 + np.exp(-alpha * x)),
    "Tanh": np.tanh,
    "Tile": np.tile,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Where": np.where,
}


def _widened(array):
    return array.astype(np.float64) if "float" in array.dtype.name else array


def _graph(graph, values):
    values = values | {t.name: _widened(numpy_helper.to_array(t)) for t in graph.initializer}
    for node in graph.node:
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in attributes.items()}
        inputs = [values[name] if name else None for name in node.input]
        if node.op_type == "If":
            results = _graph(attributes["then_branch" if inputs[0] else "else_branch"], values)
        else:
            results = OPERATORS[node.op_type](*inputs, **attributes)
        several = isinstance(results, list | tuple)
        values.update(zip(node.output, results if several else [results], strict=False))
    return [np.asarray(values[output.name]) for output in graph.output]


def evaluate(model, inputs):
    with np.errstate(all="ignore"):
        return _graph(model.graph, {name: _widened(x) for name, x in inputs.items()})
