"""A model that is compiled for one or more sets of shapes: to run as it is, or to link."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import relax
from tvm.target import Target

from .._tvm.nodes import contains
from .._tvm.relax import external_modules, fresh_outputs, renamed, with_bytecode
from ..kernels.cuda.gather import gather
from ..kernels.cuda.gpu import Gpu
from ..signature import Input, Signature
from ..sizes import itemsize
from . import direct, gpu, manifest
from .machine_code import Draft, Names, Part
from .manifest import Contents, Entry, Manifest
from .weights import Weight

Functions = dict[tvm.ir.GlobalVar, relax.Function]


def entry_of(
    module: tvm.IRModule, signature: Signature, kernels: Names, suffix: str, target: Target
) -> tuple[Entry, Functions, dict[str, Weight]]:
    """For a `module` that is lowered for the virtual machine. Its functions' names get `suffix`."""
    own = {var: f for var, f in module.functions_items() if isinstance(f, relax.Function)}
    main, count = module.get_global_var("main"), len(signature.outputs)
    entry = Entry(signature, f"main{suffix}", tuple(fresh_outputs(own[main], count)))
    names = {var: tvm.ir.GlobalVar(var.name_hint + suffix) if suffix else var for var in own}
    is_recursive = any(contains(f, tvm.ir.GlobalVar, main.same_as) for f in own.values())
    weights: dict[str, Weight] = {}
    on_gpu = bool(gpu.architecture(target))
    if direct.only_launches(module) if on_gpu else not is_recursive:
        names[main] = tvm.ir.GlobalVar(name := f"tvm_passes_direct{suffix}")
        own[main], described, weights = direct.split(module, name, count, takes_weights=not on_gpu)
        entry = replace(entry, direct=described)
    functions = {names[var]: renamed(f, var, {**kernels, **names}) for var, f in own.items()}
    return entry, functions, weights


def with_gathers(entry: Entry, draft: Draft, target: Target) -> Entry:
    """For a GPU: `draft` gains the kernels with which a call reads inputs that have any strides."""

    def added(port: Input) -> str:
        if math.prod(shape := port.guess()) < 2:
            return ""
        kernel = gather(shape, itemsize(port.dtype), Gpu.of(target))
        name = "tvm_passes_strided_input"
        (symbol,) = draft.add(
            tvm.IRModule({name: kernel.with_attr("global_symbol", name)})
        ).values()
        return str(symbol.name_hint)

    return replace(entry, gathers=tuple(map(added, entry.signature.inputs)))


@dataclass(frozen=True)
class Executable:
    manifest: Manifest
    functions: Functions
    parts: Sequence[Part]
    weights: Mapping[str, Weight]
    target: Target
    attrs: tvm.ir.DictAttrs
    """Of the user's own module, which may bring code from other compilers."""

    def module(self) -> tvm.runtime.Module:
        """For our runtime. LLVM emits the kernels' machine code when they are first called for."""
        return self._with_bytecode(self.functions, self.parts)

    def for_library(self, contents: Contents) -> tvm.runtime.Module:
        """With what TVM's runtime calls: each `main`, and the manifest."""
        functions, numbers = dict(self.functions), {d: i for i, d in enumerate(contents.weights)}
        by_name = {var.name_hint: var for var in functions}
        for entry in self.manifest.entries:
            if entry.direct:
                callee = by_name[entry.direct.function]
                main = direct.allocating_main(entry, callee, functions[callee], numbers)
                functions[tvm.ir.GlobalVar(entry.function)] = main
        builder = relax.BlockBuilder()
        with builder.function(manifest.FUNCTION, []):
            text = replace(self.manifest, contents=contents).to_json()
            builder.emit_func_output(tvm.ir.StringImm(text))
        # The linker is given the machine code of all the parts.
        parts = [part for part in self.parts if not part.is_linked]
        return self._with_bytecode(functions | dict(builder.get().functions_items()), parts)

    def _with_bytecode(self, functions: Functions, parts: Sequence[Part]) -> tvm.runtime.Module:
        kernels, (others, constants) = (p.module for p in parts), external_modules(self.attrs)
        return with_bytecode(tvm.IRModule(functions), [*kernels, *others], constants, self.target)
