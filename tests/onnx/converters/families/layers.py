import math
from itertools import product

import numpy as np

from .draw import Case, family, is_float, whole, wide
from .elementwise import single


@family("MatMul", draws=10)
def matmul(d):
    *batch, m, k, n = d.shape(3, 5)
    shapes = [
        d.choice([k], [*d.broadcasting(batch), *pair], [*batch, *pair]) for pair in ((m, k), (k, n))
    ]
    a, b = ((wide(d.tensor(shape)) / 2).astype(d.dtype) for shape in shapes)
    return Case([a, b], np.asarray(wide(a) @ wide(b)))


@family("MatMulInteger")
def integer_matmul(d):
    *batch, m, k, n = d.shape(3, 4)
    other = d.choice(np.int8, np.uint8)
    a, b = d.tensor([*batch, m, k], edges=True), d.tensor([k, n], other, edges=True)
    zeros = d.tensor(d.choice([], [m]), edges=True), d.tensor(d.choice([], [n]), other, edges=True)
    want = (a.astype(int) - zeros[0].reshape(-1, 1)) @ (b.astype(int) - zeros[1])
    return Case([a, b, *zeros], want.astype(np.int32))


EQUATIONS = [
    *("ij,jk->ik", "ij,jk", "ba", "ii->i", "ii", "ij->", "i,j->ij", "i,i", " b i j , b j -> b i"),
    *(
        "...ij,...jk->...ik",
        "...ij->...ji",
        "i...,i...",
        "Ab,bC",
        "ab,bc,cd->da",
        ",i->i",
        "bZ,Zb->Z",
    ),
]


@family("Einsum", draws=16)
def einsum(d):
    equation = EQUATIONS[d.number % len(EQUATIONS)]
    sizes = dict(zip("abcdijkACZ", d.rng.integers(1, 5, 10).tolist(), strict=True))
    sizes |= {"i": 0} if d.is_empty else {}
    batch, given = d.shape(0, 2, may_be_empty=False), []
    for term in equation.replace(" ", "").partition("->")[0].split(","):
        before, dots, after = term.partition("...")
        middle = [d.choice(n, 1) for n in batch] if dots else []
        given.append(d.tensor([*map(sizes.get, before), *middle, *map(sizes.get, after)]))
    return Case(given, np.asarray(np.einsum(equation, *map(wide, given))), {"equation": equation})


def normalized(x, axes, epsilon):
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axes, keepdims=True) + single(epsilon))


@family("LayerNormalization", "RMSNormalization")
def layer_norm(d):
    x = d.tensor(d.shape(1, may_be_empty=False))
    a = d.attributes(axis=[d.axis(x.ndim)], epsilon=[0.1])
    axes, epsilon = tuple(range(a.get("axis", -1) % x.ndim, x.ndim)), a.get("epsilon", 1e-5)
    scale, bias = (d.tensor(x.shape[axes[0] :]) for _ in "ab")
    if d.kind == "LayerNormalization":
        return Case(
            [x, scale, bias], normalized(wide(x), axes, epsilon) * wide(scale) + wide(bias), a
        )
    size = np.sqrt((wide(x) ** 2).mean(axes, keepdims=True) + single(epsilon))
    return Case([x, scale], wide(x) / size * wide(scale), a)


