import math

import numpy as np
from onnx import helper, numpy_helper

from .draw import Case, family, is_float, whole, wide


def as_input_or_attribute(d, since, x, name, values, want, **attributes):
    if d.opset >= since:
        return Case([x, whole(values)], want, attributes)
    return Case([x], want, attributes | {name: values})


@family("Transpose", tvms=True)
def transpose(d):
    x = d.tensor(d.shape(), edges=True)
    a = d.attributes(perm=[d.rng.permutation(x.ndim).tolist()]) if x.ndim else {}
    return Case([x], wide(x).transpose(a.get("perm")), a)


@family("Shape", "Size", draws=2)
def shape(d):
    x, a = d.tensor(d.shape()), d.attributes(start=[-9, -1, 1], end=[-1, 2, 9])
    return Case(
        [x], whole(x.size if d.kind == "Size" else x.shape[a.get("start") : a.get("end")]), a
    )


@family("Reshape")
def reshape(d):
    x, a = d.tensor(d.shape()), d.attributes(allowzero=[0, 1])
    cut = d.integer(0, x.ndim)
    new = [*x.shape[:cut], *d.choice([], [1]), *[math.prod(x.shape[cut:])] * (cut < x.ndim)]
    if not x.size and not a.get("allowzero"):
        new = list(x.shape)
    given = [
        0 if i < cut and not a.get("allowzero") and d.choice(0, 1) else n for i, n in enumerate(new)
    ]
    if x.size and new and d.choice(0, 1):
        given[d.integer(0, len(new) - 1)] = -1
    return Case([x, whole(given)], wide(x).reshape(new), a)


@family("Flatten", draws=3)
def flatten(d):
    x = d.tensor(d.shape(1))
    a = d.attributes(axis=[d.axis(x.ndim, 11), x.ndim])
    sizes = x.shape[: a.get("axis", 1)], x.shape[a.get("axis", 1) :]
    return Case([x], wide(x).reshape([*map(math.prod, sizes)]), a)


@family("Squeeze", "Unsqueeze")
def squeeze(d):
    small, added = d.tensor(d.shape(0, 3)), d.integer(1, 2)
    rank = small.ndim + added
    axes = d.axes(rank, rank, 11)[:added]
    large = np.expand_dims(small, tuple(axes))
    if d.kind == "Unsqueeze":
        return as_input_or_attribute(d, 13, small, "axes", axes, wide(large))
    if d.number % 5 == 1:
        return Case([large], wide(large).squeeze())
    return as_input_or_attribute(d, 13, large, "axes", axes, wide(small))


@family("Expand")
def expand(d):
    full = d.shape()
    x, sizes = d.tensor(d.broadcasting(full)), d.choice(full, d.broadcasting(full))
    return Case([x, whole(sizes)], np.broadcast_to(wide(x), np.broadcast_shapes(x.shape, sizes)))


@family("Tile")
def tile(d):
    x = d.tensor(d.shape(1, 3))
    repeats = [d.choice(1, 1, 2, 3, 3, d.number % 7) for _ in x.shape]
    return Case([x, whole(repeats)], np.tile(wide(x), repeats))


@family("Concat")
def concat(d):
    sizes = d.shape(1)
    axis, parts = d.axis(len(sizes), 11), []
    for _ in range(d.integer(1, 3)):
        parts.append(d.tensor(sizes))
        sizes[axis] = d.integer(0, 3)
    return Case(parts, np.concatenate([*map(wide, parts)], axis), {"axis": axis})


@family("Split", draws=10)
def split(d):
    sizes, count = d.shape(1, 3), d.integer(1, 3)
    a = d.attributes(axis=[d.axis(len(sizes), 11)])
    lengths = [d.integer(0, 3) for _ in range(count)]
    if is_equal := d.choice(False, True):
        lengths = [3] * (count - 1) + [2 if d.opset >= 18 and count > 1 else 3]
    sizes[axis := a.get("axis", 0)] = sum(lengths)
    x = d.tensor(sizes)
    want = np.split(wide(x), np.cumsum(lengths)[:-1], axis)
    if is_equal:
        return Case([x], want, a | ({"num_outputs": count} if d.opset >= 18 else {}))
    return as_input_or_attribute(d, 13, x, "split", lengths, want, **a)


