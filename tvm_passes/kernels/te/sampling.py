"""Reading an image at places that the data chooses.

A place may be anything, NaN included, so each is clamped before it becomes an index.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from itertools import product
from operator import add, mul

from tvm import te

from ..._tvm import Expr, dtype_of, index, tir
from ..tir import functions as fn
from ..tir.builder import Builder
from ..tir.indexing import unravel

MOST_SAMPLES = 1 << 24
"""Along an axis of a bin. A float32 counts no further."""
_CUBIC = -0.75
"""The parameter of the cubic filter, which ONNX takes from PyTorch."""

Tap = tuple[Expr, Expr]
"""A whole coordinate, as a float, and its weight."""


def _between(x: Expr, least: Expr, most: Expr) -> Expr:
    """`least` where `x` is NaN."""
    least, most = fn.like(least, x), fn.like(most, x)
    return fn.let(x, lambda x: tir.Select(x > least, fn.at_most(x, most), least))


def _reflected(x: Expr, low: Expr, high: Expr) -> Expr:
    """`x`, mirrored at `low` and `high` until it lies between them."""
    period = fn.at_least((high - low) * 2.0, 1)

    def folded(distance: Expr) -> Expr:
        return low + tir.abs(distance - tir.floor(distance / period + 0.5) * period)

    return fn.let(x - low, folded)


def _taps(x: Expr, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(tir.nearbyint(x), fn.like(1, x))]
    below = tir.floor(x)
    t = x - below
    if mode == "linear":
        return [(below, 1.0 - t), (below + 1.0, t)]
    a = fn.like(_CUBIC, x)
    near = [((a + 2.0) * d - (a + 3.0)) * d * d + 1.0 for d in (t, 1.0 - t)]
    far = [a * (((d - 5.0) * d + 8.0) * d - 4.0) for d in (t + 1.0, 2.0 - t)]
    return [(below + float(i), w) for i, w in enumerate([far[0], *near, far[1]], -1)]


def grid_sample(
    at: Sequence[Expr], x: te.Tensor, grid: te.Tensor, mode: str, padding: str, align_corners: bool
) -> Expr:
    """One element of ONNX's GridSample. The grid lists the last axis's coordinate first."""
    (image, channel, *position), dtype = at, str(grid.dtype)
    lasts = [(n - 1).astype(dtype) for n in x.shape[2:]]
    margin = 0.0 if align_corners else 0.5

    def padded(place: Expr, last: Expr) -> Expr:
        if padding == "reflection":
            place = _reflected(place, fn.like(-margin, last), last + margin)
        return _between(place, 0, last)

    def place(axis: int) -> Expr:
        unit, last = grid(image, *position, len(lasts) - 1 - axis), lasts[axis]
        pixels = (unit + 1.0) * (last + 2 * margin) * 0.5 - margin
        if padding == "zeros":
            return _between(pixels, -4, last + 4.0)
        # The cubic filter pads each of its taps, and the others the place itself.
        return pixels if mode == "cubic" else padded(pixels, last)

    def term(taps: Sequence[Tap]) -> Expr:
        axes = [(place, last) for (place, _), last in zip(taps, lasts, strict=True)]
        value = x(image, channel, *(padded(*axis).astype("int64") for axis in axes))
        if mode != "nearest":
            value = reduce(mul, (weight for _, weight in taps), value.astype(dtype))
        if padding != "zeros":
            return value
        inside = (tir.And(place > -0.5, place < last + 0.5) for place, last in axes)
        return tir.Select(tir.all(*inside), value, tir.const(0, dtype_of(value)))

    def total(*places: Expr) -> Expr:
        return reduce(add, map(term, product(*(_taps(place, mode) for place in places))))

    return fn.lets([*map(place, range(len(lasts)))], total)


def _over_bins(one_bin: Callable[..., None]) -> Callable[..., te.Tensor]:
    """Makes `one_bin(code, out, at, buffers, bins, ...)`, which fills one element of
    `[box, channel, *bins]`, into a TE compute of images, boxes and the boxes' image numbers."""

    def compute(*tensors: te.Tensor, bins: Sequence[int], **options: object) -> te.Tensor:
        x, boxes, _ = tensors
        shape = [boxes.shape[0], x.shape[1], *map(index, bins)]

        def loops(inputs: Sequence[tir.Buffer], outputs: Sequence[tir.Buffer]) -> tir.Stmt:
            code = Builder(scope="local")
            with code.loop(math.prod(shape), tir.ForKind.PARALLEL) as i:
                one_bin(code, outputs[0], unravel(i, shape), inputs, bins, **options)
            return code.close()

        return te.extern(shape, list(tensors), loops, dtype=str(x.dtype), name="regions")

    return compute


