"""A model, its shapes and a target, compiled into a library or a bundle."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import tvm
from tvm.ir.transform import PassContext
from tvm.target import Target

from ._tvm.relax import fresh_outputs
from .deploy import cpu, gpu
from .deploy.bundle import Bundle, budget
from .deploy.bundle.memory import Memory
from .deploy.bundle.steps import Shared, Steps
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
        backend, machine = Backend.of(self.target, self.precision), Machine.of(self.target)
        machine, count = replace(machine, cores=threads or machine.cores), len(self.signatures)
        dumps = [self.dump and self.dump.of_shape(i, count) for i in range(count)]
        order = _lead_first(self.signatures)
        # Only the last is kept for another attempt, since each has a copy of the weights.
        folded = lru_cache(1)(lambda i: self.program.folded(self.signatures[i], self.options))

        def lower_shape(i: int, planner: Backend, shared: Shared) -> budget.Lowered:
            module, report = folded(i)
            with self._compiling():
                request = replace(self, dump=dumps[i])
                module, passes = Request._lowered(request, module, planner, True)
                steps = Steps(module, self.signatures[i], shared, capacity)
            report = joined(report, Report(warnings=passes.shape_warnings))
            return budget.Lowered(steps, passes.calls, report, module if self.dump else None)

        def lower(device: Machine) -> budget.Draft:
            planner, shared = replace(backend, device=device), Shared(device.cores)
            lowered = {i: lower_shape(i, planner, shared) for i in order}
            shapes = [lowered[i] for i in range(count)]
            return budget.Draft(shapes, Memory([shape.steps for shape in shapes], shared))

        draft = budget.within(max_ram, machine, lower)
        with self._compiling():
            bundle = Bundle.of(draft.memory, self.target, name, self.precision)
            for dump, shape in zip(dumps, draft.shapes, strict=True):
                if dump:
                    dump.kernels(shape.module, shape.calls, self.target, True)
        warnings = dict.fromkeys(text for i in order for text in draft.shapes[i].report.warnings)
        return bundle, replace(draft.shapes[order[0]].report, warnings=tuple(warnings))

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


def _lead_first(signatures: Sequence[Signature]) -> list[int]:
    """Their numbers, with that of median size first: the others pack their weights as it does."""
    sizes = [sum(math.prod(port.guess()) for port in each.inputs) for each in signatures]
    lead = sorted(range(len(sizes)), key=sizes.__getitem__)[len(sizes) // 2]
    return [lead, *(i for i in range(len(sizes)) if i != lead)]
