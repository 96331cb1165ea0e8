"""Where each operator takes the batch, given inputs of which some hold rows.

A rule may rely on the shapes at N = 1 only after it has shown that no size but the batch's changes
with N. An operator without a rule declines.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

from ..spec import BROADCASTING, is_training
from .values import UNKNOWN, USES_BATCH_SIZE, Batch, Declined, Step, Value

Results = Sequence[Value | None]
Axes = Sequence[int | None]
"""For each axis of an input, the axis of the result that it becomes, index for index. None if the
operator reads across it or changes its size."""

_UNARY = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Cast", "CastLike"),
    *("Ceil", "Celu", "Clip", "Cos", "Cosh", "Dropout", "Elu", "Erf", "Exp", "Expm1", "Floor"),
    *("Gelu", "HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Log"),
    *("Log1p", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Shrink", "Sigmoid"),
    *("Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh"),
    "ThresholdedRelu",
)
_BY_IMAGE = (
    *("AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace"),
    *("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "GroupNormalization", "LpPool", "LRN"),
    *("InstanceNormalization", "MaxPool", "SpaceToDepth"),
)
_REDUCTIONS = "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"
_TO_THE_END = 2**31 - 1
"""Exporters write the end of a slice that has none as this number, or a larger one."""
_ALONG, _REDUCES = "works along the batch", "reduces over the batch"
_TWO_AXES = "puts the batch on two axes"
_FIXES = "fixes the batch size"


def _carried(
    step: Step, maps: Sequence[Axes], mixing: str = _ALONG, broadcast: Container[int] = ()
) -> Batch:
    """The result's batch, if the inputs agree on it. `maps` are those of the first few inputs.

    The other inputs must be the same for every batch. An input in `broadcast` may have one element
    where the others have the batch, and `mixing` is the reason if the batch is on no axis.
    """
    found = set()
    for i, x in enumerate(step.inputs):
        if x and x.degrees is not None:
            raise Declined(USES_BATCH_SIZE)
        if x and x.batch:
            if i >= len(maps):
                raise Declined("takes its weights or its options from the batch")
            if (axis := maps[i][x.batch.axis]) is None:
                raise Declined(mixing)
            found.add((Batch(axis, x.batch.run), x.shape[x.batch.axis]))
    (batch, _), *others = found
    if others:
        raise Declined("combines each row with other rows")
    for i, (x, axes) in enumerate(zip(step.inputs, maps, strict=False)):
        for axis, to in enumerate(axes):
            is_fixed = x and to == batch.axis and not (x.batch and x.batch.axis == axis)
            if is_fixed and (i not in broadcast or step[i].shape[axis] != 1):
                raise Declined("combines the batch with a fixed number of rows")
    return batch


def _follow(
    step: Step, maps: Sequence[Axes], mixing: str = _ALONG, broadcast: Container[int] = ()
) -> Results:
    return _results(step, _carried(step, maps, mixing, broadcast))


def _results(step: Step, batch: Batch) -> Results:
    return [step.result(i, batch) if used else None for i, used in enumerate(step.used)]


def _axis(axis: int, rank: int) -> int:
    return range(rank)[axis]


def _but(x: Value, axes: Iterable[int] = (), keeps: bool = True) -> Axes:
    """The map of an operator that works along `axes`, and keeps them or drops them."""
    taken = {_axis(axis, x.rank) for axis in axes}
    left = [i for i in range(x.rank) if i not in taken]
    return [None if i in taken else i if keeps else left.index(i) for i in range(x.rank)]


def _first(x: Value) -> Axes:
    return _but(x, range(1, x.rank))


def _aligned(step: Step, rank: int, start: int = 0) -> list[Axes]:
    """The maps of the inputs from `start` on, which broadcast to `rank` axes."""
    return [range(rank - x.rank, rank) if x else () for x in step.inputs[start:]]


def _elementwise(step: Step) -> Results:
    rank = max(x.rank for x in step.inputs if x)
    broadcast = range(step.node.op_type == "PRelu", len(step.inputs))
    return _follow(step, _aligned(step, rank), broadcast=broadcast)


def _by_image(step: Step) -> Results:
    if step.node.op_type == "BatchNormalization" and is_training(step.node, step.opset):
        raise Declined("is in training mode, and takes its statistics from the batch")
    if any(step.used[1:]):
        raise Declined("has a second output that depends on a row's place in the batch")
    return _follow(step, [_first(step[0])])


def _along(default: int, inputs: int | None = 1) -> Callable[[Step], Results]:
    """An operator that works along its attribute `axis` of the first `inputs` inputs, or all."""

    def rule(step: Step) -> Results:
        axes = [step.attribute("axis", default)]
        return _follow(step, [_but(x, axes) for x in step.inputs[:inputs] if x])

    return rule


def _softmax(step: Step) -> Results:
    """Before opset 13 it takes all the axes from `axis` on as one."""
    x, is_old = step[0], step.opset < 13
    axis = _axis(step.attribute("axis", 1 if is_old else -1), x.rank)
    axes = range(axis, x.rank if is_old else axis + 1)
    return _follow(step, [_but(x, axes)], "normalizes over the batch")


def _layer_norm(step: Step) -> Results:
    x = step[0]
    axes = _but(x, range(_axis(step.attribute("axis", -1), x.rank), x.rank))
    return _follow(step, [axes, *_aligned(step, x.rank, 1)], "normalizes over the batch", (1, 2))


def _reduce(step: Step) -> Results:
    x, axes = step[0], step.option("axes", 1)
    if step.node.op_type.startswith("Arg"):
        axes = [step.attribute("axis", 0)]
    if not axes and not step.attribute("noop_with_empty_axes"):
        raise Declined(_REDUCES)
    return _follow(step, [_but(x, axes, step.attribute("keepdims", 1))], _REDUCES)


def _quantize(step: Step) -> Results:
    if step.attribute("block_size"):
        raise Declined("quantizes in blocks, whose number fixes the batch size")
    per_axis = any(x and math.prod(x.shape) != 1 for x in step.inputs[1:])
    axes = _but(step[0], [step.attribute("axis", 1)] * per_axis)
    return _follow(step, [axes], "has a scale for each row of the batch")


def _matmul(step: Step) -> Results:
    a, b, rank = step[0], step[1], step.result().rank
    stacked = max(a.rank, b.rank, 2) - 2
    left = [*range(stacked + 2 - a.rank, stacked + 1), None] if a.rank > 1 else [None]
    right = [*range(stacked + 2 - b.rank, stacked), None, rank - 1] if b.rank > 1 else [None]
    for x, zero_point in zip((a, b), step.inputs[2:], strict=False):
        if x.batch and zero_point and math.prod(zero_point.shape) != 1:
            raise Declined("has a zero point that may differ from row to row")
    return _follow(step, [left, right], _REDUCES, (0, 1))


def _gemm(step: Step) -> Results:
    rank = step[0].rank
    left, right = [*range(rank - 1), None], [None, rank - 1]
    if step.attribute("transA"):
        left[-2:] = left[-2:][::-1]
    if step.attribute("transB"):
        right.reverse()
    return _follow(step, [left, right, *_aligned(step, rank, 2)], _REDUCES, (2,))


def _einsum(step: Step) -> Results:
    terms, arrow, result = step.attribute("equation").replace(" ", "").partition("->")
    if not arrow:
        raise Declined("is not known to keep rows apart unless its equation has a `->`")

    def labels(term: str, rank: int) -> list[str | int]:
        """The axes that an ellipsis stands for are numbered from the last."""
        before, _, after = term.partition("...")
        return [*before, *range(rank - len(before) - len(after), 0, -1), *after]

    kept = labels(result, step.result().rank)
    inputs = [labels(term, step[i].rank) for i, term in enumerate(terms.split(","))]
    maps = [[kept.index(label) if label in kept else None for label in x] for x in inputs]
    return _follow(step, maps, _REDUCES)


def _attention(step: Step) -> Results:
    """The mask broadcasts to (batch, heads, queries, keys)."""
    mask = [[0, None, None, None][4 - x.rank :] if x else () for x in step.inputs[3:4]]
    if any(step.inputs[4:]):
        raise Declined("is not known to keep rows apart when it has a cache")
    return _follow(step, [*(_first(step[i]) for i in range(3)), *mask], broadcast=(3,))


def _recurrent(step: Step) -> Results:
    """The inputs are X, three of weights, the lengths, and the first states."""
    axis = 0 if step.attribute("layout") else 1
    state = [axis if i == axis else None for i in range(3)]
    weights = [[None] * x.rank if x else () for x in step.inputs[1:4]]
    maps = [state, *weights, [axis], state, state]
    batch = _carried(step, maps, "runs along the batch")
    batches = [replace(batch, axis=2 * axis), batch, batch]
    return [step.result(i, batches[i]) if used else None for i, used in enumerate(step.used)]


def _transpose(step: Step) -> Results:
    rank = step[0].rank
    order = [_axis(axis, rank) for axis in step.attribute("perm", range(rank)[::-1])]
    return _follow(step, [[order.index(axis) for axis in range(rank)]])


def _squeeze(step: Step) -> Results:
    if not (axes := step.option("axes", 1)):
        raise Declined("names no axes, and so drops a batch of one")
    return _follow(step, [_but(step[0], axes, keeps=False)], _FIXES)


def _unsqueeze(step: Step) -> Results:
    rank = step.result().rank
    new = {_axis(axis, rank) for axis in step.option("axes", 1)}
    return _follow(step, [[axis for axis in range(rank) if axis not in new]])


def _gather(step: Step) -> Results:
    x, indices = step[0], step[1]
    axis = _axis(step.attribute("axis", 0), x.rank)
    end = axis + indices.rank
    around = [*range(axis), None, *range(end, end + x.rank - axis - 1)]
    return _follow(step, [around, range(axis, end)], "picks rows of the batch")


def _gather_elements(step: Step) -> Results:
    maps = _but(step[0], [step.attribute("axis", 0)]), _but(step[1])
    return _follow(step, maps, "picks rows of the batch")


def _scatter_nd(step: Step) -> Results:
    """The indices address the first `depth` axes. The others are copied whole."""
    x, (*count, depth) = step[0], step[1].shape
    updates = [*[None] * len(count), *range(depth, x.rank)]
    return _follow(step, [_but(x, range(depth)), [None] * step[1].rank, updates])


def _pad(step: Step) -> Results:
    x, pads = step[0], step.option("pads", 1)
    axes = step.option("axes", 3) or range(x.rank)
    padded = (axis for i, axis in enumerate(axes) if any(pads[i :: len(axes)]))
    return _follow(step, [_but(x, padded)], "pads the batch")


def _slice(step: Step) -> Results:
    x, starts = step[0], step.option("starts", 1)
    ends, degrees = step.contents(2) if step.optional(2) else (step.option("ends", 2), None)
    axes = step.option("axes", 3) or range(len(starts))
    strides = step.option("steps", 4) or [1] * len(starts)
    for i, axis in enumerate(axes):
        degree = degrees[i] if degrees else 0
        if x.batch and _axis(axis, x.rank) == x.batch.axis:
            least = {0: _TO_THE_END, 1: x.shape[axis]}.get(degree, math.inf)
            if (starts[i], strides[i]) != (0, 1) or ends[i] < least:
                raise Declined("takes a part of the batch")
        elif degree:
            raise Declined(USES_BATCH_SIZE)
    return _results(step, _batch_of(x))


def _batch_of(x: Value) -> Batch:
    """For an operator whose other inputs are options, all of which its rule has read."""
    if not x.batch:
        raise Declined(USES_BATCH_SIZE)
    return x.batch


def _resize(step: Step) -> Results:
    x, batch = step[0], _batch_of(step[0])
    # With these options a scale of 1 does not leave an axis as it is, or N decides the scales.
    mode = step.attribute("coordinate_transformation_mode")
    rounds_down = step.attribute("nearest_mode", "floor").endswith("floor")
    is_nearest = step.attribute("mode", "nearest") == "nearest"
    if (
        mode == "tf_crop_and_resize"
        or (mode == "tf_half_pixel_for_nn" and not (is_nearest and rounds_down))
        or step.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        raise Declined("has options that are not known to keep rows apart")
    axes = [_axis(axis, x.rank) for axis in step.attribute("axes", range(x.rank))]
    if scales := step.scales():
        is_kept = bool(scales.get(batch.axis, 1) == 1)
    else:
        growing = _growing(step, 3)
        grows = None if growing is None else axes[growing]
        is_kept = grows == (batch.axis if batch.axis in axes else None)
    if not is_kept or step.result().shape[batch.axis] != x.shape[batch.axis]:
        raise Declined("resizes the batch")
    return _results(step, batch)


def _growing(step: Step, i: int) -> int | None:
    """Which of the sizes in input `i` is a multiple of N, if any is."""
    sizes, degrees = step.contents(i)
    if UNKNOWN in degrees or any(n <= 0 for n, d in zip(sizes, degrees, strict=True) if d):
        raise Declined(USES_BATCH_SIZE)
    if sum(degrees) > 1:
        raise Declined(_TWO_AXES)
    return degrees.index(1) if 1 in degrees else None


def _reshape(step: Step) -> Results:
    x, batch = step[0], _batch_of(step[0])
    sizes, axis = step.contents(1)[0], _growing(step, 1)
    if sizes[batch.axis : batch.axis + 1] == [0] and not step.attribute("allowzero"):
        if axis is not None:
            raise Declined(_TWO_AXES)
        axis = batch.axis
    if axis is None:
        if -1 not in sizes:
            raise Declined(_FIXES)
        axis = sizes.index(-1)
        given = (x.shape[i] if n == 0 else n for i, n in enumerate(sizes) if i != axis)
        if math.prod(x.shape) % math.prod(given):
            raise Declined("cuts across rows")
    return _regrouped(step, axis)


def _flatten(step: Step) -> Results:
    before = range(step[0].rank)[: step.attribute("axis", 1)]
    return _regrouped(step, 0 if _batch_of(step[0]).axis in before else 1)


def _regrouped(step: Step, axis: int) -> Results:
    """A reshape whose result grows with N along `axis`.

    In memory the rows take turns, `run` elements at a time, and a reshape does not change that.
    """
    x, batch, y = step[0], _batch_of(step[0]), step.result()
    run, stride = batch.run * math.prod(x.shape[batch.axis + 1 :]), math.prod(y.shape[axis + 1 :])
    if math.prod(x.shape) != math.prod(y.shape) or run % stride or y.shape[axis] % (run // stride):
        raise Declined("cuts across rows")
    return _results(step, Batch(axis, run // stride))


def _expand(step: Step) -> Results:
    x, y, sizes, growing = step[0], step.result(), step.contents(1)[0], _growing(step, 1)
    # It is a broadcast against a tensor of the given shape, whose rows are all alike.
    run = x.batch.run if x.batch else sizes[growing or 0]
    like = Value(x.dtype, tuple(sizes), batch=None if growing is None else Batch(growing, run))
    pair = replace(step, inputs=[x, like])
    if growing is None and not x.batch:
        raise Declined(USES_BATCH_SIZE)
    return _results(step, _carried(pair, _aligned(pair, y.rank), broadcast=(0, 1)))


def _filled(step: Step) -> Results:
    """A ConstantOfShape, or a Tile of a tensor without rows. Each row gets the same elements."""
    axis = _growing(step, len(step.inputs) - 1)
    if axis is None or (step.node.op_type == "Tile" and step[0].degrees is not None):
        raise Declined(USES_BATCH_SIZE)
    return _results(step, Batch(axis, step.result().shape[axis]))


def _tile(step: Step) -> Results:
    if not step[0].batch:
        return _filled(step)
    repeated = (axis for axis, count in enumerate(step.option("repeats", 1)) if count != 1)
    return _follow(step, [_but(step[0], repeated)], "repeats the batch")


def split_to_sequence(step: Step) -> Results:
    """Of any tensor, with rows or not. ONNX infers no type for each part of a sequence."""
    x, lengths = step[0], step.option("split", 1)
    axis = _axis(step.attribute("axis", 0), x.rank)
    keeps = bool(lengths or step.attribute("keepdims", 1))
    if x.degrees is not None:
        raise Declined(USES_BATCH_SIZE)
    batch = x.batch and _carried(step, [_but(x, [axis], keeps)])
    if not lengths or step[1].rank == 0:
        size, length = x.shape[axis], lengths[0] if lengths else 1
        lengths = [min(length, size - start) for start in range(0, size, length)]
    shapes = ((*x.shape[:axis], *[n] * keeps, *x.shape[axis + 1 :]) for n in lengths)
    return [Value(x.dtype, (), parts=tuple(Value(x.dtype, s, batch=batch) for s in shapes))]


RULES: dict[str, Callable[[Step], Results]] = {
    **dict.fromkeys(_UNARY, lambda step: _follow(step, [_but(step[0])])),
    **dict.fromkeys(BROADCASTING, _elementwise),
    **dict.fromkeys(_BY_IMAGE, _by_image),
    **dict.fromkeys(("ArgMax", "ArgMin", *(f"Reduce{kind}" for kind in _REDUCTIONS)), _reduce),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantize),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("LpNormalization", "TopK"), _along(-1)),
    **dict.fromkeys(
        ("CumProd", "CumSum"), lambda step: _follow(step, [_but(step[0], step.option("axis", 1))])
    ),
    "Attention": _attention,
    "Concat": _along(0, inputs=None),
    "ConstantOfShape": _filled,
    "Einsum": _einsum,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Gemm": _gemm,
    "GridSample": lambda step: _follow(step, [_first(step[0]), _first(step[1])]),
    "MeanVarianceNormalization": lambda step: _follow(
        step, [_but(step[0], step.attribute("axes") or [0, 2, 3])], "normalizes over the batch"
    ),
    "Pad": _pad,
    "Reshape": _reshape,
    "ScatterElements": _along(0, inputs=3),
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _along(0),
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": lambda step: _follow(step, [_but(step[0], (-2, -1))]),
    "Unsqueeze": _unsqueeze,
}
