"""Non-maximum suppression."""

from __future__ import annotations

import math

from ..._tvm import Expr, PrimFunc, allocating, index, sealed, tir
from ..kernel import CPU_ONLY
from .statements import loop, store, tensor, when


def suppression(images: int, classes: int, boxes: int, most: int) -> PrimFunc:
    """Takes corners as (low, low, high, high), scores, and the settings. Selects `most` at most.

    Each row of the result is (image, class, box). A last row is the shape of those that are used.
    """
    corners = tensor("corners", "float32", images, boxes, 4)
    scores = tensor("scores", "float32", images, classes, boxes)
    wanted = tensor("wanted", "int64")
    most_overlap, least_score = tensor("overlap", "float32"), tensor("score", "float32")
    out = tensor("selected", "int64", (last := images * classes * most) + 1, 3)
    left, best = tensor("left", "float32", boxes), tensor("best", "int64", 1)
    gone, count = tir.const(-math.inf, "float32"), out[last, 0]

    def suppresses(image: Expr, i: Expr, j: Expr) -> Expr:
        a, b = ([corners[image, box, k] for k in range(4)] for box in (i, j))
        height, width = (tir.min(a[k + 2], b[k + 2]) - tir.max(a[k], b[k]) for k in range(2))
        first, second = ((c[2] - c[0]) * (c[3] - c[1]) for c in (a, b))
        overlap = height * width / (first + second - height * width)
        return tir.all(height > 0, width > 0, overlap > most_overlap[()])

    def one_class(image: Expr, kind: Expr) -> tir.Stmt:
        def compete(i: Expr) -> tir.Stmt:
            return when(left[i] > left[best[0]], store(best, [0], i))

        def enter(i: Expr) -> tir.Stmt:
            score = scores[image, kind, i]
            return store(left, [i], tir.Select(score > least_score[()], score, gone))

        def drop(i: Expr) -> tir.Stmt:
            return when(left[i] > gone, when(suppresses(image, best[0], i), store(left, [i], gone)))

        def select(number: Expr) -> tir.Stmt:
            return when(
                tir.all(number < wanted[()], left[best[0]] > gone),
                *(store(out, (count, k), x) for k, x in enumerate((image, kind, best[0]))),
                store(out, (last, 0), count + 1),
                store(left, [best[0]], gone),
                loop(boxes, drop),
                best_of_all(),
            )

        def best_of_all() -> tir.Stmt:
            return tir.stmt_seq(store(best, [0], index(0)), loop(boxes, compete))

        return tir.stmt_seq(loop(boxes, enter), best_of_all(), loop(most, select))

    body = tir.stmt_seq(
        store(out, (last, 0), index(0)),
        store(out, (last, 1), index(3)),
        loop(images, lambda image: loop(classes, lambda kind: one_class(image, kind))),
    )
    arguments = [corners, scores, wanted, most_overlap, least_score, out]
    func = tir.PrimFunc(arguments, allocating([left, best], body))
    return sealed(func).with_attr(CPU_ONLY, "NonMaxSuppression")
