"""A model, its shapes and a target, compiled into a library or a bundle."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import tvm
from tvm.ir.transform import PassContext
from tvm.target import Target

from .deploy import cpu, gpu, nvcc
from .deploy.bundle import Bundle, budget
from .deploy.bundle.memory import Memory
from .deploy.bundle.steps import Shared, Steps
from .deploy.executable import Executable, Functions, entry_of, with_gathers
from .deploy.machine_code import Draft, MachineCode
from .deploy.manifest import Entry, Manifest
from .deploy.weights import SharedWeights, Weight
from .dump import Dump
from .errors import reported_as
from .fold.plan import Options
from .fold.report import Report, joined
from .kernels.backends import Backend, Layouts, forget_kernels
from .kernels.cpu.machine import L3_BYTES_PER_CYCLE, Machine, is_measured
from .kernels.kernel import KernelCall
from .kernels.notes import notes
from .program import Program
from .relax.graph import with_defaults
from .relax.pipeline import Pipeline
from .runtime import batches
from .runtime.cgroups import cpu_quota
from .runtime.threads import MOST_THREADS
from .signature import Signature
from .sizes import size_in_bytes


@dataclass(frozen=True)
class _Lowered:
    """The model for one set of shapes, after our passes."""

    number: int
    module: tvm.IRModule
    report: Report
    calls: list[KernelCall]
    layouts: Layouts
    """Its own, and those of the shapes before it."""


@dataclass(frozen=True)
class Request:
    """A model to compile, for the fixed shapes of each of `signatures`."""

    program: Program
    signatures: Sequence[Signature]
    target: Target
    options: Options
    dump: Dump | None = None
    precision: str | None = None
    code: MachineCode = field(default_factory=dict)
    """Requests that differ only in their shapes share it."""

    def library(
        self, threads: int | None, open_batch: Sequence[str], layouts: Layouts
    ) -> tuple[Executable, list[list[KernelCall]]]:
        """For TVM's virtual machine, with the calls of each shape. `layouts` are those in
        which earlier builds have the weights."""
        target, count = self.target, len(self.signatures)
        are_listed = count > 1 and not open_batch
        backend = _backend(target, self.precision, threads).following(layouts, are_listed)
        order = self._median_first() if are_listed else range(count)
        arch = gpu.architecture(target)
        # Each shape is done with before the next, since it has its own copy of the weights.
        draft, shared = Draft(self.code), SharedWeights()
        entries: dict[int, Entry] = {}
        functions: Functions = {}
        weights: dict[str, Weight] = {}
        calls: dict[int, list[KernelCall]] = {}
        reports = []
        for shape in self._lowered(self._folded, backend, order, False):
            with _compiling(self.target):
                if dump := self._dump_of(shape.number):
                    dump.kernels(shape.module, shape.calls, target, False)
                names, suffix = draft.add(shape.module), f"_{shape.number}" if count > 1 else ""
                about = self.signatures[shape.number], names, suffix, target
                entry, own, packed = entry_of(shape.module, *about)
                entries[shape.number] = with_gathers(entry, draft, target) if arch else entry
            functions, weights = functions | own, weights | shared.share(packed)
            reports.append(shape.report)
            layouts, attrs = shape.layouts, shape.module.attrs
            symbols = {var.name_hint: new.name_hint for var, new in names.items()}
            # A function of TVM's runtime is not in the module, and keeps its name.
            symbols = {c.function: c.function for c in shape.calls if c.is_fallback} | symbols
            calls[shape.number] = [
                replace(c, function=symbols.get(c.function, "")) for c in shape.calls
            ]
        del shape, packed
        forget_kernels()
        with _compiling(self.target):
            parts = draft.compiled(target, attrs)
        manifest = Manifest(
            tuple(entries[number] for number in range(count)),
            _merged(reports),
            cpu.architecture(target),
            tuple(cpu.features(target)),
            arch,
            self.precision,
            tuple(open_batch),
            _batch_costs(entries[0], calls[0], backend),
            layouts,
            cuda_graph=notes(target).get("cuda_graph") == "True",
        )
        executable = Executable(manifest, functions, parts, weights, target, attrs)
        return executable, [calls[number] for number in range(count)]

    def bundle(
        self,
        name: str,
        threads: int | None,
        capacity: int | None = None,
        max_ram: int | None = None,
    ) -> tuple[Bundle, Report]:
        """As C that needs no runtime. Its arena has scratch for `threads` threads."""
        backend = Backend.of(self.target, self.precision).following({}, len(self.signatures) > 1)
        machine, order = backend.device, self._median_first()
        assert isinstance(machine, Machine)
        # Only the last is kept for another attempt, since each has a copy of the weights.
        folded = lru_cache(1)(self._folded)

        def lower(device: Machine) -> budget.Draft:
            shared, shapes = Shared(device.cores), {}
            for each in self._lowered(folded, replace(backend, device=device), order, True):
                with _compiling(self.target):
                    steps = Steps(each.module, self.signatures[each.number], shared, capacity)
                module = each.module if self.dump else None
                shapes[each.number] = budget.Lowered(steps, each.calls, each.report, module)
            in_order = [shapes[number] for number in sorted(shapes)]
            return budget.Draft(in_order, Memory([shape.steps for shape in in_order], shared))

        draft = budget.within(max_ram, replace(machine, cores=threads or machine.cores), lower)
        with _compiling(self.target):
            bundle = Bundle.of(draft.memory, self.target, name, self.precision)
            for number, shape in enumerate(draft.shapes):
                if dump := self._dump_of(number):
                    dump.kernels(shape.module, shape.calls, self.target, True)
        return bundle, _merged([draft.shapes[number].report for number in order])

    def _median_first(self) -> list[int]:
        """The shapes' numbers. The others pack their weights as the first does."""
        sizes = [sum(map(math.prod, each.shapes)) for each in self.signatures]
        first = sorted(range(len(sizes)), key=sizes.__getitem__)[len(sizes) // 2]
        return [first, *(number for number in range(len(sizes)) if number != first)]

    def _folded(self, number: int) -> tuple[tvm.IRModule, Report]:
        return self.program.folded(self.signatures[number], self.options)

    def _dump_of(self, number: int) -> Dump | None:
        return self.dump and self.dump.of_shape(number, len(self.signatures))

    def _lowered(
        self,
        folded: Callable[[int], tuple[tvm.IRModule, Report]],
        backend: Backend,
        order: Iterable[int],
        for_bundle: bool,
    ) -> Iterator[_Lowered]:
        options = replace(self.options, fold=False)
        for number in order:
            (module, report), dump = folded(number), self._dump_of(number)
            after_phase = dump.phase if dump else None
            passes: Any = Pipeline(options, for_bundle, after_phase, _always(backend))
            with _compiling(self.target):
                module = passes(module)
            report = joined(report, Report(warnings=passes.shape_warnings))
            backend = backend.after(passes.calls)
            yield _Lowered(number, module, report, passes.calls, backend.layouts)


def kernel_calls(module: tvm.IRModule, target: Target, threads: int | None) -> list[KernelCall]:
    """Those that a library would make for `module`, which is folded. No code is generated."""
    backend = _backend(target, None, threads)
    passes: Any = Pipeline(Options(fold=False), for_bundle=True, backend_for=_always(backend))
    with _compiling(target):
        passes(module)
    return list(passes.calls)


def _backend(target: Target, precision: str | None, threads: int | None) -> Backend:
    """With tiles for the threads that were asked for, or that this machine can give."""
    backend = Backend.of(target, precision)
    if not isinstance(machine := backend.device, Machine):
        return backend
    if is_measured(target):
        cores = int(min(machine.cores, cpu_quota(), threads or machine.cores))
    else:
        cores = min(threads or machine.cores, MOST_THREADS)
    return replace(backend, device=replace(machine, cores=cores))


@contextmanager
def _compiling(target: Target) -> Iterator[None]:
    # `Model.run` checks the inputs. Without its own checks a kernel builds in half the time.
    # But a second context would restart the caller's instruments, which resets some.
    is_watched = bool(PassContext.current().instruments)
    context = nullcontext() if is_watched else with_defaults({"tirx.disable_assert": True})
    exactly = nvcc.exactly(arch) if (arch := gpu.architecture(target)) else nullcontext()
    with reported_as("TVM cannot compile the model"), target, context, exactly:
        yield


def _always(backend: Backend) -> Callable[[Target], Backend]:
    return lambda _: backend


def _merged(reports: Sequence[Report]) -> Report:
    """The first, with the warnings of all."""
    more = (text for report in reports[1:] for text in report.warnings)
    new = dict.fromkeys(text for text in more if text not in reports[0].warnings)
    return joined(reports[0], Report(warnings=tuple(new)))


def _batch_costs(entry: Entry, calls: Sequence[KernelCall], backend: Backend) -> tuple[float, ...]:
    if not isinstance(machine := backend.device, Machine) or not entry.direct:
        return ()
    # A core does two multiply-adds of a vector in a cycle.
    speed = 4 * machine.lanes("float32") * machine.cores
    kernels = [
        (c.operations / speed, c.weight_bytes / machine.memory_bytes_per_cycle) for c in calls
    ]
    # Each tensor is touched, even in a model that multiplies nothing.
    ports = [(port.dtype, port.guess()) for port in entry.signature.inputs]
    ports += filter(None, entry.direct.outputs)
    touched = sum(entry.direct.storages) + sum(size_in_bytes(shape, t) for t, shape in ports)
    return batches.estimated_costs([*kernels, (touched / L3_BYTES_PER_CYCLE, 0)])
