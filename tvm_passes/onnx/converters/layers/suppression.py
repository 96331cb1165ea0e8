"""NonMaxSuppression. TVM's converter returns rows past the last box that was selected."""

from __future__ import annotations

import numpy as np
import tvm
from tvm import relax

from ....kernels.tir.suppression import suppression
from ...node import Node, const, int64


def non_max_suppression(node: Node) -> relax.Expr:
    op, emit = relax.op, node.builder.emit
    sizes, classes = node.shape(0), node.shape(1)
    if len(sizes) != 3 or len(classes) != 3 or sizes != (classes[0], classes[2], 4):
        raise node.error(f"has boxes {sizes} that do not fit its scores {classes}")

    def setting(i: int, default: float, dtype: str) -> relax.Expr:
        return emit(op.reshape(node.input(i), ())) if node.has(i) else const(default, dtype)

    known = node.values[2] if node.has(2) else np.zeros((), np.int64)
    most = min(known.item(), sizes[1]) if isinstance(known, np.ndarray) else sizes[1]
    if most <= 0 or 0 in classes:
        return int64(np.zeros((0, 3)))
    a, b = (emit(op.strided_slice(node.input(0), [2], [i], [i + 2])) for i in (0, 2))
    if node.attribute("center_point_box"):
        half = emit(op.multiply(b, const(0.5, np.float32)))
        a, b = emit(op.subtract(a, half)), emit(op.add(a, half))
    arguments = [emit(op.concat([op.minimum(a, b), op.maximum(a, b)], 2)), node.input(1)]
    arguments += map(setting, (2, 3, 4), (0, 0, -np.inf), ("int64", "float32", "float32"))
    kernel = node.builder.add_func(suppression(*classes, most), "tvm_passes_suppression")
    last = classes[0] * classes[1] * most
    rows = emit(relax.call_tir(kernel, arguments, relax.TensorType([last + 1, 3], "int64")))
    ends = op.reshape(op.strided_slice(rows, [0, 1], [last, 0], [last + 1, 2]), [2])
    selected = emit(op.dynamic_strided_slice(rows, int64([0, 0]), ends, int64([1, 1])))
    count = tvm.tirx.Var("boxes", "int64")
    return node.builder.match_cast(selected, relax.TensorType([count, 3], "int64"))
