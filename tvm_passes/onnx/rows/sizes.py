"""Arithmetic on the small tensors that hold shapes, some of whose sizes are multiples of N."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ..constants import Evaluator
from .values import UNKNOWN, USES_BATCH_SIZE, Declined, Step, Value

_MOVES = (
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze"),
)
_WIDE = (ir.DataType.INT32, ir.DataType.INT64)
"""The types that hold any size exactly."""


def _compared(a: int, p: int, b: int, q: int) -> int:
    """The answer is fixed if a larger N only takes the two further apart."""
    return 0 if p == q or (a * p - b * q) * (a - b) > 0 else UNKNOWN


_DEGREES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("Abs", "Cast", "Neg"), lambda a, p: p),
    **dict.fromkeys(("Add", "Sub"), lambda a, p, b, q: p if p == q else UNKNOWN),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), _compared),
    "CastLike": lambda a, p, b, q: p,
    "Mul": lambda a, p, b, q: p + q,
    "Div": lambda a, p, b, q: 0 if p == q else 1 if p and a % b == 0 else UNKNOWN,
    "Mod": lambda a, p, b, q: 0 if p and a % b == 0 else UNKNOWN,
    "Where": lambda c, r, a, p, b, q: p if c else q,
}
"""The degree of an elementwise result, from each operand's value at N = 1 and its degree. One of
those degrees is 1, and the others are 0 or 1."""


def measured(step: Step) -> Value:
    """The result of a Shape or a Size."""
    x = step[0]
    degrees = np.array([bool(x.batch and x.batch.axis == i) for i in range(x.rank)], np.int64)
    if step.node.op_type == "Size":
        return Value.of(np.array(math.prod(x.shape), np.int64), np.array(degrees.sum()))
    part = slice(step.attribute("start"), step.attribute("end"))
    return Value.of(np.array(x.shape, np.int64)[part], degrees[part])


def computed(step: Step, evaluator: Evaluator) -> list[Value]:
    """The results of a node that reads sizes and no rows."""
    node, op, arrays = step.node, step.node.op_type, step.arrays
    if arrays is None or op not in (*_MOVES, *_DEGREES, "ReduceProd"):
        raise Declined(USES_BATCH_SIZE)
    results = evaluator(node, arrays)
    assert results is not None
    if op in _DEGREES:
        return [Value.of(results[0], _elementwise(step, results[0]))]
    data = len(arrays) if op == "Concat" else 1
    if any(x and x.degrees is not None for x in step.inputs[data:]):
        raise Declined(USES_BATCH_SIZE)
    degrees = [step[i].all_degrees for i in range(data)]
    if op == "ReduceProd":
        is_whole = results[0].size == 1 and step[0].dtype in _WIDE
        degree = min(degrees[0].sum(), UNKNOWN) if is_whole else UNKNOWN
        return [Value.of(results[0], np.full(results[0].shape, degree))]
    moved = evaluator(node, [*degrees, *arrays[data:]]) or ()
    return [Value.of(*pair) for pair in zip(results, moved, strict=True)]


def _elementwise(step: Step, result: np.ndarray) -> np.ndarray:
    op = step.node.op_type
    keeps_multiples = ir.DataType.from_numpy(result.dtype) in _WIDE

    def degree(y: int, operands: Sequence[int]) -> int:
        highest = max(operands[1::2])
        if highest != 1:
            return highest
        found = _DEGREES[op](*operands)
        if found == 1 and not keeps_multiples:
            return UNKNOWN
        return 0 if found == 1 and y == 0 else found

    pairs = ((x.array, x.all_degrees) for x in step.inputs if x and x.array is not None)
    elements = np.broadcast(result, *(array for pair in pairs for array in pair))
    rows = ([np.asarray(n).item() for n in each] for each in elements)
    return np.array([degree(y, rest) for y, *rest in rows], np.int64).reshape(result.shape)
