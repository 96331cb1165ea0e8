"""The machine code of a model's kernels. One that an earlier shape has is not compiled again."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from string import digits

import tvm
import tvm_ffi
from tvm.target import Target

from .._tvm import PrimFunc, tir
from .._tvm.codegen import object_code
from .._tvm.nodes import contains
from .._tvm.relax import renamed

Names = dict[tvm.ir.GlobalVar, tvm.ir.GlobalVar]
"""For each of a module's functions, what it is called in a build."""


class _Body:
    """Equal for kernels that differ only in their names."""

    def __init__(self, func: PrimFunc) -> None:
        self.func = func.without_attr("global_symbol")
        self._hash = tvm_ffi.structural_hash(self.func)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Body) and tvm_ffi.structural_equal(self.func, other.func)


@dataclass(frozen=True, eq=False)
class Part:
    """Kernels that were compiled together."""

    module: tvm.runtime.Module
    names: Mapping[_Body, tvm.ir.GlobalVar]
    """Of those that other builds may use."""
    symbols: set[str]

    @cached_property
    def object_code(self) -> bytes:
        return object_code(self.module)


class MachineCode:
    """For one target. A part is forgotten with the last build that has it."""

    def __init__(self) -> None:
        self._parts = weakref.WeakSet[Part]()

    def draft(self) -> Draft:
        return Draft(self._parts)


class Draft:
    """The kernels of one build, as its shapes are lowered one by one."""

    def __init__(self, parts: weakref.WeakSet[Part]) -> None:
        self._all_parts = parts
        self._homes = {body: part for part in parts for body in part.names}
        self._known = {body: part.names[body] for body, part in self._homes.items()}
        self._taken = {name for part in parts for name in part.symbols}
        self._new: dict[tvm.ir.GlobalVar, PrimFunc] = {}
        self._used: dict[Part, None] = {}

    def add(self, module: tvm.IRModule) -> Names:
        kernels = {var: f for var, f in module.functions_items() if isinstance(f, tir.PrimFunc)}
        # A kernel that calls another is equal to none, and must be compiled with the other.
        may_share = not any(contains(func, tvm.ir.GlobalVar) for func in kernels.values())
        names, own = {}, {}
        for var, func in kernels.items():
            if may_share and (body := _Body(func)) in self._known:
                names[var] = self._known[body]
                self._used |= {self._homes[body]: None} if body in self._homes else {}
            else:
                names[var], own[var] = self._unused(var, kernels), func
                self._known |= {body: names[var]} if may_share else {}
        self._new |= {names[var]: renamed(func, var, names) for var, func in own.items()}
        return names

    def _unused(
        self, var: tvm.ir.GlobalVar, others: Iterable[tvm.ir.GlobalVar]
    ) -> tvm.ir.GlobalVar:
        """`var`, or one with another number. Its name is taken from now on."""
        if var.name_hint in self._taken:
            avoided = self._taken | {each.name_hint for each in others}
            numbered = (f"{var.name_hint.rstrip(digits)}{n}" for n in count(1))
            var = tvm.ir.GlobalVar(next(name for name in numbered if name not in avoided))
        self._taken.add(var.name_hint)
        return var

    def compiled(self, target: Target, attrs: tvm.ir.DictAttrs) -> list[Part]:
        """The parts that hold all the kernels."""
        if not self._new:
            return list(self._used)
        built = tir.build(tvm.IRModule(self._new, attrs=attrs), target)
        names = {body: var for body, var in self._known.items() if var in self._new}
        self._all_parts.add(part := Part(built, names, {var.name_hint for var in self._new}))
        return [*self._used, part]
