"""One ONNX node, as a converter sees it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
import tvm
from numpy.typing import DTypeLike
from tvm import relax, te

from .. import limits
from .._tvm import Expr, PrimFunc, index, tir
from ..errors import Error
from ..kernels.guard import guard
from ..kernels.tir.open_sizes import OpenSizes
from ..relax.constants import to_relax
from ..relax.values import NARROW_FLOATS, cast, dtype, static_shape
from .inference import Operand, type_of
from .spec import described, name_of

Value: TypeAlias = np.ndarray | relax.Expr | tuple[Any, ...] | None
"""An array if it is known at compile time. A sequence is a tuple of values. None is an optional
that is empty, or an input that is left out."""
Dim: TypeAlias = Any
"""An int, or an expression if the size depends on the data."""


def as_expr(value: Value) -> relax.Expr:
    if value is None:
        raise Error("an optional that is empty stands where a tensor is needed")
    if isinstance(value, tuple):
        return relax.Tuple([*map(as_expr, value)])
    return to_relax(value) if isinstance(value, np.ndarray) else value


def dims_of(value: Value) -> tuple[Dim, ...]:
    if isinstance(value, np.ndarray):
        return value.shape
    sizes = as_expr(value).ty.shape.values
    return tuple(int(n) if isinstance(n, tir.IntImm) else n for n in sizes)


def dtype_of(value: Value) -> str:
    return value.dtype.name if isinstance(value, np.ndarray) else dtype(as_expr(value))


def as_operand(value: Value) -> Operand | None:
    """What ONNX's inference is told of a tensor. None for any other value."""
    if not isinstance(value, relax.Expr):
        return value if isinstance(value, np.ndarray) else None
    return type_of(np.dtype(dtype(value)), fixed(dims_of(value)))


def const(values: object, dtype: DTypeLike) -> relax.Expr:
    return to_relax(np.asarray(values, dtype))


def int64(values: object) -> relax.Expr:
    return const(values, np.int64)


def take(x: relax.Expr, indices: object, axis: int = 0) -> relax.Expr:
    """The elements of `x` at constant indices, which are clipped to the axis."""
    return relax.op.take(x, int64(indices), axis, "clip")


