"""Which of the model's layers each call computes, for the kernels that the claim did not write.

A call that is fused with no other still has its layer's name, on its result. TVM's fusion drops
the names of what it joins, and makes equal groups share one function. So the operators inside a
fused call are recognised by what they compute: the same function of the same values as before.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterator
from itertools import pairwise

import tvm
from tvm import relax

from ..._tvm import PrimFunc, tir
from ..._tvm.relax import is_builtin
from ...kernels.kernel import KernelCall
from ..graph import module_pass, own_functions
from ..names import bindings_in

_OURS = "tvm_passes_"
"""Begins the name of each function that we add to a module."""


class Origins:
    """For one run of the pipeline. `layers` are the names that the module came with."""

    def __init__(self, layers: Container[str]) -> None:
        self._layers = layers
        self._fused: dict[tuple[str, str, str], list[str]] = {}
        """By the names of the caller, of the fused function and of its result."""

    def note_fusion(self, before: tvm.IRModule, after: tvm.IRModule) -> None:
        for caller, function in own_functions(before):
            values = _Values(after)
            names: dict[int, deque[str]] = defaultdict(deque)
            for binding, parts in values.of(function):
                for part in parts:
                    names[part].append(str(binding.var.name))
            for binding, parts in values.of(after[caller]):
                found = [names[part].popleft() for part in parts if names[part]]
                if _fused_callee(binding.value, after) is not None:
                    key = caller.name_hint, binding.value.op.name_hint, str(binding.var.name)
                    self._fused[key] = found

    def log_calls(
        self, log: list[KernelCall], has_schedule: Callable[[PrimFunc], bool]
    ) -> tvm.transform.Pass:
        """Adds to `log` the calls of the functions that it lacks. It runs once allocations are
        explicit, when what has become a view or a constant is no longer a call."""

        def transform(module: tvm.IRModule) -> tvm.IRModule:
            claimed = {call.function for call in log}
            for caller, function in own_functions(module):
                for name, func, result in _calls(function, module):
                    if name in claimed:
                        continue
                    names = self._fused.get((caller.name_hint, name, result), [result])
                    layers = tuple(dict.fromkeys(x for x in names if x in self._layers))
                    is_ours = name.startswith(_OURS) and func is not None and has_schedule(func)
                    kernel = name.removeprefix(_OURS).rstrip("0123456789") if is_ours else name
                    log.append(KernelCall(name, kernel, layers, is_fallback=not is_ours))
            return module

        return module_pass("LogCalls", transform)


def _calls(
    function: relax.Function, module: tvm.IRModule
) -> Iterator[tuple[str, PrimFunc | None, str]]:
    """Each callee's name, its body unless it is in TVM's runtime, and the name of its result."""
    for binding, following in pairwise([*bindings_in(function.body), None]):
        assert binding is not None
        callee = binding.value.op if isinstance(binding.value, relax.Call) else None
        if isinstance(callee, relax.ExternFunc) and not is_builtin(str(callee.global_symbol)):
            yield str(callee.global_symbol), None, str(binding.var.name)
        elif isinstance(callee, tvm.ir.GlobalVar) and isinstance(module[callee], tir.PrimFunc):
            # A kernel writes into its last arguments, which the next binding names.
            yield str(callee.name_hint), module[callee], str((following or binding).var.name)


def _fused_callee(value: relax.Expr, module: tvm.IRModule) -> relax.Function | None:
    if not isinstance(value, relax.Call) or not isinstance(value.op, tvm.ir.GlobalVar):
        return None
    callee = module[value.op]
    return callee if isinstance(callee, relax.Function) and "Primitive" in callee.attrs else None


class _Values:
    """Numbers the results of calls, so that equal calls get one number, fused or not."""

    def __init__(self, module: tvm.IRModule) -> None:
        self._module = module
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[relax.Var, Hashable] = {}
        self._computed: list[int] = []

    def of(self, function: relax.Function) -> Iterator[tuple[relax.Binding, list[int]]]:
        """Each binding, with the numbers of the calls that it makes."""
        for binding in bindings_in(function.body):
            self._computed = []
            self._known[binding.var] = self._value(binding.value)
            yield binding, self._computed

    def _value(self, x: relax.Expr) -> Hashable:
        """A tuple for a tuple, whose fields fusion may pass one by one."""
        if isinstance(x, relax.Var):
            return self._known.get(x, str(x.name))
        if isinstance(x, relax.Tuple):
            return tuple(map(self._value, x.fields))
        if isinstance(x, relax.TupleGetItem):
            whole = self._value(x.tuple_value)
            return whole[x.index] if isinstance(whole, tuple) else self._number(whole, x.index)
        if isinstance(x, tvm.ir.GlobalVar):
            return str(x.name_hint)
        if isinstance(x, tvm.ir.GenericConst):
            return self._number(hash(x))  # Its address: fusion does not copy a constant.
        if not isinstance(x, relax.Call):
            return None
        args = [*map(self._value, x.args)]
        if (callee := _fused_callee(x, self._module)) is not None:
            self._known.update(zip(callee.params, args, strict=True))
            for binding in bindings_in(callee.body):
                self._known[binding.var] = self._value(binding.value)
            return self._value(callee.body.body)
        self._computed.append(number := self._number("call", *args))
        return number

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))
