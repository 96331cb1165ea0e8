"""Non-maximum suppression."""

from __future__ import annotations

import math

from ..._tvm import Expr, PrimFunc, index, sealed, tir
from ..kernel import CPU_ONLY
from ..specs import Array
from .builder import Builder


def suppression(images: int, classes: int, boxes: int, most: int) -> PrimFunc:
    """Takes corners as (low, low, high, high), scores, and the settings. Selects `most` at most.

    Each row of the result is (image, class, box). A last row is the shape of those that are used.
    """
    code, last, gone = Builder(), images * classes * most, tir.const(-math.inf, "float32")
    corners = code.argument(Array((images, boxes, 4), "float32"), "corners")
    scores = code.argument(Array((images, classes, boxes), "float32"), "scores")
    settings = [Array((), dtype) for dtype in ("int64", "float32", "float32")]
    wanted, most_overlap, least_score = (each() for each in code.arguments(settings, "setting"))
    out = code.argument(Array((last + 1, 3), "int64"), "selected")
    left, best, count = code.local(boxes, "float32"), code.local(1, "int64"), out(last, 0)

    def suppresses(image: Expr, i: Expr, j: Expr) -> Expr:
        a, b = ([corners(image, box, k) for k in range(4)] for box in (i, j))
        height, width = (tir.min(a[k + 2], b[k + 2]) - tir.max(a[k], b[k]) for k in range(2))
        first, second = ((c[2] - c[0]) * (c[3] - c[1]) for c in (a, b))
        overlap = height * width / (first + second - height * width)
        return tir.all(height > 0, width > 0, overlap > most_overlap)

    def find_best() -> None:
        code.set(best, 0, index(0))
        with code.loop(boxes) as i, code.when(left[i] > left[best[0]]):
            code.set(best, 0, i)

    code.store(out, (last, 0), index(0))
    code.store(out, (last, 1), index(3))
    with code.loops(images, classes) as (image, kind):
        with code.loop(boxes) as i:
            score = scores(image, kind, i)
            code.set(left, i, tir.Select(score > least_score, score, gone))
        find_best()
        with code.loop(most) as number, code.when(tir.all(number < wanted, left[best[0]] > gone)):
            for k, x in enumerate((image, kind, best[0])):
                code.store(out, (count, k), x)
            code.store(out, (last, 0), count + 1)
            code.set(left, best[0], gone)
            with (
                code.loop(boxes) as i,
                code.when(left[i] > gone),
                code.when(suppresses(image, best[0], i)),
            ):
                code.set(left, i, gone)
            find_best()
    return sealed(code.function()).with_attr(CPU_ONLY, "NonMaxSuppression")
