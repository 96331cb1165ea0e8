"""Take a large batch through the layers with large planes a few images at a time.

Layer by layer, a whole batch leaves the caches that one image stays in, and the parts of its
concats are not stretches of memory. The layers that follow are bound by their weights instead, and
keep the whole batch. The first are made a private function, so that they are claimed only once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import tvm
from tvm import relax

from ...fusion.graph import Movement
from ...kernels.cpu.machine import Machine
from ...kernels.specs import BYTES, FLOATS
from ..graph import Call, Graph, function_pass, map_blocks
from ..lower import concat_views
from ..op_names import CONVS, RESHAPES, TRANSPOSED_CONVS
from ..values import dtype, ints, is_static, nbytes, shape
from .operators import Reader

_MOST_SLICES = 32
"""Each slice adds its own calls to the program."""
_DTYPES = (*FLOATS, *BYTES, "int16", "int32")

_TOUCHED: dict[str, Callable[[Call], Sequence[int]]] = {
    **dict.fromkeys(RESHAPES, lambda _: ()),
    **dict.fromkeys(("concat", "softmax"), lambda call: [call.attrs.axis]),
    **dict.fromkeys(("resize2d", "resize3d"), lambda call: [call.attrs.layout.index("C")]),
    **dict.fromkeys(("mean", "sum", "max"), lambda call: call.attrs.axis or [0]),
    "take": lambda call: [call.attrs.axis or 0],
    "strided_slice": lambda call: call.args[1].fields,
    "permute_dims": lambda call: (call.attrs.axes or [0])[1:] or [0],
}
"""Other operators that keep images apart, unless these axes include the first."""


def slice_batches(machine: Machine) -> tvm.transform.Pass:
    def rewrite(graph: Graph, builder: relax.BlockBuilder) -> relax.Function | None:
        slicer = _Slicer(graph, builder, machine.l2_bytes)
        function = map_blocks(graph.function, slicer.block)
        return function if slicer.has_sliced else None

    return function_pass("SliceBatches", rewrite)


class _Slicer:
    def __init__(self, graph: Graph, builder: relax.BlockBuilder, cache_bytes: int) -> None:
        self.graph, self.builder, self.cache_bytes = graph, builder, cache_bytes
        self.reader, self.has_sliced = Reader(graph, has_integers=True), False

    def images(self, binding: relax.Binding) -> int:
        """The size of the batch, or 0 unless each image's result depends on that image alone."""
        graph, var = self.graph, binding.var
        if var not in graph.calls or not is_static(var, _DTYPES) or var.ty.ndim < 2:
            return 0
        call, inputs, count = graph.calls[var], graph.inputs[var], shape(var)[0]
        if count == 1 or not all(
            is_static(x, _DTYPES) and shape(x)[:1] == (count,) for x in inputs
        ):
            return 0
        op = self.reader.operator(var)
        if isinstance(op, tuple) or call.name == "concat":
            args = getattr(call.args[0], "fields", call.args)
            for x in (arg for arg in args if isinstance(arg.ty, relax.TensorType)):
                if (x.ty.ndim == var.ty.ndim and shape(x)[0] == count) != isinstance(x, relax.Var):
                    return 0
        elif len(inputs) != 1 or any(isinstance(arg, relax.Var) for arg in call.args[1:]):
            return 0
        if op and not isinstance(op, Movement):
            return count
        touched = ints(_TOUCHED[call.name](call)) if call.name in _TOUCHED else (0,)
        return 0 if {0, -inputs[0].ty.ndim} & set(touched) else count

    def block(self, block: relax.BindingBlock) -> Iterator[relax.Binding]:
        if not isinstance(block, relax.DataflowBlock):
            yield from block.bindings
            return
        # The names of constants are never used, and would cut a run short.
        bindings = (
            b for b in block.bindings if b.var not in self.graph.values or self.graph.users[b.var]
        )
        for count, group in groupby(bindings, self.images):
            run = list(group)
            end = self.worth_slicing([binding.var for binding in run], count) if count else 0
            if end:
                yield from self.sliced([binding.var for binding in run[:end]], count)
            yield from run[end:]

    def worth_slicing(self, run: list[relax.Var], count: int) -> int:
        """How many operators of `run` to slice. The last is never in the middle of an epilogue."""
        graph, is_quantized = self.graph, any(dtype(var) in BYTES for var in run)
        # What lies between 8-bit tensors is inside kernels, and is no place to end.
        sizes = [0 if is_quantized and dtype(var) not in BYTES else nbytes(var) for var in run]
        if max(sizes) <= 2 * self.cache_bytes:
            return 0
        large = [
            i
            for i, (var, size) in enumerate(zip(run, sizes, strict=True))
            if size > max(1, count / 8) * self.cache_bytes or (size and graph.call(var, "concat"))
        ]
        end = large[-1] + 1 if large else 0
        while (
            not is_quantized
            and 0 < end < len(run)
            and isinstance(self.reader.operator(run[end]), tuple)
        ):
            end += 1
        convs = sum(bool(graph.call(var, *CONVS, *TRANSPOSED_CONVS)) for var in run[:end])
        return end if convs > 1 else 0

    def sliced(self, run: list[relax.Var], count: int) -> Iterator[relax.Binding]:
        graph, builder, inside = self.graph, self.builder, set(run)
        size = next(n for n in range(1, count + 1) if count % n == 0 and count // n <= _MOST_SLICES)
        inputs = list(dict.fromkeys(x for var in run for x in graph.inputs[var] if x not in inside))
        outputs = [var for var in run if not inside.issuperset(graph.users[var])]
        function = builder.add_func(self.outlined(run, inputs, outputs, size), "few_images")
        results = []
        for first in range(0, count, size):
            args = [concat_views.stretch(builder, x, 0, range(first, first + size)) for x in inputs]
            results.append(relax.DataflowVar("images", function.ty.ret))
            yield relax.VarBinding(results[-1], relax.Call(function, args))
        for i, var in enumerate(outputs):
            pieces = [relax.DataflowVar(var.name, function.ty.ret.fields[i]) for _ in results]
            for piece, result in zip(pieces, results, strict=True):
                yield relax.VarBinding(piece, relax.TupleGetItem(result, i))
            yield relax.VarBinding(var, concat_views.concat(builder, pieces, 0))
        self.has_sliced = True

    def outlined(
        self, run: list[relax.Var], inputs: list[relax.Var], outputs: list[relax.Var], size: int
    ) -> relax.Function:
        def smaller(var: relax.Var) -> relax.TensorType:
            return relax.TensorType((size, *shape(var)[1:]), var.ty.dtype)

        def renamed(arg: relax.Expr) -> relax.Expr:
            if isinstance(arg, relax.Tuple):
                return relax.Tuple([*map(renamed, arg.fields)])
            return new.get(arg, arg)

        new = {x: relax.Var(x.name, smaller(x)) for x in inputs}
        new |= {var: relax.DataflowVar(var.name, smaller(var)) for var in run}
        bindings = []
        for var in run:
            call = self.graph.calls[var]
            value = relax.Call(call.op, [*map(renamed, call.args)], call.attrs)
            if call.name in RESHAPES:
                value = relax.op.reshape(value.args[0], shape(new[var]))
            bindings.append(relax.VarBinding(new[var], value))
        result = relax.Var("results", tvm.ir.TupleType([*map(smaller, outputs)]))
        bindings.append(relax.VarBinding(result, relax.Tuple([new[var] for var in outputs])))
        body = relax.SeqExpr([relax.DataflowBlock(bindings)], result)
        return self.builder.normalize(relax.Function([new[x] for x in inputs], body, result.ty))
