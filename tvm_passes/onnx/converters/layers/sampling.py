"""Reading an image at places that the data chooses: grids and regions of interest."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from tvm import relax, te

from ....kernels.te import sampling
from ...node import Node, const, is_empty, take, unless
from ..dynamic import size_along
from ..guards import checked_indices

op = relax.op
_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_ROI_HALF_PIXEL = 16
"""From this opset, RoiAlign shifts its boxes by half a pixel unless it is told not to."""


def grid_sample(node: Node) -> relax.Expr:
    dims, rank = node.dims(0), node.rank(0) - 2
    if rank < 1 or node.rank(1) != rank + 2:
        raise node.error("needs an input and a grid of the same rank, 3 or more")
    mode = node.choice("mode", "linear", "nearest", "cubic", *_OLD_MODES)
    element = partial(
        sampling.grid_sample,
        mode=_OLD_MODES.get(mode, mode),
        padding=node.choice("padding_mode", "zeros", "border", "reflection"),
        align_corners=bool(node.attribute("align_corners")),
    )
    if is_empty(dims[2:]):
        raise node.error("has an empty image")
    is_integer = "int" in node.dtype(0)
    wide = "float64" if is_integer or "float64" in map(node.dtype, (0, 1)) else "float32"
    spatial = node.dims(1)[1:-1]
    grid = node.matched(op.astype(node.input(1), wide), [dims[0], *spatial, rank])
    x = node.input(0) if is_integer and mode == "nearest" else node.widened()
    y = node.compute("grid_sample", (*dims[:2], *spatial), element, x, grid)
    return node.narrowed(y)


def affine_grid(node: Node) -> relax.Expr:
    """Each point of a regular grid, as `(x, y, 1)`, times the transposed matrix."""
    images, _, *spatial = sizes = node.integers(1, "size") or [0, 0]
    rank = len(spatial)
    if rank not in (2, 3) or min(sizes) < 0 or node.rank(0) != 3:
        raise node.error(f"has matrices {node.dims(0)} that do not fit the size {sizes}")
    if node.attribute("align_corners"):
        lines = [np.linspace(-1, 1, n) for n in spatial]
    else:
        lines = [(2 * np.arange(n) + 1) / n - 1 for n in spatial]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(spatial)], -1)
    rows = const(points.reshape(-1, rank + 1), node.wide)
    matrices = node.matched(node.widened(), [images, rank, rank + 1])
    y = op.matmul(rows, op.permute_dims(matrices, [0, 2, 1]))
    return node.narrowed(op.reshape(y, [images, *spatial, rank]))


def _pooled(node: Node, kernel: Callable[..., te.Tensor], *regions: relax.Expr) -> relax.Expr:
    name = f"tvm_passes_{node.source.op_type}"
    if is_empty(node.dims(0)[2:]):
        raise node.error("has an empty image")
    inputs = node.widened(), *map(node.let, regions)
    return node.narrowed(node.builder.call_te(kernel, *inputs, primfunc_name_hint=name))


def _boxes(node: Node, columns: int, bins: tuple[int, ...]) -> relax.Expr:
    if node.rank(0) != 4 or node.rank(1) != 2 or len(bins) != 2 or min(bins) < 1:
        raise node.error("needs an input of rank 4, a matrix of boxes and two sizes above 0")
    return node.matched(node.widened(1), [node.dims(1)[0], columns])


def roi_align(node: Node) -> relax.Expr:
    if node.choice("mode", "avg", "max") == "max":
        raise node.error("cannot be imported in max mode, where runtimes depart from the spec")
    bins = node.attribute("output_height", 1), node.attribute("output_width", 1)
    boxes, modes = _boxes(node, 4, bins), ["half_pixel", "output_half_pixel"]
    modes = modes if node.opset >= _ROI_HALF_PIXEL else modes[::-1]
    if not 0 <= (samples := node.attribute("sampling_ratio", 0)) <= sampling.MOST_SAMPLES:
        raise node.error(f"needs a sampling_ratio from 0 to {sampling.MOST_SAMPLES:,}")
    kernel = partial(
        sampling.roi_align,
        bins=bins,
        scale=node.attribute("spatial_scale", 1.0),
        samples=samples,
        is_shifted=node.choice("coordinate_transformation_mode", *modes) == "half_pixel",
    )
    images = node.matched(checked_indices(node, 2, 0, signed=False), node.dims(1)[:1])
    return _pooled(node, kernel, boxes, images)


def max_roi_pool(node: Node) -> relax.Expr:
    """The first column of a box is the number of its image."""
    boxes = _boxes(node, 5, bins := tuple(node.attribute("pooled_shape")))
    count = op.astype(size_along(node, 0, 0), node.wide)
    column = node.let(take(boxes, 0, 1))
    is_outside = op.logical_not(op.logical_and(column > node.number(-1), column < count))
    images = unless(node, op.astype(column, "int64"), is_outside, "has an index out of range")
    kernel = partial(sampling.max_roi_pool, bins=bins, scale=node.attribute("spatial_scale", 1.0))
    return _pooled(node, kernel, boxes, images)
