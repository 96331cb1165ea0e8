"""The machine code of a model's kernels. One that an earlier shape has is not compiled again."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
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

    @cached_property
    def object_code(self) -> bytes:
        return object_code(self.module)


class MachineCode:
    """For one target. A part is forgotten with the last build that has it."""

    def __init__(self) -> None:
        self._parts = weakref.WeakSet[Part]()

    def compile(
        self, modules: Sequence[tvm.IRModule], target: Target
    ) -> tuple[list[Part], list[Names]]:
        """The parts that hold the modules' kernels, and each module's names for them."""
        all_kernels = [_kernels(module) for module in modules]
        # A kernel that calls another is equal to none, and must be compiled with the other.
        may_share = not any(contains(f, tvm.ir.GlobalVar) for k in all_kernels for f in k.values())
        homes = {body: part for part in self._parts if may_share for body in part.names}
        known = {body: part.names[body] for body, part in homes.items()}
        taken = {var.name_hint for var in known.values()}
        new: dict[tvm.ir.GlobalVar, PrimFunc] = {}
        parts, all_names = [], []
        for kernels in all_kernels:
            names, own = {}, {}
            for var, func in kernels.items():
                if not may_share or (body := _Body(func)) not in known:
                    names[var], own[var] = _unused(var, taken, kernels), func
                    known |= {body: names[var]} if may_share else {}
                else:
                    names[var] = known[body]
                    parts += [homes[body]] if body in homes else []
            new |= {names[var]: renamed(func, var, names) for var, func in own.items()}
            all_names.append(names)
        if new:
            built = tir.build(tvm.IRModule(new, attrs=modules[0].attrs), target)
            parts.append(Part(built, {body: var for body, var in known.items() if var in new}))
            self._parts.add(parts[-1])
        return list(dict.fromkeys(parts)), all_names


def _kernels(module: tvm.IRModule) -> dict[tvm.ir.GlobalVar, PrimFunc]:
    return {var: f for var, f in module.functions_items() if isinstance(f, tir.PrimFunc)}


def _unused(
    var: tvm.ir.GlobalVar, taken: set[str], others: Iterable[tvm.ir.GlobalVar]
) -> tvm.ir.GlobalVar:
    """`var`, or one with another number. Its name is taken from now on."""
    if var.name_hint in taken:
        avoided, stem = taken | {each.name_hint for each in others}, var.name_hint.rstrip(digits)
        var = tvm.ir.GlobalVar(next(f"{stem}{n}" for n in count(1) if f"{stem}{n}" not in avoided))
    taken.add(var.name_hint)
    return var
