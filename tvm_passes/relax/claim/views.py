"""Relax operators that only say where each element is read from."""

from __future__ import annotations

import tvm
from tvm import relax

from ...kernels.specs import BYTES, FLOATS, View
from ..graph import Call, Graph
from ..op_names import RESHAPES
from ..values import dtype, ints, is_static, shape

_VIEWS = (*RESHAPES, "broadcast_to", "permute_dims", "strided_slice", "take")


def sliced_ranges(call: Call) -> dict[int, range] | None:
    """By axis, the elements that a `strided_slice` keeps, if they are known and in order."""
    lists, sizes = [getattr(each, "fields", [None]) for each in call.args[1:]], shape(call.args[0])
    if not all(isinstance(n, tvm.tirx.IntImm) for each in lists for n in each):
        return None
    bounds = zip(*map(ints, lists), strict=True)
    kept = {axis % len(sizes): range(sizes[axis])[slice(*cut)] for axis, *cut in bounds}
    return None if any(each.step < 0 for each in kept.values()) else kept


def _taken_range(graph: Graph, call: Call) -> dict[int, range] | None:
    """The same for a `take` of one index, as a model picks its queries or its class token."""
    indices, sizes = graph.constant(call.args[1]), shape(call.args[0])
    if indices is None or indices.size != 1 or call.attrs.axis is None:
        return None
    axis, i = call.attrs.axis % len(sizes), int(indices.item())
    return {axis: range(i, i + 1)} if 0 <= i < sizes[axis] else None


def view_of(graph: Graph, var: relax.Var) -> View | None:
    call = graph.call(var, *_VIEWS)
    if (
        not call
        or not is_static(var, (*FLOATS, *BYTES))
        or not is_static(call.args[0], [dtype(var)])
    ):
        return None
    have, want = shape(call.args[0]), shape(var)
    if call.name in RESHAPES:
        return View.of(want)
    if call.name == "broadcast_to":
        return View.broadcasting(have, want)
    if call.name == "permute_dims":
        order = ints(call.attrs.axes or range(len(have))[::-1])
        return View.transposing(have, (axis % len(have) for axis in order))
    kept = _taken_range(graph, call) if call.name == "take" else sliced_ranges(call)
    if not kept:
        return None
    view = View.slicing(have, kept)
    return view.then(View.of(want)) if call.name == "take" else view if view.shape == want else None
