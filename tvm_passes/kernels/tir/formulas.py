"""The code of a spec's prologue, remaps and epilogue, for one element."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._tvm import Expr, index, tir
from ..specs import FLOATS, Array, Formula, Remap, Shape, Source, widened
from ..specs.formula import ROUNDINGS, Step
from ..specs.source import InsertZeros, Repeat, Subsample
from . import functions as fn
from .builder import Builder, Memory
from .floats import difference, hidden_zero
from .indexing import Point, clamped

OPERATORS: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: a + b,
    "subtract": difference,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "maximum": fn.maximum,
    "minimum": fn.minimum,
    "power": lambda a, b: fn.let(b, lambda exponent: tir.power(a, exponent)),
    "negative": lambda x: -x,
    "square": lambda x: x * x,
    "abs": tir.abs,
    "sqrt": tir.sqrt,
    "rsqrt": lambda x: fn.like(1, x) / tir.sqrt(x),
    "log": tir.log,
    "exp": fn.exp,
    "erf": fn.erf,
    "tanh": fn.tanh,
    "sigmoid": fn.sigmoid,
    "silu": lambda x: x * fn.sigmoid(x),
    "gelu": fn.gelu,
    "relu": lambda x: fn.at_least(x, 0),
    "at_least": fn.at_least,
    "at_most": fn.at_most,
    "leaky_relu": lambda x, slope: tir.Select(x < 0, x * slope, x),
}
"""Each takes and returns values of the `widened` dtype."""


def constant(value: float, dtype: str) -> Expr:
    return tir.const(value if dtype in FLOATS else int(value), dtype)


def rounding(formula: Formula, step: Step, x: Expr) -> Expr:
    low, high = (tir.const(formula.steps[arg].value, "float32") for arg in step.args[1:])
    return fn.whole_number(x, low, high, int(step.value), step.dtype, step.op == "round_small")


def evaluate(
    formula: Formula, operands: Sequence[Memory], point: Point, result: Expr = None
) -> Expr:
    """The value at `point`, in the `widened` dtype. `result` is what the kernel itself computed."""
    values: list[Expr] = []
    bindings: list[tuple[Expr, Expr]] = []
    for number, step in enumerate(formula.steps):
        # TVM mistypes temporaries of bool, which it stores as bytes.
        dtype = "int32" if step.dtype == "bool" else widened(step.dtype)
        args = [values[arg] for arg in step.args]
        if step.op == "constant":
            is_float_zero = not step.value and dtype in FLOATS
            values.append((hidden_zero if is_float_zero else constant)(step.value, dtype))
            continue
        if step.op == "operand":
            value = operands[int(step.value)].read(point)
            value = value.astype(dtype) if step.dtype == "bool" else value
        elif step.op == "lookup":
            value = operands[int(step.value)].at(args[0].astype("int64"))
        elif step.op == "result":
            value = result.astype(dtype)
        elif step.op == "cast":
            # A kernel may have summed whole numbers as floats, and then nothing is converted.
            source = formula.steps[step.args[0]]
            is_sum = (source.op, source.dtype) == ("result", "int32")
            value = (result if is_sum else args[0]).astype(step.dtype).astype(dtype)
        elif step.op in ROUNDINGS:
            value = rounding(formula, step, args[0])
        elif step.op == "where":
            value = tir.Select(args[0] > 0, *args[1:])
        else:
            value = OPERATORS[step.op](*args)
        # An operator may mention its argument twice; a name keeps the tree linear.
        values.append(tir.Var(f"step{number}", dtype))
        bindings.append((values[-1], value))
    body = bindings.pop()[1]
    for name, value in reversed(bindings):
        body = tir.Let(name, value, body)
    return body


class Output:
    """A kernel's output and its epilogue. Making one declares the arguments for both."""

    def __init__(self, code: Builder, epilogue: Formula, like: Array, shape: Shape = ()) -> None:
        """The output has the layout of `like`, and its shape unless another is given.
        A view is written as it is."""
        self.code, self.epilogue = code, epilogue
        self.array = like if like.placement else like.like(shape or like.shape, epilogue.dtype)
        self.operands = code.arguments(epilogue.operands, "y")
        self.memory = code.argument(self.array, "output")

    def write(self, point: Point, result: Expr) -> None:
        self.code.write(self.memory, point, evaluate(self.epilogue, self.operands, point, result))


def _origin(remap: Remap, axis: int, size: int, i: Expr) -> tuple[Expr, list[Expr]]:
    """The coordinate that element `i` is read from, and the conditions for it not to be fill."""
    match remap:
        case Repeat():
            return i // remap.factors[axis], []
        case Subsample():
            return i * remap.strides[axis], []
        case InsertZeros():
            stride = remap.strides[axis]
            return i // stride, [(i % stride).equal(0)] * (stride > 1)
    before, after = remap.widths[axis]
    i, last = i - before, index(size - 1)
    if remap.mode == "constant" or max(before, after) <= 0:
        return i, [i >= 0] * (before > 0) + [i < size] * (after > 0)
    if remap.mode == "wrap":
        return i % size, []
    if remap.mode == "edge" or size == 1:
        return clamped(i, last), []
    i = i % (2 * last) if max(before, after) >= size else tir.max(i, -i)
    return tir.min(i, 2 * last - i), []


def locate(source: Source, point: Point) -> tuple[Point, list[tuple[Expr, float]]]:
    """The point of the source's formula that `point` shows, and the guards for that, outermost
    first. Each guard is a condition, and the value to take if it fails."""
    if not source.remaps:
        return point, []
    n, channel, *position = point.spelled_out()
    guards = []
    for remap, sizes in zip(source.remaps[::-1], source.spatial_shapes()[-2::-1], strict=True):
        origins = [_origin(remap, a, sizes[a], i) for a, i in enumerate(position)]
        position = [i for i, _ in origins]
        if conditions := [c for _, per_axis in origins for c in per_axis]:
            guards.append((tir.all(*conditions), remap.fill))
    return Point((n, channel, *position)), guards


def read_source(source: Source, operands: Sequence[Memory], point: Point) -> Expr:
    """The value at `point`, in the `widened` dtype."""
    origin, guards = locate(source, point)
    value = evaluate(source.formula, operands, origin)
    for inside, fill in reversed(guards):
        value = tir.if_then_else(inside, value, constant(fill, widened(source.dtype)))
    return value
