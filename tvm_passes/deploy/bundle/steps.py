"""A lowered Relax `main` as a flat list of steps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import tvm
from tvm import relax
from tvm import tirx as tir

from ..._tvm import Analyzer, Expr, PrimFunc, index
from ..._tvm.nodes import calls_runtime, map_nodes, operator
from ...arena import ALIGNMENT, Block
from ...errors import Error
from ...kernels.cpu.conv.transforms import TRANSFORMED
from ...signature import Signature
from ...sizes import size_in_bytes
from .ports import Port, Ports
from .sizes import Size, Sizes
from .stages import Kernels, Stage
from .weights import Constant, Weights


@dataclass(frozen=True, eq=False)
class View:
    block: Block
    offset: int
    size: int


Place = Block | View | Constant | Port | Size
Action = Stage | Literal["copy", "if", "else", "end", "set", "limit", "match", "give"]


@dataclass(frozen=True)
class Step:
    action: Action
    places: tuple[Place, ...] = ()
    """A stage's arguments, or for
    - copy: the destination, the source and the number of bytes;
    - if: the condition;
    - set: a size's slot, and its value;
    - limit: a size, and the most that there is room for;
    - match: two sizes that must be equal;
    - give: an output with open axes, its source, and the size of each axis.
    """

    @property
    def blocks(self) -> list[Block]:
        places = (place.block if isinstance(place, View) else place for place in self.places)
        slots = (b for size in self.places if isinstance(size, Size) for b in size.slots.values())
        return [*(place for place in places if isinstance(place, Block)), *slots]


@dataclass(frozen=True, eq=False)
class _Tensor:
    data: Block | View | np.ndarray
    dtype: str
    shape: tuple[Expr, ...]
    """With a formula for each size that depends on the data."""


def _dims(sizes: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(int(n) if isinstance(n, tir.IntImm) else n for n in sizes)


def _leaves(value: Any) -> Iterator[_Tensor]:
    if isinstance(value, tuple):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _unsupported(what: str) -> Error:
    return Error(f"a C bundle cannot hold {what}; write a library instead, with -o MODEL.so")


@dataclass(frozen=True)
class Shared:
    """What all the shapes of a bundle have in common."""

    threads: int
    weights: Weights = field(default_factory=Weights)
    kernels: Kernels = field(default_factory=Kernels)


class Steps:
    """Inputs are copied in and outputs out, so the caller's need no alignment and may overlap."""

    def __init__(
        self, module: tvm.IRModule, signature: Signature, shared: Shared, capacity: int | None
    ) -> None:
        self.sizes, self._module, self._shared = Sizes(module["main"], capacity), module, shared
        self._kernels: dict[str, tuple[PrimFunc, list[Stage]]] = {}
        self._list(module["main"], signature, capacity)
        if self.sizes.cap():
            self._list(module["main"], signature, capacity)
        # Each holds a copy of the weights, which would add up over many shapes.
        del self._module, self._values

    def _list(self, main: relax.Function, signature: Signature, capacity: int | None) -> None:
        self.steps: list[Step] = []
        self._values: dict[relax.Var, Any] = {}
        self.ports = Ports([], [])
        for port, param in zip(signature.inputs, main.params, strict=True):
            tensor = self._values[param] = self._allocate(param.ty)
            self.ports.inputs.append(Port(port.name, tensor.dtype, tensor.shape, tensor.data.size))
            self.steps.append(self._copy(tensor.data, self.ports.inputs[-1], tensor))
        if len(results := list(_leaves(self._value(main.body)))) != len(signature.outputs):
            raise _unsupported("an output that is a sequence")
        for name, tensor in zip(signature.outputs, results, strict=True):
            self._give(name, tensor, capacity)

    def _give(self, name: str, tensor: _Tensor, capacity: int | None) -> None:
        axes = tuple(i for i, n in enumerate(tensor.shape) if not isinstance(n, int))
        largest = enumerate(self.sizes.largest(tensor.shape))
        shape = tuple(min(n, capacity or n) if i in axes else n for i, n in largest)
        port = Port(name, tensor.dtype, shape, size_in_bytes(shape, tensor.dtype), axes)
        self.ports.outputs.append(port)
        if axes:
            self._add("give", port, self._place(tensor), *map(self.sizes.of, tensor.shape))
        else:
            self.steps.append(self._copy(port, self._place(tensor), tensor))

    def _add(self, action: Action, *places: Place) -> None:
        self.steps.append(Step(action, places))

    def _copy(self, to: Place, source: Place, like: _Tensor) -> Step:
        return Step("copy", (to, source, self.sizes.bytes_of(like.shape, like.dtype)))

    def _place(self, tensor: _Tensor, winograd: Sequence[int] = ()) -> Block | View | Constant:
        if isinstance(tensor.data, np.ndarray):
            return self._shared.weights.add(tensor.data, tuple(winograd))
        return tensor.data

    def _allocate(self, ty: relax.TensorType) -> Any:
        shape = self._shape(ty)
        return _Tensor(Block(self.sizes.room(shape, ty.dtype)), str(ty.dtype), shape)

    def _shape(self, ty: Any) -> tuple[Expr, ...]:
        if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
            raise _unsupported("a tensor whose shape only TVM's runtime knows")
        return _dims(ty.shape.values)

    def _matched(self, value: Any, ty: Any) -> Any:
        """A match_cast gives each new variable in `ty` its value, and checks the other sizes."""
        if isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr):
            for wanted, size in zip(shape := self._shape(ty), value.shape, strict=True):
                self._match(wanted, size)
            return _Tensor(value.data, value.dtype, shape)
        for i, wanted in enumerate(getattr(ty, "values", None) or ()):
            self._match(wanted, value[i] if isinstance(value, list) else self._element(value, i))
        return value

    def _element(self, vector: _Tensor, i: int) -> Expr:
        """Of a vector of int64, as a size."""
        if isinstance(data := vector.data, np.ndarray):
            return int(data[i])
        block, start = (data.block, data.offset) if isinstance(data, View) else (data, 0)
        slot = self.sizes.add(size := tir.Var("element", "int64"))
        self._add("copy", slot, View(block, start + slot.size * i, slot.size), self.sizes.of(8))
        return size

    def _match(self, wanted: Expr, size: Expr) -> None:
        if self.sizes.is_new(wanted):
            self._add("set", self.sizes.add(wanted), self.sizes.of(size))
            self._add("limit", *map(self.sizes.of, (wanted, *self.sizes.largest([wanted]))))
        elif not Analyzer().can_prove_equal(index(wanted), index(size)):
            self._add("match", self.sizes.of(wanted), self.sizes.of(size))

    def _value(self, expr: relax.Expr) -> Any:
        """A tensor, a size, a list of sizes or a tuple of values, once its steps are listed."""
        if isinstance(expr, relax.Var) and expr in self._values:
            return self._values[expr]
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.value, tvm.runtime.Tensor):
            return _Tensor(expr.value.numpy(), str(expr.ty.dtype), self._shape(expr.ty))
        if isinstance(expr.ty, tvm.ir.PrimType):
            return expr
        if isinstance(expr, relax.ShapeExpr) and all(
            isinstance(n, tir.IntImm) for n in expr.values
        ):
            return _Tensor(
                np.array([*map(int, expr.values)], np.int64), "int64", (len(expr.values),)
            )
        if isinstance(expr, relax.ShapeExpr):
            return list(expr.values)
        if isinstance(expr, relax.Tuple):
            return tuple(map(self._value, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            return self._value(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.SeqExpr):
            for binding in (binding for block in expr.blocks for binding in block.bindings):
                value = self._values[binding.var] = self._value(binding.value)
                if isinstance(binding, relax.MatchCast):
                    self._values[binding.var] = self._matched(value, binding.ty)
            return self._value(expr.body)
        if isinstance(expr, relax.If):
            return self._branches(expr)
        if operator(expr) == "alloc_tensor":
            return self._allocate(expr.ty)
        if operator(expr) == "tensor_to_shape":
            return self._value(expr.args[0])
        if operator(expr) == "reshape":
            whole, shape = self._value(expr.args[0]), self._shape(expr.ty)
            self._match(math.prod(shape), math.prod(whole.shape))
            return _Tensor(whole.data, whole.dtype, shape)
        if operator(expr) == "view" and isinstance(offset := expr.args[3], tir.IntImm):
            shape, whole = self._shape(expr.ty), self._value(expr.args[0]).data
            if isinstance(whole, Block) and int(offset) % ALIGNMENT == 0:
                view = View(whole, int(offset), self.sizes.room(shape, expr.ty.dtype))
                return _Tensor(view, str(expr.ty.dtype), shape)
        if not isinstance(expr, relax.Call):
            raise _unsupported(f"a {type(expr).__name__}, which only TVM's runtime has")
        if isinstance(expr.op, tvm.ir.GlobalVar) and isinstance(
            self._module[expr.op], tir.PrimFunc
        ):
            return self._call(expr.op.name_hint, list(map(self._value, expr.args)))
        name = operator(expr) or getattr(expr.op, "global_symbol", expr.op)
        raise _unsupported(f"a call of {name}, which only TVM's runtime has")

    def _branches(self, branch: relax.If) -> Any:
        self._add("if", self._place(self._value(branch.cond)))
        yes, middle = self._value(branch.true_branch), len(self.steps)
        no = self._value(branch.false_branch)
        endings: tuple[list[Step], list[Step]] = [], []
        result = self._either(yes, no, endings)
        self.steps[middle:middle] = *endings[0], Step("else")
        self.steps += *endings[1], Step("end")
        return result

    def _either(self, yes: Any, no: Any, endings: Sequence[list[Step]]) -> Any:
        """A value with room for that of each branch. `endings` get the steps that put it there."""
        if isinstance(yes, tuple):
            return tuple(self._either(*pair, endings) for pair in zip(yes, no, strict=True))
        shape = list(yes.shape)
        for axis, pair in enumerate(zip(yes.shape, no.shape, strict=True)):
            if not all(isinstance(n, int) for n in pair) or pair[0] != pair[1]:
                shape[axis] = tir.Var("either", "int64")
                slot = self.sizes.add(shape[axis], max(self.sizes.largest(pair)))
                for steps, size in zip(endings, pair, strict=True):
                    steps.append(Step("set", (slot, self.sizes.of(size))))
        block = Block(max(self.sizes.room(x.shape, x.dtype) for x in (yes, no)))
        for steps, tensor in zip(endings, (yes, no), strict=True):
            steps.append(self._copy(block, self._place(tensor), tensor))
        return _Tensor(block, yes.dtype, tuple(shape))

    def _call(self, name: str, args: list[Any]) -> tuple[()]:
        if name not in self._kernels:
            if calls_runtime(self._module[name]):
                raise _unsupported(f"the operator {name}, which calls TVM's runtime")
            self._kernels[name] = self._shared.kernels.add(self._module[name])
        kernel, stages = self._kernels[name]
        argument, *winograd = map(int, kernel.attrs.get(TRANSFORMED, [-1]))
        places: dict[Any, Place] = {}
        values: dict[Any, Expr] = {}
        for i, (param, arg) in enumerate(zip(kernel.params, args, strict=True)):
            if isinstance(arg, _Tensor):
                places[param] = self._place(arg, winograd if i == argument else ())
                values.update(zip(param.shape, arg.shape, strict=False))
            else:
                values[param] = arg

        def here(size: Expr) -> Expr:
            """One of the kernel's sizes, in the variables of `main`."""
            return map_nodes(size, tir.Var, lambda x: index(values.get(x, x)))

        for stage in stages:
            for buffer in (*stage.shared, *stage.private):
                if buffer not in places:
                    is_private = any(buffer.same_as(other) for other in stage.private)
                    copies = min(self._shared.threads, stage.tasks) if is_private else 1
                    room = self.sizes.room(_dims(map(here, buffer.shape)), buffer.dtype)
                    places[buffer] = Block(room, copies, True)
            buffers = (places[b] for b in (*stage.shared, *stage.private))
            self._add(stage, *buffers, *(self.sizes.of(here(x)) for x in stage.sizes))
        return ()
