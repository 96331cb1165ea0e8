"""Convolutions and pools, one output position at a time."""

import math

import numpy as np


def _per_axis(attributes, rank):
    pads = attributes.get("pads", [0] * 2 * rank)
    strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    return zip(strides, dilations, pads[:rank], pads[rank:], strict=True)


def _halves(total, attributes):
    first = total // 2 if attributes.get("auto_pad") == "SAME_UPPER" else -(-total // 2)
    return first, total - first


def windows(plane, kernel, attributes):
    """Per axis, for each output: the taps that land inside, their elements, and the taps in bounds
    of the padded input."""
    axes = []
    for size, k, axis in zip(plane, kernel, _per_axis(attributes, len(plane)), strict=True):
        stride, dilation, before, after = axis
        span = dilation * (k - 1) + 1
        if "SAME" in attributes.get("auto_pad", ""):
            needed = stride * (math.ceil(size / stride) - 1) + span
            before, after = _halves(max(needed - size, 0), attributes)
        start, positions = -before, []
        overhang = stride - 1 if attributes.get("ceil_mode") else 0
        while start + span <= size + after + overhang:
            if attributes.get("ceil_mode") and start >= size:
                break
            elements = start + dilation * np.arange(k)
            taps = np.flatnonzero((elements >= 0) & (elements < size))
            positions.append((taps, elements[taps], np.count_nonzero(elements < size + after)))
            start += stride
        axes.append(positions)
    return axes


def _each_window(x, kernel, attributes, value):
    axes = windows(x.shape[2:], kernel, attributes)
    results = []
    for position in np.ndindex(*map(len, axes)):
        taps, elements, counts = zip(
            *(a[i] for a, i in zip(axes, position, strict=True)), strict=True
        )
        results.append(value(x[..., *np.ix_(*elements)].reshape(*x.shape[:2], -1), taps, counts))
    return np.stack(results, -1).reshape(*results[0].shape, *map(len, axes))


def _biased(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def conv(x, w, bias=None, **attributes):
    groups = attributes.get("group", 1)

    def product(elements, taps, _):
        depth = elements[0].size // groups
        weights = w[..., *np.ix_(*taps)].reshape(groups, len(w) // groups, depth)
        return (weights @ elements.reshape(len(x), groups, depth, 1)).reshape(len(x), -1)

    return _biased(_each_window(x, w.shape[2:], attributes, product), bias)


def conv_transpose(x, w, bias=None, **attributes):
    """Each axis is a 0/1 table of which (element, tap) lands on which output."""
    rank, groups = x.ndim - 2, attributes.get("group", 1)
    tables = []
    for axis, (stride, dilation, before, after) in enumerate(_per_axis(attributes, rank)):
        size, k = x.shape[2 + axis], w.shape[2 + axis]
        lands = stride * np.arange(size)[:, None] + dilation * np.arange(k)
        full = lands.max() + 1 + attributes.get("output_padding", [0] * rank)[axis]
        if "output_shape" in attributes:
            before, after = _halves(full - attributes["output_shape"][axis], attributes)
        elif "SAME" in attributes.get("auto_pad", ""):
            before, after = _halves(full - size * stride, attributes)
        tables.append((lands[..., None] == np.arange(before, full - after)).astype(float))
    elements, taps, outputs = "abc"[:rank], "def"[:rank], "xyz"[:rank]
    landing = ",".join(map("".join, zip(elements, taps, outputs, strict=True)))
    y = np.einsum(
        f"ngi{elements},gio{taps},{landing}->ngo{outputs}",
        x.reshape(len(x), groups, -1, *x.shape[2:]),
        w.reshape(groups, -1, *w.shape[1:]),
        *tables,
        optimize=("greedy", 1 << 26),
    )
    return _biased(y.reshape(len(x), -1, *y.shape[3:]), bias)


def max_pool(x, kernel_shape, **attributes):
    x = x.astype(np.float64)
    return _each_window(x, kernel_shape, attributes, lambda c, *_: c.max(-1, initial=-np.inf))


def average_pool(x, kernel_shape, count_include_pad=0, **attributes):
    def mean(elements, _, counts):
        return elements.sum(-1) / (math.prod(counts) if count_include_pad else elements.shape[-1])

    return _each_window(x, kernel_shape, attributes, mean)


def adaptive_pool(x, output, reduce):
    y = np.empty((*x.shape[:2], *output))
    for at in np.ndindex(*output):
        axes = zip(at, x.shape[2:], output, strict=True)
        box = [slice(math.floor(i * n / m), math.ceil((i + 1) * n / m)) for i, n, m in axes]
        y[..., *at] = reduce(x[..., *box].astype(float), axis=tuple(range(2, x.ndim)))
    return y
