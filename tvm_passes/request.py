"""A model, its shapes and a target, compiled into a library or a bundle."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
from tvm.ir.transform import PassContext
from tvm.target import Target

from .deploy import cpu, gpu
from .deploy.bundle import Bundle, budget
from .deploy.bundle.memory import Memory
from .deploy.bundle.steps import Steps
from .deploy.executable import Executable, Functions, entry_of
from .deploy.machine_code import MachineCode
from .deploy.manifest import Entry, Manifest
from .deploy.weights import Weight
from .dump import Dump
from .errors import reported_as
from .fold.plan import Options
from .fold.report import Report, joined
from .kernels.backends import Backend, Layouts
from .kernels.cpu.machine import Machine, is_measured
from .kernels.kernel import KernelCall
from .program import Program
from .relax.graph import with_defaults
from .relax.pipeline import Pipeline
from .runtime import batches
from .runtime.cgroups import cpu_quota
from .runtime.threads import MOST_THREADS
from .signature import Signature


def lead_first(signatures: Sequence[Signature]) -> list[int]:
    """The order in which to lower them. The others follow the layouts of the one of median size."""
    numbers = range(len(signatures))
    by_size = sorted(numbers, key=lambda i: sum(map(math.prod, signatures[i].shapes)))
    return sorted(numbers, key=by_size[len(by_size) // 2].__ne__)


def _batch_costs(calls: Sequence[KernelCall], backend: Backend) -> tuple[float, ...]:
    if not isinstance(machine := backend.device, Machine):
        return ()
    # A core does two multiply-adds of a vector in a cycle.
    speed = 4 * machine.lanes("float32") * machine.cores
    return batches.estimated_costs(
        (call.operations / speed, call.weight_bytes / machine.memory_bytes_per_cycle)
        for call in calls
    )


@dataclass(frozen=True)
class Request:
    """A model to compile, for the fixed shapes of each of `signatures`."""

    program: Program
    signatures: Sequence[Signature]
    target: Target
    options: Options
    dump: Dump | None = None
    precision: str | None = None
    code: MachineCode = field(default_factory=MachineCode)
    """Requests that differ only in their shapes share it."""

    def library(
        self, threads: int | None, open_batch: Sequence[str], layouts: Layouts
    ) -> tuple[Executable, list[KernelCall]]:
        """For TVM's virtual machine, with the calls of the first shape. `layouts` are those in
        which earlier builds have the weights."""
        target, signatures = self.target, self.signatures
        are_listed = len(signatures) > 1 and not open_batch
        backend = self._backend(threads).following(layouts, are_listed)
        lowered: dict[int, tuple[tvm.IRModule, Report, list[KernelCall]]] = {}
        for number in lead_first(signatures) if are_listed else range(len(signatures)):
            module, report = self.program.folded(signatures[number], self.options)
            with self._compiling():
                module, passes = self._lowered(module, backend, False)
            report = joined(report, Report(warnings=passes.shape_warnings))
            lowered[number], backend = (module, report, passes.calls), backend.after(passes.calls)
        modules, (report, *_), (calls, *_) = zip(*map(lowered.get, sorted(lowered)), strict=True)
        if arch := gpu.architecture(target):
            gpu.prefer_nvcc()
        with self._compiling():
            if self.dump:
                self.dump.kernels(modules[0], calls, target, False)
            parts, names = self.code.compile(modules, target)
            entries: list[Entry] = []
            functions: Functions = {}
            weights: dict[str, Weight] = {}
            for number, shape in enumerate(zip(modules, signatures, names, strict=True)):
                suffix = f"_{number}" if len(signatures) > 1 else ""
                entry, own, packed = entry_of(*shape, suffix, target)
                entries.append(entry)
                functions, weights = functions | own, packed | weights
        machine = cpu.architecture(target), tuple(cpu.features(target)), arch
        batch = tuple(open_batch), _batch_costs(calls, backend)
        manifest = Manifest(
            tuple(entries), report, *machine, self.precision, *batch, backend.layouts
        )
        symbols = {var.name_hint: new.name_hint for var, new in names[0].items()}
        calls = [replace(call, function=symbols.get(call.function, "")) for call in calls]
        return Executable(manifest, functions, parts, weights, target, modules[0].attrs), calls

    def _backend(self, threads: int | None) -> Backend:
        """With tiles for the threads that were asked for, or that this machine can give."""
        backend = Backend.of(self.target, self.precision)
        if not isinstance(machine := backend.device, Machine):
            return backend
        if is_measured(self.target):
            cores = int(min(machine.cores, cpu_quota(), threads or machine.cores))
        else:
            cores = min(threads or machine.cores, MOST_THREADS)
        return replace(backend, device=replace(machine, cores=cores))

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
