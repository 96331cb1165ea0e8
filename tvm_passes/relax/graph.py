"""Reading a Relax function as a graph, and writing it back with some bindings changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax

from .._tvm.nodes import operator
from ..kernels.specs import Window
from . import constants
from .values import dtype, ints, shape

Rule = Callable[["Graph", relax.Var], "relax.Expr | None"]
"""Gives a variable a new value of the same type, or returns None to leave it."""


@dataclass(frozen=True, eq=False)
class Call:
    """A call to an operator. Unlike a Relax expression, it can be tested with `if`."""

    name: str
    """The last part of the operator's name: "conv2d", "add"."""
    op: tvm.ir.Op
    args: tuple[relax.Expr, ...]
    attrs: Any
    ty: Any

    @staticmethod
    def of(call: relax.Expr, ty: Any) -> Call:
        return Call(operator(call) or "", call.op, tuple(call.args), call.attrs, ty)


def resized(call: Call, x: relax.Expr, layout: str) -> relax.Expr:
    """The resize that `call` is, of another tensor in another layout."""
    a, roi = call.attrs, [edge.value for edge in call.attrs.roi]
    modes = a.method, a.coordinate_transformation_mode, a.rounding_method
    numbers = a.cubic_alpha, a.cubic_exclude, a.extrapolation_value
    resize = getattr(relax.op.image, call.name)
    return resize(x, call.args[1], roi, layout, *modes, *numbers, dtype(call))


def window_of(call: Call, kernel: Sequence[int]) -> Window:
    """Of a convolution or a pool that is channels-first."""
    a, rank = call.attrs, len(kernel)
    pads = ints(a.padding)
    geometry = ints(a.strides), ints(a.dilation), pads[:rank], pads[rank:]
    return Window(tuple(kernel), *geometry, shape(call)[2:])


class Graph:
    """The bindings of a function, its branches included."""

    def __init__(self, function: relax.Function, module: tvm.IRModule) -> None:
        self.function, self.module = function, module
        self.values: dict[relax.Var, relax.Expr] = {}
        self.calls: dict[relax.Var, Call] = {}
        self.inputs: dict[relax.Var, list[relax.Var]] = {}
        self.users: dict[relax.Var, list[relax.Var | None]] = defaultdict(list)
        """Each user once. None stands for one of the `outputs`."""
        self.outputs: list[relax.Var] = []
        """Results, conditions and the arguments of casts."""
        self._constants: dict[relax.Var, np.ndarray] = {}
        self._read(function.body)

    def _read(self, body: relax.SeqExpr) -> None:
        for block in body.blocks:
            for binding in block.bindings:
                var, value = binding.var, binding.value
                if isinstance(binding, relax.MatchCast):
                    self._output(value)
                    continue
                self.values[var] = value
                if isinstance(value, relax.If):
                    self._output(value.cond)
                    self._read(value.true_branch)
                    self._read(value.false_branch)
                elif isinstance(value, relax.Function):
                    self._read(value.body)
                else:
                    self._read_leaf(var, value)
        self._output(body.body)

    def _read_leaf(self, var: relax.Var, value: relax.Expr) -> None:
        inputs = self.inputs[var] = list(relax.analysis.free_vars(value))
        for source in inputs:
            self.users[source].append(var)
        if operator(value):
            self.calls[var] = Call.of(value, var.ty)
        # Quantized weights stay whole numbers, until `canonical/quantized.py` has seen them.
        if operator(value) != "dequantize" and all(source in self._constants for source in inputs):
            array = constants.in_numpy(value, var.ty, self.constant)
            array = constants.by_tvm(value, self.constant, self.module) if array is None else array
            if array is not None:
                self._constants[var] = array

    def _output(self, expr: relax.Expr) -> None:
        for var in relax.analysis.free_vars(expr):
            self.users[var].append(None)
            self.outputs.append(var)

    def constant(self, expr: relax.Expr) -> np.ndarray | None:
        """The value of `expr`, if it is known at compile time. It must not be written to."""
        if isinstance(expr, tvm.ir.GenericConst):
            return constants.to_numpy(expr)
        return self._constants.get(expr)

    def call(self, expr: relax.Expr, *operators: str) -> Call | None:
        """The call that defines `expr`, if it is to one of `operators`."""
        call = self.calls.get(expr)
        return call if call and call.name in operators else None

    def data_inputs(self, call: Call) -> list[relax.Expr]:
        """The first argument or, for a concat, its parts, if they are listed."""
        if call.name != "concat":
            return [call.args[0]]
        parts = self.values.get(call.args[0], call.args[0])
        return list(parts.fields) if isinstance(parts, relax.Tuple) else []

    def only_user(self, var: relax.Var) -> relax.Var | None:
        users = self.users[var]
        return users[0] if len(users) == 1 else None


def own_functions(module: tvm.IRModule) -> Iterator[tuple[tvm.ir.GlobalVar, relax.Function]]:
    """The Relax functions in order of name, but for those that another code generator owns."""
    for name, function in sorted(module.functions_items(), key=lambda item: item[0].name_hint):
        if isinstance(function, relax.Function) and "Codegen" not in function.attrs:
            yield name, function


