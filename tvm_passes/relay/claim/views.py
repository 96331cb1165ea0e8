"""Relay operators that only say where each element is read from."""

from __future__ import annotations

from tvm import relay

from ...kernels.specs import Array, View
from ..graph import Expr, Graph, dtype, ints, operator
from .layouts import is_static, stored_shape

RESHAPES = ("batch_flatten", "contrib_reverse_reshape", "copy", "expand_dims", "reshape", "squeeze")
VIEWS = (*RESHAPES, "broadcast_to", "split", "strided_slice", "take", "transpose")


def call_of(expr: Expr) -> Expr:
    """For a part of a split, the split."""
    is_part = isinstance(expr, relay.TupleGetItem) and operator(expr.tuple_value) == "split"
    return expr.tuple_value if is_part else expr


def transposed_axes(call: relay.Call) -> list[int]:
    rank = len(stored_shape(call))
    return [axis % rank for axis in ints(call.attrs.axes or range(rank)[::-1])]


def sliced_ranges(expr: Expr) -> list[range] | None:
    """What a `strided_slice` or a part of a split keeps of each axis, if that is in order."""
    call = call_of(expr)
    a, sizes = call.attrs, stored_shape(call.args[0])
    kept = [range(n) for n in sizes]
    if operator(call) == "split":
        axis = int(a.axis)
        parts = [int(part.shape[axis]) for part in call.checked_type.fields]
        if min(parts) < 0 or sum(parts) != sizes[axis]:
            return None
        kept[axis] = range(sum(parts[: expr.index]), sum(parts[: expr.index + 1]))
        return kept
    if a.slice_mode != "end":
        return None
    axes = ints(a.axes) if a.axes else range(len(a.begin))
    steps = [*ints(a.strides or ()), *[1] * len(axes)]
    for axis, *bounds in zip(axes, ints(a.begin), ints(a.end), steps, strict=False):
        kept[axis] = range(sizes[axis])[slice(*bounds)]
    is_forward = all(each.step > 0 for each in kept)
    return kept if is_forward and tuple(map(len, kept)) == stored_shape(call) else None


def _taken(graph: Graph, call: relay.Call) -> View | None:
    """Of one index, as a model picks its queries or its class token. What an index outside the
    axis gives depends on the mode."""
    a, indices, sizes = call.attrs, graph.constant(call.args[1]), stored_shape(call.args[0])
    if indices is None or indices.size != 1 or a.axis is None or int(a.batch_dims):
        return None
    axis, i = int(a.axis) % len(sizes), int(indices.item())
    if not 0 <= i < sizes[axis]:
        return None
    return View.slicing(sizes, {axis: range(i, i + 1)}).then(View.of(stored_shape(call)))


def view_of(graph: Graph, expr: Expr) -> View | None:
    """Of the operator's first argument, with both in the shapes that Relay gives them."""
    if (kind := operator(call := call_of(expr))) not in VIEWS or not is_static(expr):
        return None
    if not is_static(call.args[0], (dtype(expr),)):
        return None
    have, want = stored_shape(call.args[0]), stored_shape(expr)
    if kind in RESHAPES:
        return View.of(want)
    if kind == "broadcast_to":
        # Relay's type relation does not check that the shapes broadcast.
        pairs = zip(have[::-1], want[::-1], strict=False)
        fits = len(have) <= len(want) and all(n in (1, m) for n, m in pairs)
        return View.broadcasting(have, want) if fits else None
    if kind == "transpose":
        return View.transposing(have, transposed_axes(call))
    if kind == "take":
        return _taken(graph, call)
    kept = sliced_ranges(expr)
    return View.slicing(have, dict(enumerate(kept))) if kept else None


def between(have: Array, want: Array) -> View | None:
    """`want` as a view of `have`, where both describe one tensor of Relay's. A channels-last array
    has its axes in another order than Relay, and so is a transpose of the plain one."""
    if any(len(x.shape) != len(x.stored_shape) for x in (have, want)):
        return None
    axes = range(len(have.shape))
    as_stored = View.transposing(have.shape, sorted(axes, key=have.stored_axis))
    order = map(want.stored_axis, range(len(want.shape)))
    return as_stored.then(View.transposing(want.stored_shape, order))
