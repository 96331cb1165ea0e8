import math

import numpy as np

from .draw import Case, family, is_float, whole, wide


def indices(d, shape, size, dtype=None):
    """`size` may be an array, with one for each coordinate."""
    least = -np.asarray(size) * (d.opset >= 11)
    return np.asarray(d.rng.integers(least, size, shape), dtype or d.choice(np.int32, np.int64))


@family("Gather")
def gather(d):
    x = d.tensor(d.shape(1, may_be_empty=False))
    a = d.attributes(axis=[d.axis(x.ndim)])
    chosen = indices(d, d.shape(0, 2), x.shape[a.get("axis", 0)])
    return Case([x, chosen], wide(x).take(chosen, a.get("axis", 0)), a)


def places_along(d, x, axis, is_distinct):
    """Indices that may be fewer than the data along any axis, and the places that they name."""
    shape = [d.integer(not d.is_empty, n) for n in x.shape]
    if is_distinct:
        chosen = np.argsort(d.rng.random(x.shape), axis)[*map(slice, shape)]
        chosen -= x.shape[axis] * (d.rng.random(shape) < 0.5 * (d.opset >= 11))
    else:
        shape[axis] += 3
        chosen = indices(d, shape, x.shape[axis])
    places = list(np.indices(shape))
    places[axis] = chosen
    return chosen, tuple(places)


@family("GatherElements")
def gather_elements(d):
    x = d.tensor(d.shape(1, may_be_empty=False))
    a = d.attributes(axis=[d.axis(x.ndim)])
    chosen, places = places_along(d, x, a.get("axis", 0), is_distinct=False)
    return Case([x, chosen], wide(x)[places], a)


@family("GatherND")
def gather_nd(d):
    x = d.tensor(d.shape(1, may_be_empty=False))
    a = d.attributes(batch_dims=range(x.ndim))
    batch = a.get("batch_dims", 0)
    count, outer = d.integer(1, x.ndim - batch), (*x.shape[:batch], *d.shape(0, 2))
    chosen = indices(d, (*outer, count), x.shape[batch : batch + count], np.int64)
    want = np.empty(outer + x.shape[batch + count :], wide(x).dtype)
    for at in np.ndindex(outer):
        want[at] = wide(x)[*at[:batch], *chosen[at]]
    return Case([x, chosen], want, a)


COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}


def reduction_of(d):
    names = ["none", "add", "mul", *["max", "min"] * (d.opset >= 18)]
    return d.attributes(reduction=names + ["mean"] * (d.opset >= 29 and d.dtype.kind != "b"))


def scattered(x, places, updates, reduction):
    want, terms = wide(x).copy(), np.ones(x.shape, wide(x).dtype)
    if reduction == "none":
        want[places] = wide(updates)
        return want
    COMBINE[reduction].at(want, places, wide(updates))
    np.add.at(terms, places, 1)
    return want if reduction != "mean" else want / terms if is_float(x.dtype) else want // terms


@family("Scatter", "ScatterElements", draws=10)
def scatter_elements(d):
    x = d.tensor(d.shape(1, 3, may_be_empty=False))
    a = d.attributes(axis=[d.axis(x.ndim)]) | reduction_of(d)
    reduction = a.get("reduction", "none")
    chosen, places = places_along(d, x, a.get("axis", 0), is_distinct=reduction == "none")
    updates = d.tensor(chosen.shape, edges=reduction in ("none", "max", "min"))
    return Case([x, chosen, updates], scattered(x, places, updates, reduction), a)


@family("ScatterND", draws=10)
def scatter_nd(d):
    x, a = d.tensor(d.shape(1, 3, may_be_empty=False)), reduction_of(d)
    count, reduction = d.integer(1, x.ndim), a.get("reduction", "none")
    total = math.prod(sizes := x.shape[:count])
    flat = d.rng.choice(
        total, 0 if d.is_empty else d.integer(1, total), replace=reduction != "none"
    )
    chosen = np.stack(np.unravel_index(flat, sizes), -1) - whole(sizes) * d.choice(0, 1)
    updates = d.tensor((len(flat), *x.shape[count:]), edges=reduction in ("none", "max", "min"))
    want = scattered(x, tuple(chosen.T), updates, reduction)
    return Case(
        [x, chosen[None], updates[None]] if d.choice(0, 1) else [x, chosen, updates], want, a
    )


@family("Compress")
def compress(d):
    x = d.tensor(d.shape(1))
    a = d.attributes(axis=[d.axis(x.ndim, 11)])
    size = x.shape[a["axis"]] if a else x.size
    condition = d.tensor([d.choice(size, size // 2)], bool)
    return Case([x, condition], np.compress(condition, wide(x), a.get("axis")), a)


@family("OneHot", typed_by=2, draws=3)
def one_hot(d):
    chosen = indices(d, d.shape(0, 2), 6).astype(d.choice(np.int64, np.float32))
    a, values = d.attributes(axis=[d.axis(chosen.ndim + 1, 11)]), d.tensor([2])
    is_hot = np.where(chosen < 0, chosen + 4, chosen)[..., None] == np.arange(4)
    want = np.moveaxis(wide(values)[is_hot.astype(int)], -1, a.get("axis", -1))
    return Case([chosen, whole(4), values], want, a, fixed=(1,), dtype=d.dtype)
