"""The pass that claims operators: it reads each dataflow block, plans it, and writes the steps."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import filterfalse

import numpy as np
import tvm
from tvm import relax

from ...fusion.graph import Node
from ...fusion.plan import plan
from ...fusion.rewrites import needed
from ...fusion.steps import Launch, Move, Relayout, Reshape, Tensor
from ...kernels.backends import Backend
from ...kernels.cpu.machine import Machine
from ...kernels.kernel import KernelCall
from ...kernels.specs import Copy, Source
from ..constants import to_relax
from ..graph import Graph, function_pass, map_blocks
from ..values import cast
from .operators import Reader

_UNNAMED = re.compile(r"[gl]v\d*")
"""What TVM calls a value that has no name."""


def claim(backend: Backend, log: list[KernelCall]) -> tvm.transform.Pass:
    def rewrite(graph: Graph, builder: relax.BlockBuilder) -> relax.Function:
        return map_blocks(graph.function, _Writer(graph, builder, backend, log).block)

    return function_pass("Claim", rewrite)


class _Writer:
    """A variable of the original function always means the plain layout."""

    def __init__(
        self, graph: Graph, builder: relax.BlockBuilder, backend: Backend, log: list[KernelCall]
    ) -> None:
        self.graph, self.builder, self.backend, self.log = graph, builder, backend, log
        self.variables: dict[Tensor, relax.Var] = {}
        """Of tensors in other layouts."""

    def block(self, block: relax.BindingBlock) -> Iterator[relax.Binding]:
        if not isinstance(block, relax.DataflowBlock):
            yield from block.bindings
            return
        is_cpu = isinstance(device := self.backend.device, Machine)
        has_integers = bool(device.quantized_dtype)
        reader = Reader(self.graph, has_integers, has_views=is_cpu, has_batches=not is_cpu)
        bindings = {reader.read(binding): binding for binding in block.bindings}
        for step in plan(needed(list(bindings)), self.backend, has_views=is_cpu):
            if isinstance(step, Node):
                yield bindings[step]
            else:
                value = self.value(step, reader)
                yield relax.VarBinding(self.variable(step.result), value)

    def variable(self, tensor: Tensor) -> relax.Expr:
        array, own = tensor.array, tensor.node.array
        if array.is_plain and array.dtype == own.dtype and tensor.node.origin is not None:
            return tensor.node.origin
        ty = relax.TensorType(array.stored_shape, array.dtype)
        name = getattr(tensor.node.origin, "name", "blocked")
        return self.variables.setdefault(tensor, relax.DataflowVar(name, ty))

    def value(self, step: Launch | Relayout | Reshape | Move, reader: Reader) -> relax.Expr:
        array = step.result.array
        if isinstance(step, Move):
            write = reader.movements[step.result.node.origin]
            return write(self.builder, array, [*map(self.variable, step.inputs)])
        if isinstance(step, Reshape):
            return relax.op.reshape(self.variable(step.source), array.stored_shape)
        if isinstance(step, Relayout):
            spec = Copy(Source.of(step.source.array), array.block, array.last)
            kernel = self.backend.kernel(spec)
            step = Launch(step.result, spec, kernel, [step.source], [step.result.node])
        kernel = step.kernel
        function = self.builder.add_func(kernel.func, f"tvm_passes_{kernel.name}")
        origins = (y.origin for x in step.members for y in (x, *x.absorbed))
        names = (str(origin.name) for origin in origins if isinstance(origin, relax.Var))
        layers = tuple(dict.fromkeys(filterfalse(_UNNAMED.fullmatch, names)))
        operations = getattr(step.spec, "operations", 0)
        about = layers, operations, kernel.plan, step.spec
        weight_bytes = sum(packing.array.bytes for packing in kernel.weights)
        call = KernelCall(function.name_hint, kernel.name, *about, step.weights, weight_bytes)
        self.log.append(call)
        args = relax.Tuple([*map(self.argument, step.args)])
        return relax.call_tir(function, args, relax.TensorType(array.stored_shape, array.dtype))

    def argument(self, x: Tensor | np.ndarray) -> relax.Expr:
        """Weights that arrive at run time are packed on each call, by the fallback."""
        if isinstance(x, np.ndarray):
            return to_relax(x)
        if not (packing := x.packing):
            return self.variable(x)
        widths = [0, packing.rows - x.array.shape[0]] + [0, 0] * (len(x.array.shape) - 1)
        value = relax.op.nn.pad(cast(self.variable(x), x.array.dtype, packing.dtype), widths)
        return relax.op.permute_dims(relax.op.reshape(value, packing.split), packing.order)