@family("Slice", draws=16)
def strided_slice(d):
    x, index = d.tensor(d.shape(1)), d.choice(np.int32, np.int64)
    axes, far = d.axes(x.ndim, 1, 11), np.iinfo(index).max
    steps = [d.choice(1, 1, 2, -1, -2, far) if d.opset >= 10 else 1 for _ in axes]
    starts = [d.choice(0, 1, -3, -far) if step > 0 else d.choice(-1, 2, far, -9) for step in steps]
    ends = [d.choice(far, -1, 3) if step > 0 else d.choice(-far - 1, 0, -4) for step in steps]
    want = wide(x)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        n = x.shape[axis]
        start, end, last = start + n * (start < 0), end + n * (end < 0), n - (step < 0)
        kept = range(min(max(start, 0), last), min(max(end, last - n), last), step)
        want = want.take(whole(kept), axis)
    if d.opset < 10:
        return Case([x], want, {"starts": starts, "ends": ends, "axes": axes})
    return Case([x, *(whole(each, index) for each in (starts, ends, axes, steps))], want)


@family("Pad", draws=10)
def pad(d):
    a = d.attributes(mode=["constant", "edge", "reflect", *["wrap"] * (d.opset >= 19)])
    mode = a.get("mode", "constant")
    x, fill = d.tensor(d.shape(1, 3, mode == "constant")), d.tensor((), edges=True)
    axes = d.axes(x.ndim, 1) if d.opset >= 18 else list(range(x.ndim))
    widths = np.zeros((x.ndim, 2), int)
    widths[axes] = d.rng.integers(0, 3, (len(axes), 2))
    pads = widths[axes].T.ravel().tolist()
    if d.opset < 11:
        fill, a = np.float64(1.5), a | {"pads": pads, "value": 1.5}
    want = np.pad(
        wide(x), widths, mode, **{"constant_values": wide(fill)} if mode == "constant" else {}
    )
    given = [x, whole(pads), fill, whole(axes)][: 1 if d.opset < 11 else 3 if d.opset < 18 else 4]
    return Case(given, want, a, fixed=(1, 3))


@family("Trilu")
def triangle(d):
    x, a, k = (
        d.tensor(d.shape(2), edges=True),
        d.attributes(upper=[0, 1]),
        d.choice(None, -1, 2, 99),
    )
    want = (np.triu if a.get("upper", 1) else np.tril)(wide(x), k or 0)
    return Case([x] if k is None else [x, whole(k)], want, a)


@family("EyeLike", draws=3)
def eye_like(d):
    x, to = d.tensor(d.shape(2, 2)), np.dtype(d.choice(d.dtype, np.int32, np.float32))
    a = d.attributes(k=[-1, 2]) | (
        {} if to == d.dtype else {"dtype": helper.np_dtype_to_tensor_dtype(to)}
    )
    return Case([x], wide(np.eye(*x.shape, a.get("k", 0)).astype(to)), a, dtype=to)


@family("ConstantOfShape", draws=10)
def constant_of_shape(d):
    sizes, fill = d.shape(), d.tensor([1], d.choice("f2", "f4", "f8", "i8", "u1", "?"), edges=True)
    a = {"value": numpy_helper.from_array(fill)}
    return Case([whole(sizes)], np.full(sizes, wide(fill)[0]), a, dtype=fill.dtype)


@family("Range")
def count_up(d):
    scale = 0.25 if is_float(d.dtype) else 1
    bounds = [n * scale for n in (d.integer(-9, 9), d.integer(-20, 20), d.choice(-3, -1, 1, 2))]
    return Case([np.asarray(n, d.dtype) for n in bounds], wide(np.arange(*bounds).astype(d.dtype)))


@family("DepthToSpace", "SpaceToDepth", draws=3)
def blocks(d):
    (n, c, h, w), a = d.shape(4), d.attributes(blocksize=[2, 3], mode=["DCR", "CRD"])
    side = a["blocksize"]
    space = d.tensor([n, c, h * side, w * side])
    depth = np.empty((n, c * side**2, h, w), d.dtype)
    for channel, i, j in np.ndindex(c, side, side):
        place = (
            channel * side**2 + i * side + j
            if a.get("mode") == "CRD"
            else (i * side + j) * c + channel
        )
        depth[:, place] = space[:, channel, i::side, j::side]
    return (
        Case([depth], wide(space), a) if d.kind == "DepthToSpace" else Case([space], wide(depth), a)
    )
