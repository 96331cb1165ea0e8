"""A model, its shapes and a target, compiled into a library or a bundle."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tvm
from tvm.ir.transform import PassContext
from tvm.target import Target

from ._tvm.relax import fresh_outputs
from .deploy import cpu, gpu
from .deploy.bundle import Bundle, budget
from .deploy.bundle.memory import Memory
from .deploy.bundle.steps import Steps
from .deploy.library import Manifest, Unlinked, with_manifest
from .dump import Dump
from .errors import reported_as
from .fold.plan import Options
from .fold.report import Report, joined
from .kernels.backends import Backend
from .kernels.cpu.machine import Machine
from .program import Program
from .relax.graph import with_defaults
from .relax.pipeline import Pipeline
from .runtime.model import Build
from .signature import Signature


@dataclass(frozen=True)
class Request:
    """A model to compile, for the fixed shapes of each of `signatures`."""

    program: Program
    signatures: Sequence[Signature]
    target: Target
    options: Options
    dump: Dump | None = None
    precision: str | None = None

    def library(self) -> Build:
        """For TVM's virtual machine."""
        target, signature = self.target, self.signatures[0]
        module, report = self.program.folded(signature, self.options)
        with self._compiling():
            module, passes = self._lowered(module, Backend.of(target, self.precision), False)
            report = joined(report, Report(warnings=passes.shape_warnings))
            if arch := gpu.architecture(target):
                gpu.prefer_nvcc()
            fresh = fresh_outputs(module["main"], len(signature.outputs))
            machine = cpu.architecture(target), tuple(cpu.features(target)), arch
            manifest = Manifest(signature, report, *machine, fresh, self.precision)
            module = with_manifest(module, manifest)
            built = tvm.compile(module, target, relax_pipeline=None)
            if self.dump:
                self.dump.kernels(module, passes.calls, target, False)
        return Build(manifest, built.mod, partial(Unlinked, module, built, target), passes.calls)

    def bundle(
        self,
        name: str,
        threads: int | None,
        capacity: int | None = None,
        max_ram: int | None = None,
    ) -> tuple[Bundle, Report]:
        """As C that needs no runtime. Its arena has scratch for `threads` threads."""
        folded, report = self.program.folded(self.signatures[0], self.options)
        backend, machine = Backend.of(self.target, self.precision), Machine.of(self.target)
        count = threads or machine.cores

        def lower(device: Machine) -> budget.Draft:
            module, passes = self._lowered(folded, replace(backend, device=device), True)
            memory = Memory(Steps(module, self.signatures[0], count, capacity))
            return budget.Draft(module, passes.calls, passes.shape_warnings, memory)

        with self._compiling():
            draft = budget.within(max_ram, machine, lower)
            bundle = Bundle.of(draft.memory, self.target, name, self.precision)
            if self.dump:
                self.dump.kernels(draft.module, draft.calls, self.target, True)
        return bundle, joined(report, Report(warnings=draft.warnings))

    def _lowered(
        self, module: tvm.IRModule, backend: Backend, for_bundle: bool
    ) -> tuple[tvm.IRModule, Any]:
        """The module after our passes, and those passes, which know what they did."""
        options = replace(self.options, fold=False)
        after_phase = self.dump.phase if self.dump else None
        passes: Any = Pipeline(options, for_bundle, after_phase, lambda _: backend)
        return passes(module), passes

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        # `Model.run` checks the inputs. Without its own checks a kernel builds in half the time.
        # But a second context would restart the caller's instruments, which resets some.
        is_watched = bool(PassContext.current().instruments)
        context = nullcontext() if is_watched else with_defaults({"tirx.disable_assert": True})
        with reported_as("TVM cannot compile the model"), self.target, context:
            yield
