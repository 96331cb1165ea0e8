"""Compute runs of float16 arithmetic in float32, and round once, where a run ends.

A norm that is spelled out squares its input, which overflows float16 from 256. bfloat16 has the
range of float32, so each of its operators is widened and rounded by itself.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import tvm
from tvm import relax

from ...kernels.tir.formulas import OPERATORS
from ..constants import to_relax
from ..graph import Graph, function_pass, map_blocks
from ..op_names import ADAPTIVE_POOLS, AVERAGE_POOLS, RESHAPES
from ..values import NARROW_FLOATS, dtype

_ARITHMETIC = (
    *OPERATORS,
    *("clip", "leakyrelu", "gelu_tanh", "softplus", "selu", "prelu", "where", "sign"),
    *("floor", "ceil", "round", "trunc", "sin", "cos", "tan", "sinh", "cosh"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh", "mod", "floor_mod", "floor_divide"),
    *("sum", "mean", "prod", "max", "min", "variance", "std", "softmax", "log_softmax"),
)
_PASSING_ON = (
    *(*RESHAPES, "permute_dims", "broadcast_to", "strided_slice", "take", "repeat", "flip", "pad"),
    *(*AVERAGE_POOLS, *ADAPTIVE_POOLS),
)
"""Operators that are part of a float32 run only if it goes on before and after them."""
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan")
"""These see a value as it would be stored, and the run goes on for its other readers."""


def widen_float16(roundings: Collection[relax.Var] = ()) -> tvm.transform.Pass:
    """`roundings` are casts to float16 that the model did not ask for, so a run may cross them."""

    def rewrite(graph: Graph, _: relax.BlockBuilder) -> relax.Function | None:
        has_narrow = any(_is_narrow(x) for call in graph.calls.values() for x in (call, *call.args))
        return map_blocks(graph.function, _Runs(graph, roundings).rewrite) if has_narrow else None

    return function_pass("WidenFloat16", rewrite)


def _is_narrow(x: relax.Expr) -> bool:
    return isinstance(x.ty, relax.TensorType) and dtype(x) in NARROW_FLOATS


class _Runs:
    def __init__(self, graph: Graph, roundings: Collection[relax.Var]) -> None:
        self.graph, self.roundings = graph, roundings
        self.stored: set[relax.Expr] = set()
        """Values that a convolution or the like reads. All readers then share that one tensor."""
        for var, call in reversed(graph.calls.items()):
            passes_on = call.name in _PASSING_ON and var not in self.stored
            if call.name not in (*_ARITHMETIC, *_COMPARISONS, "astype") and not passes_on:
                self.stored.update(graph.inputs[var])

    def rewrite(self, block: relax.BindingBlock) -> Iterator[relax.Binding]:
        wide: dict[relax.Expr, relax.Expr] = {}
        kind = relax.DataflowVar if isinstance(block, relax.DataflowBlock) else relax.Var

        def rounded(x: relax.Expr) -> relax.Expr:
            """A cast for each reader, so that each kernel can make its own as it reads."""
            if not _is_narrow(x):
                return x
            if (known := self.graph.constant(x)) is not None:
                return to_relax(known.astype("float32"))
            return relax.op.astype(x, "float32")

        for binding in block.bindings:
            var, call = binding.var, self.graph.calls.get(binding.var)
            if call is None or not any(map(_is_narrow, (var, *call.args))):
                yield binding
                continue
            goes_on = _is_narrow(var) and dtype(var) == "float16" and var not in self.stored
            if call.name == "astype":
                if var in self.roundings and goes_on and dtype(call.args[0]) == "float32":
                    wide[var] = call.args[0]
                elif call.args[0] in wide and dtype(var) == "float32":
                    binding = relax.VarBinding(var, wide[call.args[0]])
                yield binding
            elif call.name in _COMPARISONS:
                yield relax.VarBinding(var, relax.Call(call.op, [*map(rounded, call.args)]))
            elif _is_narrow(var) and (
                call.name in _ARITHMETIC
                or (call.name in _PASSING_ON and goes_on and call.args[0] in wide)
            ):
                args = [wide[x] if x in wide else rounded(x) for x in call.args]
                twin = kind(var.name, relax.TensorType(var.ty.shape, "float32", ndim=_rank(var)))
                yield relax.VarBinding(twin, relax.Call(call.op, args, call.attrs))
                yield relax.VarBinding(var, relax.op.astype(twin, dtype(var)))
                if goes_on:
                    wide[var] = twin
            else:
                yield binding


def _rank(x: relax.Expr) -> int:
    """Relax takes a rank only in place of a shape."""
    return int(x.ty.ndim) if x.ty.shape is None else -1