@family("GroupNormalization", "InstanceNormalization")
def group_norm(d):
    a = d.attributes(num_groups=[1, 2, 6], epsilon=[0.1])
    groups, plane = a.get("num_groups", 6), [5, *d.shape(0, 2, may_be_empty=False)]
    x = d.tensor([2, 6, *(plane if groups == 6 else d.choice(plane, plane, []))])
    count = groups if "num_groups" in a and d.opset < 21 else 6
    scale, bias = vectors = [d.tensor([count]) for _ in "ab"]
    y = normalized(wide(x).reshape(2, groups, -1), 2, a.get("epsilon", 1e-5)).reshape(2, 6, -1)
    scale, bias = (wide(v).repeat(6 // count)[:, None] for v in vectors)
    return Case([x, *vectors], (y * scale + bias).reshape(x.shape), a)


@family("MeanVarianceNormalization")
def mean_variance_norm(d):
    x = (wide(d.tensor([2, 3, 4, 5])) * d.choice(1, 1, 0) + d.choice(0.3, 20)).astype(d.dtype)
    a = d.attributes(axes=[[1, 3], [-1], [0, 1, 2, 3]], epsilon=[0.1])
    axes = tuple(a.get("axes", (0, 2, 3)))
    centred = wide(x) - wide(x).max(axes, keepdims=True)
    centred -= centred.mean(axes, keepdims=True)
    return Case(
        [x], centred / (centred.std(axes, keepdims=True) + single(a.get("epsilon", 1e-9))), a
    )


@family("LpNormalization")
def lp_norm(d):
    x = d.tensor(d.shape(1))
    a = d.attributes(axis=[d.axis(x.ndim)], p=[1, 2])
    size = np.linalg.norm(wide(x), a.get("p", 2), a.get("axis", -1), keepdims=True)
    return Case([x], np.nan_to_num(wide(x) / size), a)


@family("GlobalLpPool")
def global_lp_pool(d):
    x, a = d.tensor(d.shape(3, 5, may_be_empty=False)), d.attributes(p=[1, 2, 3])
    total = (np.abs(wide(x)) ** a.get("p", 2)).sum(tuple(range(2, x.ndim)), keepdims=True)
    return Case([x], total ** (1 / a.get("p", 2)), a)


def windows(d, rank):
    """Attributes, a plane, the count of windows along its axes, and each tap that is inside it."""

    def each(*options, count=rank):
        return [[d.choice(*options) for _ in range(count)]]

    kernel, plane = each(2, 3)[0], each(5, 6, 7)[0]
    a = d.attributes(
        strides=each(1, 2, 3),
        dilations=each(1, 2),
        pads=each(0, 1, count=2 * rank),
        ceil_mode=[0, 1],
    )
    strides, dilations = (np.array(a.get(name, [1] * rank)) for name in ("strides", "dilations"))
    before, after = np.reshape(a.get("pads", [0] * 2 * rank), (2, rank))
    slack = plane + before + after - dilations * (np.array(kernel) - 1) - 1
    counts = slack // strides + 1
    if a.get("ceil_mode"):
        counts = np.minimum(-(-slack // strides) + 1, -(-(plane + before) // strides))
    taps = [
        (window, tap, tuple(place))
        for window, tap in product(np.ndindex(*counts), np.ndindex(*kernel))
        if ((place := window * strides + tap * dilations - before) >= 0).all()
        and (place < plane).all()
    ]
    return a, kernel, plane, counts, taps


@family("LpPool")
def lp_pool(d):
    a, kernel, plane, counts, taps = windows(d, d.integer(1, 3))
    x, a = d.tensor([2, 3, *plane]), a | d.attributes(p=[1, 2, 3], kernel_shape=[kernel])
    total = np.zeros((2, 3, *counts))
    for window, _, place in taps:
        total[..., *window] += np.abs(wide(x)[..., *place]) ** a.get("p", 2)
    return Case([x], total ** (1 / a.get("p", 2)), a)


@family("Col2Im", draws=3)
def columns_to_image(d):
    a, kernel, plane, counts, taps = windows(d, d.integer(2, 3))
    x = d.tensor([2, 3, *kernel, *counts])
    want = np.zeros((2, 3, *plane), wide(x).dtype)
    for window, tap, place in taps:
        want[..., *place] += wide(x)[..., *tap, *window]
    return Case(
        [x.reshape(2, -1, math.prod(counts)), whole(plane), whole(kernel)], want, a, fixed=(1, 2)
    )


@family("MaxUnpool")
def max_unpool(d):
    x = d.tensor([2, 3, *(plane := d.shape(1, 3, may_be_empty=False))])
    rank = len(plane)
    a = d.attributes(
        kernel_shape=[[3] * rank], strides=[[2] * rank], pads=[[1] * rank + [0] * rank]
    )
    shape = [2, 3, *((n - 1) * (2 if "strides" in a else 1) + 3 - ("pads" in a) for n in plane)]
    given = (
        d.choice([], [whole(shape := [2, 3, *(n + 1 for n in shape[2:])])]) if d.number % 2 else []
    )
    shape = given[0] if given else [2, 3, *(n - d.number % 2 for n in shape[2:])]
    want, places = np.zeros(shape), d.rng.permutation(math.prod(shape))[: x.size].reshape(x.shape)
    want.flat[places] = wide(x)
    return Case([x, places, *given], want, a, fixed=(2,))


def reflected(x, low, high):
    while high > low and not low <= x <= high:
        x = 2 * (low if x < low else high) - x
    return x if high > low else low


def cubic(distance, a=-0.75):
    t = abs(distance)
    return (a + 2) * t**3 - (a + 3) * t**2 + 1 if t <= 1 else a * (t**3 - 5 * t**2 + 8 * t - 4)


def line_weights(unit, size, mode, padding, align_corners):
    """How much each pixel along one axis adds to the sample at `unit`."""
    place = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
    weights, margin, below = np.zeros(size), 0 if align_corners else 0.5, math.floor(place)
    taps = {
        "nearest": [(round(place), 1)],
        "linear": [(i, 1 - abs(place - i)) for i in (below, below + 1)],
        "cubic": [(i, cubic(place - i)) for i in range(below - 1, below + 3)],
    }[mode.removeprefix("bi")]
    for i, weight in taps:
        i = reflected(i, -margin, size - 1 + margin) if padding == "reflection" else i
        if padding != "zeros" or 0 <= i < size:
            weights[int(min(max(i, 0), size - 1))] += weight
    return weights


@family("GridSample", draws=16)
def grid_sample(d):
    modes = ["linear", "cubic"] if d.opset >= 20 else ["bilinear", "bicubic"]
    a = d.attributes(
        mode=["nearest", *modes],
        padding_mode=["zeros", "border", "reflection"],
        align_corners=[0, 1],
    )
    a |= {} if is_float(d.dtype) else {"mode": "nearest"}
    rank = d.choice(1, 2, 2, 3 - ("cubic" in a.get("mode", ""))) if d.opset >= 20 else 2
    x, plane = d.tensor([2, 2, *d.shape(rank, rank, may_be_empty=False)]), [3] * rank
    grid = d.rng.uniform(-2.5, 2.5, (2, *plane, rank)).astype(
        d.dtype if is_float(d.dtype) else np.float32
    )
    settings = a.get("mode", "linear"), a.get("padding_mode", "zeros"), a.get("align_corners", 0)
    want = np.zeros((2, 2, *plane))
    for image, *at in np.ndindex(2, *plane):
        value = x[image].astype(np.float64)
        for unit in wide(grid)[image, *at]:
            value = value @ line_weights(unit, value.shape[-1], *settings)
        want[image, :, *at] = value
    return Case([x, grid], want.astype(wide(x).dtype), a)


@family("AffineGrid")
def affine_grid(d):
    plane, a = d.shape(2, 3, may_be_empty=False), d.attributes(align_corners=[0, 1])
    theta, want = d.tensor([2, len(plane), len(plane) + 1]), np.zeros((2, *plane, len(plane)))
    for at in np.ndindex(*plane):
        axes = zip(at, plane, strict=True)
        point = [
            2 * i / max(n - 1, 1) - 1 if a.get("align_corners") else (2 * i + 1) / n - 1
            for i, n in axes
        ]
        want[:, *at] = wide(theta) @ [*point[::-1], 1]
    return Case([theta, whole([2, 3, *plane])], want, a, fixed=(1,))


def boxes(d, count):
    """Some are empty, inside out, or far larger than the image."""
    corners = d.rng.integers(-8, 40, (count, 2)) / 4 + 0.125
    sides = d.rng.choice([0, 0.75, 3.25, 6.5, -2.25, 41], (count, 2))
    return np.hstack([corners, corners + sides]).astype(d.dtype)


@family("RoiAlign", draws=10)
def roi_align(d):
    a = d.attributes(
        coordinate_transformation_mode=["half_pixel", "output_half_pixel"],
        output_height=[2, 3],
        output_width=[2],
        sampling_ratio=[0, 1, 3],
        spatial_scale=[0.25, 2.0],
    )
    x, given = d.tensor([2, 3, 7, 9]), boxes(d, 0 if d.is_empty else 6)
    images, bins = (
        d.rng.integers(0, 2, len(given)),
        (a.get("output_height", 1), a.get("output_width", 1)),
    )
    is_shifted = (
        d.opset >= 16 and a.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    )

    def matrix(start, end, count, size):
        width = (end - start if is_shifted else max(end - start, 1)) / count
        samples, weights = a.get("sampling_ratio") or math.ceil(width), np.zeros((count, size))
        for i, k in product(range(count), range(samples)):
            if -1 <= (place := start + (i + (k + 0.5) / samples) * width) <= size:
                weights[i] += (
                    np.maximum(1 - np.abs(np.arange(size) - np.clip(place, 0, size - 1)), 0)
                    / samples
                )
        return weights

    want = np.zeros((len(given), 3, *bins))
    for i, (left, top, right, bottom) in enumerate(
        wide(given) * a.get("spatial_scale", 1) - 0.5 * is_shifted
    ):
        want[i] = (
            matrix(top, bottom, bins[0], 7) @ wide(x)[images[i]] @ matrix(left, right, bins[1], 9).T
        )
    return Case([x, given, images], want, a)


@family("MaxRoiPool")
def max_roi_pool(d):
    a = d.attributes(pooled_shape=[[2, 2], [1, 4]], spatial_scale=[0.5, 4.0])
    x, given = d.tensor([2, 3, 7, 9]), boxes(d, 0 if d.is_empty else 6)
    images, want = d.rng.integers(0, 2, len(given)), np.zeros((len(given), 3, *a["pooled_shape"]))
    scaled = wide(given) * a.get("spatial_scale", 1)

    def span(start, end, i, count):
        width = max(end - start + 1, 1) / count
        return slice(
            *(
                int(max(start + edge, 0))
                for edge in (math.floor(i * width), math.ceil((i + 1) * width))
            )
        )

    for box, (left, top, right, bottom) in enumerate(np.trunc(scaled + np.copysign(0.5, scaled))):
        for i, j in np.ndindex(*(bins := a["pooled_shape"])):
            part = wide(x)[
                images[box], :, span(top, bottom, i, bins[0]), span(left, right, j, bins[1])
            ]
            want[box, :, i, j] = part.max((1, 2)) if part.size else 0
    return Case([x, np.hstack([images[:, None].astype(d.dtype), given])], want, a)
