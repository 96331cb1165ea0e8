"""Frames: the shapes in which kernels see their tensors, each as a view of the model's own.

A kernel's vectors run along axis 1 of its frame. So tokens, `[batch, tokens, features]`, have the
frame `[1, features, batch * tokens]`, in which a dense layer is a 1x1 convolution, and are stored
in blocks of features as an image is in blocks of channels.
"""

from collections.abc import Sequence

from ..kernels.specs import Shape, View


def along(shape: Shape, axis: int) -> View:
    """With that axis for the channels."""
    rank = len(shape)
    if axis == rank - 1:
        return View.of(shape).grouped((), [axis], range(axis))
    return View.of(shape).grouped(range(axis), [axis], range(axis + 1, rank))


def rows_along_lanes(shape: Shape, axes: Sequence[int], lane_axis: int) -> View:
    """For a norm over `axes`, which become the channels, with `lane_axis` as the fastest."""
    row = sorted(axes, key=lambda axis: axis == lane_axis)
    before = [0] * (lane_axis == 1 < len(shape) - 1 and 0 not in axes)
    others = (axis for axis in range(len(shape)) if axis not in (*axes, *before))
    return View.of(shape).grouped(before, row, others)


def rows_across_lanes(shape: Shape, axes: Sequence[int], lane_axes: Sequence[int]) -> View:
    """For a norm over `axes`, which become the last, with other axes for the channels."""
    others = [axis for axis in range(len(shape)) if axis not in (*axes, *lane_axes)]
    before = [axis for axis in others if axis < lane_axes[0]]
    return View.of(shape).grouped(before, lane_axes, others[len(before) :], axes)


def around(shape: Shape, axis: int, lane_axis: int | None) -> View:
    """`[images, channels, before, axis, after]`. With no axis for the lanes, it is a reshape."""
    lanes = [] if lane_axis is None else [lane_axis]
    images = [0] * (lane_axis == 1 < axis)
    others = [a for a in range(len(shape)) if a not in (*images, *lanes)]
    place = others.index(axis)
    return View.of(shape).grouped(images, lanes, others[:place], [axis], others[place + 1 :])


def _last_two(shape: Shape, is_transposed: bool) -> list[int]:
    return [len(shape) - 2, len(shape) - 1][:: -1 if is_transposed else 1]


def matrices(shape: Shape, batch: Shape, is_transposed: bool = False) -> View:
    """`[matrix, row, column]`, of a tensor whose leading axes broadcast to `batch`."""
    whole = (*batch, *shape[-2:])
    row, column = _last_two(whole, is_transposed)
    return View.broadcasting(shape, whole).grouped(range(len(batch)), [row], [column])


def product(shape: Shape, is_transposed: bool = False) -> View:
    """The result of a `MatMul` or of an `Attention`."""
    batch, (row, column) = range(len(shape) - 2), _last_two(shape, is_transposed)
    return View.of(shape).grouped(batch[-1:], [column], [*batch[:-1], row])