@dataclass(frozen=True, eq=False)
class Node:
    source: ir.Node
    values: list[Value]
    opset: int
    builder: relax.BlockBuilder
    roundings: set[relax.Var]
    """The casts that `narrowed` has made in this model."""
    open_sizes: OpenSizes
    formulas: dict[relax.Expr, np.ndarray]
    """The elements of each tensor that is computed from shapes, as expressions in their sizes."""

    def __str__(self) -> str:
        return described(self.source)

    def error(self, problem: str) -> Error:
        return Error(f"{self} {problem}")

    # Attributes and inputs

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.source.attributes.get(name)
        return default if attribute is None else attribute.value

    def choice(self, name: str, *allowed: str) -> str:
        """A string attribute that must be one of `allowed`. The first is the default."""
        if (word := self.attribute(name, allowed[0])) not in allowed:
            raise self.error(f"has the unknown {name} {word!r}")
        return str(word)

    def dtype_attribute(self, name: str, default: str = "") -> str:
        number = self.attribute(name)
        return onnx.helper.tensor_dtype_to_np_dtype(number).name if number else default

    def has(self, i: int) -> bool:
        return i < len(self.values) and self.values[i] is not None

    def has_output(self, i: int) -> bool:
        return i < len(self.source.outputs) and bool(self.source.outputs[i].name)

    def input(self, i: int) -> relax.Expr:
        return as_expr(self.values[i])

    def dtype(self, i: int) -> str:
        return dtype_of(self.values[i])

    def cast(self, i: int, to: str) -> relax.Expr:
        return cast(self.input(i), self.dtype(i), to)

    def dims(self, i: int) -> tuple[Dim, ...]:
        return dims_of(self.values[i])

    def rank(self, i: int) -> int:
        return len(self.dims(i))

    def is_static(self, i: int) -> bool:
        return all(isinstance(n, int) for n in self.dims(i))

    def is_constant(self, i: int) -> bool:
        """Whether input `i` is known at compile time, or is left out."""
        return not self.has(i) or isinstance(self.values[i], np.ndarray)

    def shape(self, i: int) -> tuple[int, ...]:
        if not self.is_static(i):
            raise self.error("has an input whose shape depends on the data")
        return self.dims(i)

    def axis(self, axis: int, rank: int | None = None) -> int:
        """An axis counted from the front. The rank is the first input's unless it is given."""
        rank = self.rank(0) if rank is None else rank
        if not -rank <= axis < rank:
            raise self.error(f"has the axis {axis}, for a tensor of rank {rank}")
        return int(axis % rank)

    def axes(self, given: Sequence[int], rank: int | None = None) -> list[int]:
        axes = [self.axis(axis, rank) for axis in given]
        if len(set(axes)) < len(axes):
            raise self.error(f"names an axis twice, in {list(given)}")
        return axes

    def constant(self, i: int, what: str) -> np.ndarray | None:
        """An input that must be known at compile time. None if it is left out or empty."""
        if not self.has(i):
            return None
        if not isinstance(value := self.values[i], np.ndarray):
            raise self.error(f"must have constant {what}")
        return value if value.size else None

    def integers(self, i: int, name: str) -> list[int]:
        """What newer opsets take as input `i`, and older ones as an attribute. May be empty."""
        given = self.attribute(name, self.constant(i, name))
        return [] if given is None else np.ravel(given).tolist()

    def elements(self, i: int) -> list[Dim]:
        """What is known of each integer of a small input: an int, a formula, or else None."""
        if (count := math.prod(self.shape(i))) > 2 * limits.RANK:
            raise self.error(f"has {count:,} numbers where it needs one or two for each axis")
        value = self.values[i]
        known = value if isinstance(value, np.ndarray) else self.formulas.get(value)
        return [None] * count if known is None else known.ravel().tolist()

    def most(self, size: Dim) -> int:
        """The largest that a size can be. None stands for one of which nothing is known."""
        return limits.ELEMENTS if size is None else self.open_sizes.most(size)

    def sizes(self, i: int) -> relax.Expr:
        """The shape as a tensor, even if it depends on the data."""
        if self.is_static(i):
            return int64(self.shape(i))
        return self._as_tensor(self.builder.emit(relax.op.shape_of(self.input(i))))

    def _as_tensor(self, shape: relax.Var) -> relax.Expr:
        sizes = self.builder.emit(relax.op.shape_to_tensor(shape))
        return self.builder.match_cast(sizes, relax.TensorType([shape.ty.ndim], "int64"))

    # Arithmetic in the working dtype

    @property
    def wide(self) -> str:
        """The dtype that arithmetic on the first input is done in."""
        return "float32" if self.dtype(0) in NARROW_FLOATS else self.dtype(0)

    def widened(self, i: int = 0) -> relax.Expr:
        return self.let(self.cast(i, self.wide))

    def number(self, value: float) -> relax.Expr:
        return const(value, self.wide)

    def narrowed(self, y: relax.Expr, to: str = "") -> relax.Expr:
        """`y` cast to `to`, or the first input's dtype. Later arithmetic may read it unrounded."""
        if dtype(y := self.named(y)) == (to := to or self.dtype(0)):
            return y
        self.roundings.add(rounded := self.emit(relax.op.astype(y, to)))
        return rounded

    # Results

    def let(self, expr: relax.Expr) -> relax.Expr:
        """`expr` bound to a variable, so that it has a type and can be used in several places."""
        return self.emit(expr) if isinstance(expr, relax.Call) else expr

    def compute(
        self, name: str, shape: Sequence[Dim], element: Callable[..., Expr], *inputs: relax.Expr
    ) -> relax.Expr:
        """A tensor whose value at `index` is `element(index, *inputs)`, given TE's tensors."""

        def tensor(sizes: Sequence[Dim], *tensors: te.Tensor) -> te.Tensor:
            return te.compute(sizes, lambda *at: element(at, *tensors), name=name)

        arguments = [*map(index, shape)], *map(self.let, inputs)
        return self.let(self.builder.call_te(tensor, *arguments, primfunc_name_hint=name))

    def called(
        self, name: str, kernel: PrimFunc, inputs: Sequence[relax.Expr], ty: Any
    ) -> relax.Expr:
        """What one of our kernels gives, which has the type `ty`, or a list of types."""
        function = self.builder.add_func(kernel, f"tvm_passes_{name}")
        return self.let(relax.call_tir(function, [*map(self.let, inputs)], ty))

    def map(self, name: str, function: Callable[..., Expr], *inputs: relax.Expr) -> relax.Expr:
        """`function` of the inputs' elements, which broadcast."""
        given = [*map(self.let, inputs)]
        shape = broadcast([*map(dims_of, given)])

        def element(at: Sequence[Expr], *tensors: te.Tensor) -> Expr:
            return function(*(x(*broadcast_index(x, at)) for x in tensors))

        return self.compute(name, shape, element, *given)

    def emit(self, expr: relax.Expr) -> relax.Var:
        """Bind `expr` under exactly the node's name, so that reports can use the name."""
        expr = self.builder.normalize(expr)
        var = relax.Var(name_of(self.source), expr.ty)
        self.builder.emit_normalized(relax.VarBinding(var, expr))
        return var

    def named(self, expr: relax.Expr) -> relax.Var:
        return expr if isinstance(expr, relax.Var) else self.emit(expr)

    def settle(self, sizes: Mapping[int, Dim]) -> None:
        """Give these axes of the first input these sizes, where their own depend on the data."""
        dims = list(self.dims(0))
        for axis, size in sizes.items():
            dims[axis] = dims[axis] if isinstance(dims[axis], int) else size
        if not self.is_static(0):
            self.values[0] = self.matched(self.input(0), dims)

    def result(self, value: Value) -> Value:
        """`value` as later nodes get it: a name for each size, and a constant if it is empty."""
        if not isinstance(value, relax.Expr):
            return tuple(map(self.result, value)) if isinstance(value, tuple) else value
        var = self.named(value)
        if isinstance(var.ty, tvm.ir.TupleType):
            fields = (relax.TupleGetItem(var, i) for i in range(len(var.ty.fields)))
            return tuple(map(self.result, fields))
        if 0 in (static_shape(var.ty) or ()):
            return np.zeros(dims_of(var), dtype(var))
        if isinstance(var.ty.shape, relax.ShapeExpr):
            return var
        if var.ty.ndim < 0:
            raise self.error("has a result whose rank depends on the data")
        return self.matched(var, [self.open_sizes.new() for _ in range(var.ty.ndim)])

    def matched(self, x: relax.Expr, dims: Sequence[Dim]) -> relax.Expr:
        """`x`, which must have these sizes. Those that depend on the data are checked when run."""
        x = self.let(x)
        if isinstance(x.ty.shape, relax.ShapeExpr):
            axes = list(zip(dims_of(x), dims, strict=False))
            fixed = ((m, n) for m, n in axes if type(m) is type(n) is int)
            if x.ty.ndim != len(dims) or any(m != n for m, n in fixed):
                raise self.error(f"needs an input of shape {tuple(dims)}, not {dims_of(x)}")
            if all(is_same(m, n) for m, n in axes):
                return x
            if not all(isinstance(n, int) or is_same(m, n) for m, n in axes):
                return self._copied_as(x, dims)
        return self.builder.match_cast(x, relax.TensorType([*dims], dtype(x)))

    def _copied_as(self, x: relax.Expr, dims: Sequence[Dim]) -> relax.Expr:
        """A checked copy. TVM drops a match_cast to a symbolic size, taking it for a definition."""
        shapes = (relax.ShapeExpr([*map(index, each)]) for each in (dims_of(x), dims))
        differs = relax.op.not_equal(*(self._as_tensor(self.builder.emit(s)) for s in shapes))
        x = unless(self, x, differs, "has inputs whose shapes do not fit")
        return self.cropped("matched", x, dims)

    def cropped(self, name: str, x: relax.Expr, dims: Sequence[Dim]) -> relax.Expr:
        """A copy of the start of each axis of `x`, which must be at least as long as `dims`."""
        return self.compute(name, dims, lambda at, x: x(*at), x)


