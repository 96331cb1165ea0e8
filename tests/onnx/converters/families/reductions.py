import math

import numpy as np

from .draw import Case, family, is_float, whole, wide


def log_sum_exp(x, axis, keepdims):
    return np.logaddexp.reduce(x.astype(np.float64), axis, keepdims=keepdims)


def extreme(function, sign):
    def reduce(x, axis, keepdims):
        start = -sign * np.inf if is_float(x.dtype) else sign < 0
        if x.dtype.kind in "iu":
            start = np.iinfo(x.dtype).min if sign > 0 else np.iinfo(x.dtype).max
        return function(x, axis, keepdims=keepdims, initial=start)

    return reduce


REDUCTIONS = {
    "ReduceL1": lambda x, *a, **k: np.abs(x).sum(*a, **k),
    "ReduceL2": lambda x, *a, **k: np.sqrt((x * x).sum(*a, **k)),
    "ReduceLogSum": lambda x, *a, **k: np.log(x.sum(*a, **k)),
    "ReduceLogSumExp": log_sum_exp,
    "ReduceMax": extreme(np.max, 1),
    "ReduceMean": np.mean,
    "ReduceMin": extreme(np.min, -1),
    "ReduceProd": np.prod,
    "ReduceSum": np.sum,
    "ReduceSumSquare": lambda x, *a, **k: (x * x).sum(*a, **k),
}


@family(*REDUCTIONS)
def reduction(d):
    is_log = "Log" in d.kind
    is_defined_on_nothing = d.kind != "ReduceMean" and (is_float(d.dtype) or not is_log)
    shape = d.shape(0, 3, is_defined_on_nothing)
    has_edges = d.kind in ("ReduceMax", "ReduceMin") or (
        d.kind == "ReduceLogSumExp" and is_float(d.dtype)
    )
    x = d.tensor(shape, edges=has_edges and d.choice(True, False))
    x = (np.abs(wide(x)) + 1).astype(d.dtype) if d.kind == "ReduceLogSum" else x
    x = np.asarray((wide(x) / 2).astype(d.dtype)) if d.kind == "ReduceProd" else np.asarray(x)
    attributes, axes = (
        d.attributes(keepdims=[0, 1], noop_with_empty_axes=[0, 1]),
        d.axes(x.ndim, 0, 11),
    )
    is_input = d.opset >= (13 if d.kind == "ReduceSum" else 18)
    given = [x, whole(axes)] if is_input and (axes or d.choice(True, False)) else [x]
    attributes |= {"axes": axes} if axes and not is_input else {}
    over = tuple(axes or (() if attributes.get("noop_with_empty_axes") else range(x.ndim)))
    want = REDUCTIONS[d.kind](wide(x), over, keepdims=bool(attributes.get("keepdims", 1)))
    return Case(given, np.asarray(want).astype(wide(x).dtype), attributes, fixed=(1,))


@family("ArgMax", "ArgMin")
def arg_extreme(d):
    x = d.tensor(d.shape(1), edges=True)
    a = d.attributes(keepdims=[0, 1], select_last_index=[0, 1], axis=[d.axis(x.ndim, 11)])
    if not x.shape[axis := a.get("axis", 0)]:
        x = d.tensor([n or 2 for n in x.shape], edges=True)
    last = a.get("select_last_index")
    values = np.flip(wide(x), axis) if last else wide(x)
    found = getattr(np, d.kind.lower())(values, axis, keepdims=bool(a.get("keepdims", 1)))
    return Case([x], x.shape[axis] - 1 - found if last else found, a)


@family("TopK", draws=10)
def top_k(d):
    x = d.tensor(d.shape(1), edges=True)
    a = d.attributes(axis=[d.axis(x.ndim, 11)], largest=[0, 1], sorted=[0, 1])
    k = d.integer(min(x.shape[axis := a.get("axis", -1)], 1), x.shape[axis])
    # NaN sorts above everything, and equal values stay in order.
    ranks = np.searchsorted(np.unique(wide(x)), wide(x))
    order = np.argsort(-ranks if a.get("largest", 1) else ranks, axis, stable=True).take(
        range(k), axis
    )
    want = [np.take_along_axis(wide(x), order, axis), order]
    return Case([x, whole([k])], want, a) if d.opset >= 10 else Case([x], want, a | {"k": k})


@family("Hardmax", "LogSoftmax", "Softmax")
def softmax(d):
    x = d.tensor(d.shape(2))
    x = (wide(x) * d.choice(1, 50)).astype(d.dtype)
    a = d.attributes(axis=[d.axis(x.ndim, 11)])
    axis, rows = a.get("axis", 1 if d.opset < 13 else -1) % x.ndim, wide(x)
    if d.opset < 13:
        rows = rows.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    want = rows - log_sum_exp(rows, axis, keepdims=True)
    if d.kind == "Hardmax" and x.size:
        want = (np.indices(rows.shape)[axis] == rows.argmax(axis, keepdims=True)) * 1.0
    return Case([x], (np.exp(want) if d.kind == "Softmax" else want).reshape(x.shape), a)


@family("CumProd", "CumSum")
def running(d):
    x, a = d.tensor(d.shape(1, 3)), d.attributes(exclusive=[0, 1], reverse=[0, 1])
    axis, function = d.axis(x.ndim), np.add if d.kind == "CumSum" else np.multiply
    rows = np.moveaxis(wide(x), axis, 0)[:: -1 if a.get("reverse") else 1]
    want = function.accumulate(rows, dtype=rows.dtype)
    if a.get("exclusive"):
        want = np.concatenate([np.full_like(want[:1], function.identity), want[:-1]])
    want = np.moveaxis(want[:: -1 if a.get("reverse") else 1], 0, axis)
    return Case([x, whole(axis, d.choice(np.int32, np.int64))], want, a, fixed=(1,))


@family("NonZero")
def non_zero(d):
    x = d.tensor(d.shape(), edges=True)
    return Case([x], np.argwhere(wide(x) != 0).T.copy())


@family("Unique", draws=12)
def unique(d):
    x = np.asarray(d.rng.integers(0, 3, d.shape(1, 3))).astype(d.dtype)
    a = d.attributes(axis=[d.axis(x.ndim)], sorted=[0, 1])
    if 0 in x.shape and "axis" in a:
        a["axis"] = x.shape.index(0)
    items = np.moveaxis(wide(x), a["axis"], 0) if "axis" in a else wide(x).ravel()
    keys = [tuple(item.ravel().tolist()) for item in items]
    distinct = (sorted if a.get("sorted", 1) else list)(dict.fromkeys(keys))
    first = whole([keys.index(key) for key in distinct])
    want = [np.moveaxis(items[first], 0, a.get("axis", 0)), first]
    want += whole([*map(distinct.index, keys)]), whole([*map(keys.count, distinct)])
    return Case([x], want[: d.integer(1, 4)], a)
