"""One spelling for each operator that has a kernel."""

from __future__ import annotations

import tvm
from tvm import relax

from ..._tvm.nodes import operator
from ...fold.affine import along
from ...kernels.specs import BYTES, FLOATS
from ...kernels.specs.source import REPEATING_MODES
from ..constants import to_relax
from ..graph import Graph, rule_pass
from ..values import are_spatial, is_static, shape, static_shape
from .composites import spelled_attention, spelled_norm
from .imported import legalized_clip, legalized_pad, spelled_instance_norm


def fold_constants() -> tvm.transform.Pass:
    return rule_pass("FoldConstants", _constant)


def canonicalize() -> tvm.transform.Pass:
    imported = legalized_clip, legalized_pad, spelled_instance_norm
    composites = spelled_attention, spelled_norm
    first = rule_pass("Canonicalize", _nearest_resize, _prelu, _split, *imported, *composites)
    last = rule_pass("GroupNorm", _group_norm)
    return tvm.transform.Sequential([first, relax.transform.CanonicalizeBindings(), last])


def _constant(graph: Graph, var: relax.Var) -> relax.Expr | None:
    array = graph.constant(var)
    return to_relax(array) if array is not None and operator(graph.values[var]) else None


def _nearest_resize(graph: Graph, var: relax.Var) -> relax.Expr | None:
    call = graph.call(var, "resize2d", "resize3d")
    if not call or not is_static(call.args[0], (*FLOATS, *BYTES)):
        return None
    if not is_static(var, [str(call.args[0].ty.dtype)]):
        return None
    a, y = call.attrs, call.args[0]
    roundings = REPEATING_MODES.get(str(a.coordinate_transformation_mode), ())
    axes = list(zip(shape(y), shape(var), strict=True))
    if a.method != "nearest_neighbor" or a.rounding_method not in roundings:
        return None
    if any(want % have for have, want in axes):
        return None
    for axis, (have, want) in enumerate(axes):
        if want > have:
            y = relax.op.repeat(y, want // have, axis)
    return y


def _group_norm(graph: Graph, var: relax.Var) -> relax.Expr | None:
    """Exporters spell it as an instance norm between two reshapes, with a channel to a group."""
    if not (back := graph.call(var, "reshape")) or not is_static(var) or var.ty.ndim < 3:
        return None
    norm = graph.call(back.args[0], "instance_norm")
    if not norm or graph.only_user(back.args[0]) is None or not is_static(norm.args[0]):
        return None
    (grouped, *vectors), a = norm.args, norm.attrs
    (images, channels), groups = shape(var)[:2], shape(grouped)[1]
    if a.channel_axis % grouped.ty.ndim != 1 or not are_spatial(a.axes, grouped):
        return None
    if images != shape(grouped)[0] or channels % groups:
        return None
    there = graph.call(grouped, "reshape")
    is_undone = there and is_static(there.args[0]) and shape(there.args[0]) == shape(var)
    x = there.args[0] if there and is_undone else relax.op.reshape(grouped, shape(var))

    def by_channel(vector: relax.Expr) -> relax.Expr:
        if (known := graph.constant(vector)) is None:
            return relax.op.repeat(vector, channels // groups, 0)
        return to_relax(known.repeat(channels // groups))

    axes = list(range(2, var.ty.ndim))
    return relax.op.nn.group_norm(
        x, *map(by_channel, vectors), groups, 1, axes, a.epsilon, a.center, a.scale
    )


def _split(graph: Graph, var: relax.Var) -> relax.Expr | None:
    """Each part is a slice."""
    item = graph.values[var]
    if not isinstance(item, relax.TupleGetItem) or not is_static(var):
        return None
    if not (call := graph.call(item.tuple_value, "split")) or not is_static(call.args[0]):
        return None
    axis = int(call.attrs.axis) % var.ty.ndim
    sizes = [static_shape(part)[axis] for part in call.ty.fields]  # type: ignore[index]
    if sum(sizes) != shape(call.args[0])[axis]:
        return None
    start = sum(sizes[: item.index])
    return relax.op.strided_slice(call.args[0], [axis], [start], [start + sizes[item.index]])


def _prelu(graph: Graph, var: relax.Var) -> relax.Expr | None:
    """`x * slope` below zero is `relu(x) - slope * relu(-x)`, which broadcasts as others do."""
    if not (call := graph.call(var, "prelu")) or not is_static(var):
        return None
    x, rank = call.args[0], var.ty.ndim
    slope = relax.op.reshape(call.args[1], along(int(call.attrs.axis) % rank, rank))
    below = relax.op.multiply(slope, relax.op.nn.relu(relax.op.negative(x)))
    return relax.op.subtract(relax.op.nn.relu(x), below)