def unless(node: Node, x: relax.Expr, is_bad: relax.Expr, problem: str) -> relax.Expr:
    """`x`, after a check that fails the call with `problem` if any of `is_bad` is true."""
    x, is_bad = node.let(x), node.let(is_bad)
    faults = relax.op.astype(is_bad, "int32")
    count = node.let(relax.op.max(faults) if is_bad.ty.ndim else faults)
    kernel = guard(dtype(x), f"{node} {problem}")
    zero = node.called("guard", kernel, [count], relax.TensorType((), dtype(x)))
    return node.let((relax.op.logical_or if dtype(x) == "bool" else relax.op.subtract)(x, zero))


def is_same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are known to be equal."""
    if isinstance(a, int) or isinstance(b, int):
        return isinstance(a, int) and isinstance(b, int) and a == b
    return bool(tvm.sym.Analyzer().can_prove_equal(a, b))


def fixed(dims: Sequence[Dim]) -> list[int | None]:
    """With None for each size that depends on the data."""
    return [n if isinstance(n, int) else None for n in dims]


def is_empty(dims: Sequence[Dim]) -> bool:
    """Whether a tensor of this shape is known to have no elements."""
    return any(isinstance(n, int) and n == 0 for n in dims)


def broadcast(shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
    """The broadcast shape: on each axis a size other than 1 if there is one, preferably fixed."""
    sizes = []
    for axis in range(-max(map(len, shapes)), 0):
        given = [s[axis] for s in shapes if len(s) >= -axis and not is_same(s[axis], 1)]
        sizes.append(min(given, key=lambda n: not isinstance(n, int), default=1))
    return sizes


def broadcast_index(x: te.Tensor, at: Sequence[Expr]) -> list[Expr]:
    """Where `x` holds the element at `at` of a result that it is broadcast to."""
    return [
        (index(0) if n.value == 1 else i) if isinstance(n, tir.IntImm) else tir.min(i, n - 1)
        for i, n in zip(at[len(at) - len(x.shape) :], x.shape, strict=True)
    ]
