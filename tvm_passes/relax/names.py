"""Keep each value under the name of the model's layer that it is a part of.

TVM makes up a name, such as `lv3`, for each inner call of a nested expression. Converters and
passes write those, so such a value is a step towards the first named value that depends on it.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

import tvm
from tvm import relax

from .._tvm.nodes import map_nodes
from .graph import module_pass, own_functions


def bindings_in(body: relax.SeqExpr) -> Iterator[relax.Binding]:
    """In order. Those of an `If`'s branches come before its own."""
    for block in body.blocks:
        for binding in block.bindings:
            if isinstance(value := binding.value, relax.If):
                yield from bindings_in(value.true_branch)
                yield from bindings_in(value.false_branch)
            yield binding


def names_in(module: tvm.IRModule) -> set[str]:
    functions = [function for _, function in own_functions(module)]
    params = {str(var.name) for function in functions for var in function.params}
    return params | {str(b.var.name) for f in functions for b in bindings_in(f.body)}


def name_values(layers: Container[str]) -> tvm.transform.Pass:
    """A value whose name is not one of `layers` takes that of its first reader."""

    def transform(module: tvm.IRModule) -> tvm.IRModule:
        module = module.clone()
        for name, function in own_functions(module):
            module[name] = _named(function, layers)
        return module

    return module_pass("NameValues", transform)


def _named(function: relax.Function, layers: Container[str]) -> relax.Function:
    bindings = list(bindings_in(function.body))
    unnamed = {binding.var for binding in bindings if binding.var.name not in layers}
    new: dict[relax.Var, relax.Var] = {}
    for binding in reversed(bindings) if unnamed else ():
        if (name := new.get(binding.var, binding.var).name) in layers:
            for var in unnamed.intersection(relax.analysis.free_vars(binding.value)):
                new[var] = type(var)(name, var.ty)
    return map_nodes(function, relax.Var, lambda var: new.get(var, var)) if new else function