def functions(module: tvm.IRModule) -> Iterator[tuple[tvm.ir.GlobalVar, Graph]]:
    return ((name, Graph(function, module)) for name, function in own_functions(module))


def map_blocks(
    function: relax.Function, change: Callable[[relax.BindingBlock], Iterable[relax.Binding]]
) -> relax.Function:
    """`function` with new bindings in each block. They may nest calls; `tidied` comes next."""

    def descend(binding: relax.Binding) -> relax.Binding:
        value = binding.value
        if isinstance(value, relax.If):
            branches = sequence(value.true_branch), sequence(value.false_branch)
            return relax.VarBinding(binding.var, relax.If(value.cond, *branches))
        if isinstance(value, relax.Function):
            return relax.VarBinding(binding.var, rebuilt(value))
        return binding

    def sequence(body: relax.SeqExpr) -> relax.SeqExpr:
        blocks = [type(block)([descend(b) for b in change(block)]) for block in body.blocks]
        return relax.SeqExpr(blocks, body.body)

    def rebuilt(f: relax.Function) -> relax.Function:
        return _with_body(f, sequence(f.body))

    return rebuilt(function)


def _with_body(f: relax.Function, body: relax.SeqExpr) -> relax.Function:
    return relax.Function(f.params, body, f.ret_ty, f.is_pure, f.attrs)


def _without_unused(function: relax.Function) -> relax.Function:
    """TVM's `remove_all_unused` takes quadratic time."""
    used: set[relax.Var] = set()

    def needed(binding: relax.Binding) -> relax.Binding | None:
        var, value = binding.var, binding.value
        if isinstance(binding, relax.VarBinding):
            if var not in used and not has_effects(var, value):
                return None
            if isinstance(value, relax.If):
                used.update(relax.analysis.free_vars(value.cond))
                branches = map(sequence, (value.true_branch, value.false_branch))
                return relax.VarBinding(var, relax.If(value.cond, *branches))
        used.update(relax.analysis.free_vars(value))
        return binding

    def sequence(body: relax.SeqExpr) -> relax.SeqExpr:
        used.update(relax.analysis.free_vars(body.body))
        blocks = []
        for block in list(body.blocks)[::-1]:
            if kept := [b for b in map(needed, list(block.bindings)[::-1]) if b is not None]:
                blocks.append(type(block)(kept[::-1]))
        return relax.SeqExpr(blocks[::-1], body.body)

    return _with_body(function, sequence(function.body))


def has_effects(var: relax.Var, value: relax.Expr) -> bool:
    return not isinstance(var, relax.DataflowVar) and relax.analysis.contains_impure_call(value)


def tidied(module: tvm.IRModule, changed: dict[tvm.ir.GlobalVar, relax.Function]) -> tvm.IRModule:
    """`module` with the functions from `map_blocks`, normalised and rid of dead bindings."""
    if not changed:
        return module
    module = module.clone()
    for name, function in changed.items():
        module[name] = _without_unused(function)
    return relax.transform.Normalize()(module)


def with_values(function: relax.Function, new: dict[relax.Var, relax.Expr]) -> relax.Function:
    return map_blocks(
        function,
        lambda block: (
            relax.VarBinding(b.var, new[b.var]) if b.var in new else b for b in block.bindings
        ),
    )


def with_defaults(config: dict[str, Any]) -> tvm.transform.PassContext:
    """The current context, less its instruments, with `config` for the options that it leaves."""
    now = tvm.transform.PassContext.current()
    passes = list(now.required_pass), list(now.disabled_pass)
    return tvm.transform.PassContext(now.opt_level, *passes, config=config | dict(now.config))


def module_pass(name: str, change: Callable[[tvm.IRModule], tvm.IRModule]) -> tvm.transform.Pass:
    return tvm.transform.module_pass(lambda m, _: change(m), opt_level=0, name=f"tvm_passes.{name}")


def function_pass(
    name: str, rewrite: Callable[[Graph, relax.BlockBuilder], relax.Function | None]
) -> tvm.transform.Pass:
    """`rewrite` may add functions to the builder. It returns None to leave a function alone."""

    def change(module: tvm.IRModule) -> tvm.IRModule:
        builder = relax.BlockBuilder(module)
        results = ((var, rewrite(graph, builder)) for var, graph in functions(module))
        changed = {var: function for var, function in results if function is not None}
        return tidied(builder.get(), changed) if changed else module

    return module_pass(name, change)


def rule_pass(name: str, *rules: Rule) -> tvm.transform.Pass:
    """A pass that gives each binding to the first rule that takes it."""

    def rewrite(graph: Graph, _: relax.BlockBuilder) -> relax.Function | None:
        new = {}
        for var in graph.values:
            results = (rule(graph, var) for rule in rules)
            if (value := next((r for r in results if r is not None), None)) is not None:
                new[var] = value
        return with_values(graph.function, new) if new else None

    return function_pass(name, rewrite)
