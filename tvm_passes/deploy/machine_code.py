"""The machine code of a model's kernels. One that an earlier shape has is not compiled again."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from string import digits

import tvm
import tvm_ffi
from tvm.target import Target

from .._tvm import PrimFunc, tir
from .._tvm.codegen import object_code
from .._tvm.nodes import contains
from .._tvm.relax import renamed
from .._tvm.runtime import load_library
from ..files import temporary_folder
from .toolchain import Toolchain

Names = dict[tvm.ir.GlobalVar, tvm.ir.GlobalVar]
"""For each of a module's functions, what it is called in a build."""
_PARTS_KEPT = 3
"""To know a part's kernels again takes their TensorIR, which is tens of megabytes."""


class _Body:
    """Equal for kernels that differ only in their names."""

    def __init__(self, func: PrimFunc) -> None:
        self.func = func.without_attr("global_symbol")
        self._hash = tvm_ffi.structural_hash(self.func)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Body) and tvm_ffi.structural_equal(self.func, other.func)


@dataclass(eq=False)
class Part:
    """Kernels that were compiled together."""

    module: tvm.runtime.Module
    symbols: set[str]
    _object_code: bytes = b""

    @property
    def is_linked(self) -> bool:
        return bool(self.module.kind != "llvm")

    def object_code(self) -> bytes:
        self._object_code = self._object_code or object_code(self.module)
        return self._object_code

    def link(self, linker: Toolchain) -> None:
        """It becomes a library that is loaded, in place of LLVM's IR."""
        with temporary_folder() as folder:
            (folder / "kernels.o").write_bytes(self.object_code())
            linker.cc(folder, "-shared", "-o", "kernels.so", "kernels.o", "-lm")
            self.module = load_library(str(folder / "kernels.so"))


MachineCode = dict[Part, dict[_Body, tvm.ir.GlobalVar]]
"""The parts of one model that were used last, each with the kernels that other builds may use.
No two of them have a symbol in common."""


class Draft:
    """The kernels of one build, as its shapes are lowered one by one."""

    def __init__(self, earlier: MachineCode) -> None:
        self._earlier = earlier
        self._homes = {body: part for part, bodies in earlier.items() for body in bodies}
        self._known = {body: earlier[part][body] for body, part in self._homes.items()}
        self._taken = {name for part in earlier for name in part.symbols}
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
        parts, earlier = list(self._used), self._earlier
        for part in parts:
            earlier[part] = earlier.pop(part)
        if self._new:
            built = tir.build(tvm.IRModule(self._new, attrs=attrs), target)
            parts.append(Part(built, {var.name_hint for var in self._new}))
            earlier[parts[-1]] = {body: v for body, v in self._known.items() if v in self._new}
        for part in list(earlier)[:-_PARTS_KEPT]:
            del earlier[part]
        return parts
