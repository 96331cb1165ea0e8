"""Replace each fusion by a call to one of our kernels, keeping tensors in their layouts between.

"Blocked" here is any layout but the plain one: on a GPU it is channels-last.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import filterfalse

import numpy as np
import tvm
from tvm import relax

from ...fusion.groups import Fusion, fusions, pairs
from ...kernels.backends import Backend
from ...kernels.cpu import Spec
from ...kernels.kernel import Kernel
from ...kernels.packing import Packing
from ...kernels.specs.array import Array
from ...kernels.specs.conv import Conv
from ...kernels.specs.copy import Copy
from ...kernels.specs.formula import Formula, read_formula
from ...kernels.specs.fused import Pair
from ...kernels.specs.reductions import InstanceNorm
from ...kernels.specs.source import Source
from ..constants import to_relax
from ..graph import Graph, functions, map_blocks, tidied
from ..values import FLOATS, cast, dtype, is_static, shape
from .elementwise import term
from .movements import CARRIERS, Carrying, tensor_inputs

_UNNAMED = re.compile(r"[gl]v\d*")
"""What TVM calls a value that has no name."""


@dataclass(frozen=True)
class Claimed:
    """One call of a kernel, and the operators that it stands for."""

    function: str
    kernel: str
    layers: tuple[str, ...]
    operations: int


def claim(backend: Backend, log: list[Claimed]) -> tvm.transform.Pass:
    def transform(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        builder = relax.BlockBuilder(module)
        changed = {
            name: map_blocks(graph.function, _Claimer(graph, builder, backend, log).claim)
            for name, graph in functions(module)
        }
        return tidied(builder.get(), changed)

    return tvm.transform.module_pass(transform, opt_level=0, name="tvm_passes.Claim")


class _Claimer:
    """Rewrites the blocks of one function.

    A variable of the original function always means the plain layout. If its value is computed
    blocked, the variable is bound, by a copy, only once something needs it plain.
    """

    def __init__(
        self, graph: Graph, builder: relax.BlockBuilder, backend: Backend, log: list[Claimed]
    ) -> None:
        self.graph, self.builder, self.backend, self.log = graph, builder, backend, log
        self.bindings: list[relax.Binding] = []
        self.blocked: dict[relax.Expr, tuple[relax.Var, Array]] = {}
        self.unbound: set[relax.Var] = set()

    def claim(self, block: relax.BindingBlock) -> list[relax.Binding]:
        if not isinstance(block, relax.DataflowBlock):
            return list(block.bindings)
        self.bindings, self.blocked, self.unbound = [], {}, set()
        order = {binding.var: i for i, binding in enumerate(block.bindings)}
        found = {fusion.result: fusion for fusion in fusions(self.graph, list(order))}
        fused = {var for fusion in found.values() for var in fusion.members()}
        firsts = pairs(self.graph, list(found.values()))
        waiting = set(firsts.values())
        for binding in block.bindings:
            var = binding.var
            if found.get(var) in waiting:
                continue
            if found.get(var) in firsts:
                self.emit_pair(firsts[found[var]], found[var])
            elif var in found:
                if not self.emit_fusion(found[var]):
                    for member in sorted(found[var].members(), key=order.__getitem__):
                        self.keep(block.bindings[order[member]])
            elif var not in fused and not self.carry(var):
                self.keep(binding)
            if not isinstance(var, relax.DataflowVar):
                self.plain(var)
        return self.bindings

    def keep(self, binding: relax.Binding) -> None:
        """Leave a binding to the fallback."""
        for var in relax.analysis.free_vars(binding.value):
            self.plain(var)
        self.bindings.append(binding)

    def plain(self, value: relax.Expr) -> relax.Expr:
        if value in self.unbound:
            self.unbound.remove(value)
            self.bindings.append(relax.VarBinding(value, self.copy(value, 1)))
        return value

    def stored(self, value: relax.Expr) -> tuple[relax.Expr, Array]:
        """`value` in the layout in which it was computed."""
        return self.blocked.get(value) or (value, Array(shape(value), dtype(value)))

    def define(self, var: relax.Var, value: relax.Expr, array: Array) -> None:
        name = var
        if not array.is_plain:
            name = relax.DataflowVar(var.name, relax.TensorType(array.stored_shape, array.dtype))
            self.blocked[var] = name, array
            self.unbound.add(var)
        self.bindings.append(relax.VarBinding(name, value))

    def call(
        self, kernel: Kernel, args: Sequence[relax.Expr], layers: Iterable[relax.Expr], spec: object
    ) -> relax.Expr:
        name = self.builder.add_func(kernel.func, f"tvm_passes_{kernel.name}")
        given = (str(var.name) for var in layers if isinstance(var, relax.Var))
        names = tuple(dict.fromkeys(filterfalse(_UNNAMED.fullmatch, given)))
        self.log.append(Claimed(name.name_hint, kernel.name, names, getattr(spec, "operations", 0)))
        ty = relax.TensorType(kernel.output.stored_shape, kernel.output.dtype)
        return relax.call_tir(name, relax.Tuple(list(args)), ty)

    def copy(self, value: relax.Expr, block: int, last: bool = False) -> relax.Expr:
        stored, array = self.stored(value)
        spec = Copy(Source.of(array), block, last)
        return self.call(self.backend.kernel(spec), [stored], [value], spec)

    def formula(
        self, root: relax.Expr, members: list[relax.Var], result: relax.Var | None = None
    ) -> tuple[Formula, tuple[relax.Expr, ...]]:
        def operand(value: relax.Expr) -> tuple[relax.Expr, Array]:
            rank, known = root.ty.ndim, self.graph.constant(value)
            if known is not None and rank > 2 and dtype(value) in FLOATS:
                # In whole vectors, a bias is one load even where the channels do not fill one.
                sizes = (1,) * (rank - known.ndim) + known.shape
                if known.size == sizes[1] > 1 and value is not root:
                    lanes = self.backend.block(dtype(value))
                    array = Array(sizes, dtype(value), lanes)
                    return to_relax(array.pack(known.reshape(sizes))), array
            if value.ty.ndim < rank:
                return self.plain(value), Array(shape(value), dtype(value))
            return self.stored(value)

        terms = {member: term(self.graph, member) for member in members}
        return read_formula(root, terms, result, dtype, operand)

    def block_input(self, fusion: Fusion) -> None:
        """A convolution reads many plain channels slowly enough for a copy to pay."""
        x = fusion.source
        if fusion.prologue or not fusion.is_conv(self.graph) or x in self.blocked:
            return
        block = self.backend.block(dtype(x))
        if 1 < block <= min(shape(x)[1], math.prod(shape(x)[2:])):
            array = Array(shape(x), dtype(x), block)
            self.blocked[x] = self.named(self.copy(x, block)), array

    def named(self, call: relax.Expr) -> relax.Var:
        name = relax.DataflowVar("blocked", call.ty_args[0])
        self.bindings.append(relax.VarBinding(name, call))
        return name

    def read(self, fusion: Fusion) -> tuple[Spec, tuple[relax.Expr, ...], tuple[relax.Expr, ...]]:
        """The spec, and the operands of its prologue and of its epilogue."""
        prologue, operands = self.formula(fusion.source, fusion.prologue)
        source = Source(prologue, shape(fusion.source), tuple(reversed(fusion.remaps.values())))
        if fusion.anchor is None:
            return Copy(source, source.block, source.array.last), operands, ()
        anchor, op = fusion.anchor
        epilogue, extras = self.formula(fusion.result, fusion.epilogue, anchor)
        return op.spec(source, epilogue), operands, extras

    def parameters(self, fusion: Fusion, packing: Packing | None = None) -> list[relax.Expr]:
        if fusion.anchor is None:
            return []
        op = fusion.anchor[1]
        weights = [] if op.weights is None else [self.packed(op.weights, packing)]
        return [*weights, *map(self.plain, op.vectors)]

    def emit_fusion(self, fusion: Fusion) -> bool:
        """False for elementwise operators on plain tensors, which TVM can fuse with others."""
        self.block_input(fusion)
        spec, operands, extras = self.read(fusion)
        if isinstance(spec, Copy) and spec.output.is_plain and not fusion.remaps:
            return False
        kernel = self.backend.kernel(spec)
        args = [*operands, *self.parameters(fusion, *kernel.weights), *extras]
        self.define(fusion.result, self.call(kernel, args, fusion.members(), spec), kernel.output)
        return True

    def emit_pair(self, first: Fusion, second: Fusion) -> None:
        self.block_input(first)
        (one, operands, extras), (other, _, last) = self.read(first), self.read(second)
        assert isinstance(one, Conv)
        assert isinstance(other, Conv | InstanceNorm)
        if not (kernel := self.backend.joint_kernel(spec := Pair(one, other))):
            self.emit_fusion(first)
            self.emit_fusion(second)
            return
        args = [*operands, *self.parameters(first, *kernel.weights[:1]), *extras]
        args += [*self.parameters(second, *kernel.weights[1:]), *last]
        layers = [*first.members(), *second.members()]
        self.define(second.result, self.call(kernel, args, layers, spec), kernel.output)

    def packed(self, weights: relax.Expr | np.ndarray, packing: Packing | None) -> relax.Expr:
        """Weights that arrive at run time are packed on each call, by the fallback."""
        if isinstance(weights, np.ndarray):
            return to_relax(packing.apply(weights) if packing else weights)
        value = self.plain(weights)
        if packing is None:
            return value
        widths = [0, packing.rows - shape(weights)[0]] + [0, 0] * (weights.ty.ndim - 1)
        value = relax.op.nn.pad(cast(value, dtype(weights), packing.dtype), widths)
        return relax.op.permute_dims(relax.op.reshape(value, packing.split), packing.order)

    def carry(self, var: relax.Var) -> bool:
        """Compute `var` from its blocked inputs, if it has one and its operator can."""
        if not (call := self.graph.call(var, *CARRIERS)) or not is_static(var):
            return False
        inputs = tensor_inputs(self.graph, call)
        arrays = [self.blocked[value][1] for value in inputs if value in self.blocked]
        if not arrays or not all(is_static(value) for value in inputs):
            return False
        like = max(arrays, key=lambda array: array.size)

        def blocked(value: relax.Expr) -> relax.Expr:
            stored, array = self.stored(value)
            if (array.block, array.last) == (like.block, like.last):
                return stored
            return self.named(self.copy(value, like.block, like.last))

        value = CARRIERS[call.name](call, Carrying(self.graph, self.builder, like, blocked))
        if value is not None:
            self.define(var, value, like.like(shape(var), dtype(var)))
        return value is not None
