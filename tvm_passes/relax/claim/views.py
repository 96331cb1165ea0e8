"""Relax operators that only say where each element is read from."""

from __future__ import annotations

import numpy as np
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


def picks_of(graph: Graph, call: Call) -> tuple[int, np.ndarray] | None:
    """The axis and the indices of a `take`, if those are known and in range."""
    if call.name != "take" or call.attrs.axis is None:
        return None
    indices, axis = graph.constant(call.args[1]), call.attrs.axis % call.args[0].ty.ndim
    if indices is None or not 0 <= indices.min() <= indices.max() < shape(call.args[0])[axis]:
        return None
    return axis, indices.ravel()


def joined_axis(call: Call) -> int | None:
    return int(call.attrs.axis) % call.ty.ndim if call.name == "concat" else None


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
    if call.name == "strided_slice":
        view = View.slicing(have, kept) if (kept := sliced_ranges(call)) else None
        return view if view and view.shape == want else None
    # One index, as a model picks its queries or its class token.
    axis, indices = picks_of(graph, call) or (0, np.zeros(0, int))
    if indices.size != 1:
        return None
    return View.slicing(have, {axis: range(first := indices.item(), first + 1)}).then(View.of(want))