@_over_bins
def roi_align(
    code: Builder,
    out: tir.Buffer,
    at: tuple[Expr, ...],
    buffers: Sequence[tir.Buffer],
    bins: Sequence[int],
    scale: float,
    samples: int,
    is_shifted: bool,
) -> None:
    """The mean of a grid of bilinear samples in each bin.

    With `samples` 0 there is about one to a pixel. One that is over a pixel outside the image is 0,
    so the loops leave out the far ones, and a huge box takes no longer than the image.
    """
    (x, boxes, images), (box, channel, *position) = buffers, at
    hold, dtype, counts = code.hold, str(out.dtype), []

    def sampler(axis: int) -> Callable[[], AbstractContextManager[list[Tap]]]:
        corners = (boxes[box, k] * tir.const(scale, dtype) for k in (1 - axis, 3 - axis))
        start, end = (corner - 0.5 * is_shifted for corner in corners)
        size = x.shape[2 + axis].astype(dtype)
        extent = end - start if is_shifted else fn.at_least(end - start, 1)
        width = hold(extent / float(bins[axis]))
        count = fn.like(samples, width) if samples else _between(tir.ceil(width), 0, MOST_SAMPLES)
        counts.append(count := hold(count))
        origin = hold(start + position[axis].astype(dtype) * width)
        first, past = fn.like(0, width), count
        if not samples:
            first = hold(_between(tir.floor((-2.0 - origin) * count / width), 0, count))
            past = _between(tir.ceil((size + 1.0 - origin) * count / width), 0, count)

        @contextmanager
        def each_sample() -> Iterator[list[Tap]]:
            with code.loop(hold((past - first).astype("int64"))) as i:
                place = hold(origin + (first + i.astype(dtype) + 0.5) * width / count)
                taps = _taps(hold(_between(place, 0, size - 1.0)), "linear")
                with code.when(tir.And(place >= -1.0, place <= size)):
                    yield [(hold(fn.at_most(p, size - 1.0).astype("int64")), w) for p, w in taps]

        return each_sample

    each_row, each_column = sampler(0), sampler(1)
    code.assign(out, at, tir.const(0, dtype))
    with each_row() as rows, each_column() as columns:
        terms = (x[images[box], channel, i, j] * (v * w) for i, v in rows for j, w in columns)
        code.assign(out, at, out[at] + reduce(add, terms))
    code.assign(out, at, out[at] / fn.at_least(counts[0] * counts[1], 1))


@_over_bins
def max_roi_pool(
    code: Builder,
    out: tir.Buffer,
    at: tuple[Expr, ...],
    buffers: Sequence[tir.Buffer],
    bins: Sequence[int],
    scale: float,
) -> None:
    """The maximum of the whole pixels in each bin, or 0 if none is in the image, as in Caffe."""
    (x, boxes, images), (box, channel, *position), hold = buffers, at, code.hold

    def nearest(corner: Expr) -> Expr:
        """Ties go away from zero."""
        scaled = corner * fn.like(scale, corner)
        return tir.Select(scaled < 0, tir.ceil(scaled - 0.5), tir.floor(scaled + 0.5))

    def span(axis: int) -> tuple[Expr, Expr]:
        start, end = (hold(nearest(boxes[box, k])) for k in (2 - axis, 4 - axis))
        width = hold(fn.at_least(end - start + 1.0, 1) / float(bins[axis]))
        i, size = (n.astype(dtype_of(start)) for n in (position[axis], x.shape[2 + axis]))
        edges = tir.floor(i * width), tir.ceil((i + 1.0) * width)
        first, past = (hold(_between(start + e, 0, size).astype("int64")) for e in edges)
        return first, past - first

    (top, height), (left, width) = span(0), span(1)
    lowest, zero = (tir.const(n, out.dtype) for n in (-math.inf, 0))
    code.assign(out, at, tir.Select(tir.And(height > 0, width > 0), lowest, zero))
    with code.loops(height, width) as (i, j):
        code.assign(out, at, fn.maximum(out[at], x[images[box], channel, top + i, left + j]))
