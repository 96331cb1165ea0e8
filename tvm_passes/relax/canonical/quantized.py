"""Keep the tensors of a quantized model 8 bits wide.

A model says `quantize(operator(dequantize(x)))` throughout. Here each reader of a dequantized
tensor gets a `dequantize` of its own, which its kernel computes as it reads. Operators that only
move or pick elements work on the bytes, and a `quantize` that undoes a `dequantize` is dropped.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import tvm
from tvm import relax

from ..._tvm import nodes
from ..._tvm.nodes import contains, operator
from ...kernels.specs.pool import sliding_axes
from ..constants import by_tvm, to_relax
from ..graph import (
    Call,
    Graph,
    function_pass,
    map_blocks,
    module_pass,
    own_functions,
    rule_pass,
    window_of,
)
from ..op_names import MAX_POOLS, RESHAPES
from ..quantized import LAYERS, Encoding, per_tensor
from ..values import dtype, ints, is_static, shape
from .integer_layers import Stored, integer_layers

_MOVING = (
    *RESHAPES,
    *MAX_POOLS,
    "concat",
    "pad",
    "permute_dims",
    "repeat",
    "strided_slice",
    "take",
)


def keep_quantized(preferred: str | None) -> tvm.transform.Pass:
    """`preferred` is the kind of byte that the integer kernels read in place. With None there are
    no such kernels, and layers compute in floats."""

    def rewrite(graph: Graph, _: relax.BlockBuilder) -> relax.Function:
        return map_blocks(graph.function, lambda block: _Block(graph, preferred).rewrite(block))

    def change(module: tvm.IRModule) -> tvm.IRModule:
        if not any(contains(f, nodes.Call, _has_integers) for _, f in own_functions(module)):
            return module
        module = function_pass("MoveBytes", rewrite)(module)
        module = integer_layers()(module) if preferred else module
        return rule_pass("DequantizeConstants", _constant)(module)

    return module_pass("KeepQuantized", change)


def _has_integers(call: relax.Expr) -> bool:
    name = operator(call)
    return name == "dequantize" or (name in LAYERS and dtype(call) == "int32")


def _constant(graph: Graph, var: relax.Var) -> relax.Expr | None:
    """The weights of a layer that computes in floats."""
    if not graph.call(var, "dequantize"):
        return None
    if stored := Stored.of(graph, var):
        return to_relax(stored.values.astype(np.float32) * stored.scales.astype(np.float32))
    values = by_tvm(graph.values[var], graph.constant, graph.module)
    return None if values is None else to_relax(values)


def _parameters(encoding: Encoding) -> tuple[relax.Expr, relax.Expr]:
    scale, zero = np.array(encoding.scale, np.float32), np.array(encoding.zero, encoding.dtype)
    return to_relax(scale), to_relax(zero)


class _Block:
    def __init__(self, graph: Graph, preferred: str | None) -> None:
        self.graph, self.preferred = graph, preferred
        self.reals: dict[relax.Expr, tuple[relax.Expr, Encoding]] = {}
        """The bytes behind each tensor of floats that has some."""
        self.retyped: dict[relax.Expr, relax.Expr] = {}
        """For a quantized tensor that is only ever dequantized: it, as the preferred bytes."""
        self.bindings: list[relax.Binding] = []

    def rewrite(self, block: relax.BindingBlock) -> Iterator[relax.Binding]:
        for binding in block.bindings:
            call = self.graph.calls.get(binding.var)
            if (
                call
                and isinstance(block, relax.DataflowBlock)
                and is_static(binding.var, ("float32", "int8", "uint8"))
            ):
                binding = relax.VarBinding(binding.var, self.value(binding.var, call))
            yield from self.bindings
            self.bindings.clear()
            yield binding

    def bound(self, like: relax.Expr, value: relax.Expr, to: str) -> relax.Var:
        var = relax.DataflowVar(getattr(like, "name", "lv"), relax.TensorType(shape(like), to))
        self.bindings.append(relax.VarBinding(var, value))
        return var

    def read(self, x: relax.Expr) -> relax.Expr:
        if x not in self.reals:
            return x
        q, encoding = self.reals[x]
        return relax.op.dequantize(q, *_parameters(encoding), 0)

    def value(self, var: relax.Var, call: Call) -> relax.Expr:
        graph, encoding = self.graph, per_tensor(self.graph, var)
        if encoding and call.name == "quantize":
            users = graph.users[var]
            if self.preferred and all(x is not None and per_tensor(graph, x) for x in users):
                value = self.quantized(call.args[0], encoding.in_dtype(self.preferred))
                self.retyped[var] = self.bound(var, value, self.preferred)
            return self.quantized(call.args[0], encoding)
        if encoding and graph.constant(call.args[0]) is None:
            q = self.retyped.get(call.args[0], call.args[0])
            self.reals[var] = q, encoding.in_dtype(dtype(q))
        elif call.name in _MOVING:
            self.move(var, call)
        if var in self.reals:
            return self.read(var)
        if call.name == "concat" and (parts := graph.data_inputs(call)):
            return relax.op.concat([*map(self.read, parts)], call.attrs.axis)
        if not any(x in self.reals for x in call.args):
            return graph.values[var]
        return relax.Call(call.op, [*map(self.read, call.args)], call.attrs)

    def quantized(self, x: relax.Expr, encoding: Encoding) -> relax.Expr:
        """A concat's parts are quantized, each by the kernel that makes it."""
        if x in self.reals and self.reals[x][1] == encoding:
            return self.reals[x][0]
        concat = self.graph.call(x, "concat")
        if concat and x not in self.reals and self.graph.only_user(x) is not None:
            parts = self.graph.data_inputs(concat)
            if parts and all(self.graph.constant(part) is None for part in parts):
                return relax.op.concat(
                    [self.quantized(p, encoding) for p in parts], concat.attrs.axis
                )
        return relax.op.quantize(self.read(x), *_parameters(encoding), 0, encoding.dtype)

    def move(self, var: relax.Var, call: Call) -> None:
        """Make `var` from the bytes of its inputs, if that gives the same values."""
        sources = [self.reals.get(x) for x in self.graph.data_inputs(call)]
        if not sources or not (first := sources[0]):
            return
        (q, encoding), a = first, call.attrs
        if any(not each or each[1] != encoding for each in sources):
            return
        if call.name == "concat":
            value = relax.op.concat([each[0] for each in sources if each], a.axis)
        elif call.name == "pad":
            if a.pad_mode == "constant" and a.pad_value:
                return
            value = relax.op.nn.pad(q, ints(a.pad_width), a.pad_mode, float(encoding.zero))
        elif (call.name == "take" and a.mode == "nan") or (
            call.name in MAX_POOLS and not _always_meets(call)
        ):
            return
        else:
            value = relax.Call(call.op, [q, *call.args[1:]], a)
        self.reals[var] = self.bound(var, value, encoding.dtype), encoding


def _always_meets(pool: Call) -> bool:
    """A window that holds only padding gives `-inf`, which no byte stands for."""
    a = pool.attrs
    axes = sliding_axes(shape(pool.args[0])[2:], window_of(pool, ints(a.pool_size)))
    return str(a.layout).startswith("NC") and all(axis.always_meets for axis in axes)
