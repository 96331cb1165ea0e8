"""Reading a function that is a list of allocations and kernel calls: who uses which memory."""

from __future__ import annotations

from collections.abc import Sequence

import tvm
from tvm import relax

from ..._tvm import PrimFunc, tir
from ..._tvm.nodes import calls_runtime, operator
from ..values import static_shape


def view_offset(value: relax.Expr) -> int | None:
    """Where in its first argument `value` starts, if it is a view at a fixed place."""
    if operator(value) == "view" and isinstance(value.args[3], tir.IntImm):
        return int(value.args[3])
    return 0 if operator(value) == "reshape" else None


class Lowered:
    """Only the outermost bindings are read. Whatever a branch uses is `exposed`."""

    def __init__(self, function: relax.Function, module: tvm.IRModule) -> None:
        self._function, self._module = function, module
        self._kernels: dict[str, PrimFunc | None] = {}
        self.bindings = [binding for block in function.body.blocks for binding in block.bindings]
        self.allocations: dict[relax.Var, relax.Expr] = {}
        """The allocations that have a fixed size."""
        self.owners = {var: var for var in function.params if static_shape(var.ty) is not None}
        """For a tensor, the allocation or the parameter whose memory it is, or is a view of."""
        self.exposed: set[relax.Var] = set()
        """Owners that are results, or that reach anything but a kernel that takes any offset."""
        self._tuples: dict[relax.Var, list[relax.Expr]] = {}
        for binding in self.bindings:
            self._read(binding)
        self._expose(function.body.body)

    def kernel(self, value: relax.Expr) -> PrimFunc | None:
        """What `value` calls, if that is one of the module's kernels and needs no runtime."""
        if not isinstance(value, relax.Call) or not isinstance(value.op, tvm.ir.GlobalVar):
            return None
        if (name := value.op.name_hint) not in self._kernels:
            func = self._module[name]
            is_plain = isinstance(func, tir.PrimFunc) and not calls_runtime(func)
            self._kernels[name] = func if is_plain else None
        return self._kernels[name]

    def _read(self, binding: relax.Binding) -> None:
        var, value = binding.var, binding.value
        if isinstance(value, relax.TupleGetItem) and value.tuple_value in self._tuples:
            value = self._tuples[value.tuple_value][value.index]
        elif static_shape(var.ty) is not None and view_offset(value) is not None:
            value = value.args[0]
        if isinstance(binding, relax.MatchCast):
            self._expose(value)
        elif operator(value) == "alloc_tensor" and 0 not in (static_shape(var.ty) or (0,)):
            self.allocations[var], self.owners[var] = value, var
        elif value in self.owners:
            self.owners[var] = self.owners[value]
        elif isinstance(value, relax.Tuple):
            self._tuples[var] = list(value.fields)
        elif self.kernel(value) is None:
            self._expose(value)

    def _expose(self, value: relax.Expr) -> None:
        for var in relax.analysis.free_vars(value):
            for field in self._tuples.get(var, ()):
                self._expose(field)
            if var in self.owners:
                self.exposed.add(self.owners[var])

    def with_bindings(self, bindings: Sequence[relax.Binding]) -> relax.Function:
        f = self._function
        body = relax.SeqExpr([relax.BindingBlock(list(bindings))], f.body.body)
        return relax.Function(f.params, body, f.ret_ty, f.is_pure, f.attrs)
