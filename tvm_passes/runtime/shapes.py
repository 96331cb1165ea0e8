"""Finding the code for a call's input shapes: among a library's own, or by compiling for them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, Protocol

from ..errors import Error
from ..fold.report import Report, joined
from ..signature import Signature
from . import batches, ffi
from .builds import Build, InPieces, Plan, Runner, Shapes, Whole, output_types
from .forks import unforked
from .memory import give_back

BUILDS_KEPT = 32
_REFUSALS_KEPT = 4096
_UNKNOWN = "unknown"


class Listed:
    """The shapes of one build, and any batch if that is open."""

    def __init__(self, build: Build) -> None:
        self.latest, manifest = build, build.manifest
        signatures = [entry.signature for entry in manifest.entries]
        self.signature = Signature.covering(signatures)
        self.shapes = () if manifest.open_batch else tuple(signatures)
        self._numbers = {each.shapes: number for number, each in enumerate(signatures)}
        self._is_batched = [port.name in manifest.open_batch for port in self.signature.inputs]
        self.plans: dict[Hashable, Plan] = {}

    @property
    def report(self) -> Report:
        return self.latest.manifest.report

    def to_save(self) -> Build:
        return self.latest

    def plan(self, shapes: Shapes) -> Plan:
        build, is_batched = self.latest, self._is_batched
        if shapes in self._numbers:
            return Whole(build.runner(self._numbers[shapes]))
        if not any(is_batched):
            known = " or ".join(each.shown_shapes for each in self.shapes)
            given = self.signature.with_all(shapes).shown_shapes
            raise Error(f"the model was compiled for {known}, not for {given}")
        if not (rows := _rows(shapes, is_batched)):
            names = list(build.manifest.open_batch)
            raise Error(f"the inputs {names} must have the same number of rows, and at least one")
        numbers = {_rows(each, is_batched): number for each, number in self._numbers.items()}
        cut = batches.pieces(rows, tuple(numbers), tuple(build.manifest.batch_costs))
        return InPieces([(build.runner(numbers[size]), size) for size in cut], rows, is_batched)


class Compiler(Protocol):
    def report(self, signature: Signature) -> Report: ...
    def why_rows_mix(self, signature: Signature, batched: Sequence[str]) -> str | None: ...
    def build(self, signatures: Sequence[Signature], open_batch: Sequence[str] = ()) -> Build: ...


class OnDemand:
    """For open dimensions. One thread at a time compiles, and shapes that are ready never wait."""

    shapes: tuple[Signature, ...] = ()

    def __init__(
        self, signature: Signature, compiler: Compiler, on_eviction: Callable[[], None]
    ) -> None:
        self.signature, self._compiler, self._on_eviction = signature, compiler, on_eviction
        self._batched = signature.batched
        self._is_batched = [port.name in self._batched for port in signature.inputs]
        self._lock, self._clock = threading.RLock(), count()
        self._builds: dict[Shapes, list[Any]] = {}
        """Each with the time of its last use."""
        self._refusals: dict[Shapes, str | None] = {}
        """By the shapes of one row: why a batch of them cannot be cut."""
        self._costs: tuple[float, ...] = ()
        self._warnings: tuple[str, ...] = ()
        self.latest: Build | None = None
        self.plans: dict[Hashable, Plan] = {}
        """Emptied at each new build, so that those still in use are seen to be."""

    @property
    def report(self) -> Report:
        if self.latest:
            return joined(self.latest.manifest.report, Report(warnings=self._warnings))
        with unforked(), self._lock:
            return self._compiler.report(self.signature)

    def plan(self, shapes: Shapes) -> Plan:
        rows = _rows(shapes, self._is_batched)
        if rows > 1 and not self._why_not_cut(shapes):
            sizes = batches.best_sizes(self._costs)
            cut = batches.pieces(rows, sizes, self._costs)
            runners = {
                size: self._runner(self._resized(shapes, size)) for size in dict.fromkeys(cut)
            }
            if cut == (rows,):
                return Whole(runners[rows])
            if all(_keeps_rows(runner, size) for size, runner in runners.items()):
                return InPieces([(runners[size], size) for size in cut], rows, self._is_batched)
        return Whole(self._runner(shapes))

    def to_save(self) -> Build:
        """Only the batch may be open."""
        one_row = self.signature.with_rows(1)
        if not one_row.is_fixed:
            self.signature.require_fixed()
        if why := self._why_not_cut(one_row.shapes, is_quiet=True):
            self.signature.require_fixed(f"a library for any batch cannot be made, since {why}")
        with unforked(), self._lock:
            sizes = batches.best_sizes(self._costs)
            return self._compiler.build([*map(self.signature.with_rows, sizes)], self._batched)

    def _resized(self, shapes: Shapes, rows: int) -> Shapes:
        pairs = zip(shapes, self._is_batched, strict=True)
        return tuple((rows, *shape[1:]) if is_batched else shape for shape, is_batched in pairs)

    def _runner(self, shapes: Shapes) -> Runner:
        return self._build(shapes).runner()

    def _build(self, shapes: Shapes) -> Build:
        if not (kept := self._builds.get(shapes)):
            with unforked(), self._lock:
                if not (kept := self._builds.get(shapes)):
                    build = self._compiler.build([self.signature.with_all(shapes)])
                    kept = self._builds[shapes] = [build, next(self._clock)]
                    self.plans.clear()
                    if len(self._builds) > BUILDS_KEPT:
                        del self._builds[min(self._builds, key=lambda each: self._builds[each][1])]
                        self._on_eviction()
                    if build.is_pooled:
                        ffi.empty_pools()
                    if build.is_new:
                        give_back(build.is_large)
        self.latest, kept[1] = kept[0], next(self._clock)
        return kept[0]

    def _why_not_cut(self, shapes: Shapes, is_quiet: bool = False) -> str | None:
        one_row = self._resized(shapes, 1)
        if (why := self._refusals.get(one_row, _UNKNOWN)) is _UNKNOWN:
            with unforked(), self._lock:
                why = self._find_why_not_cut(one_row)
                if len(self._refusals) >= _REFUSALS_KEPT:
                    del self._refusals[next(iter(self._refusals))]
                self._refusals[one_row] = why
        if why and not is_quiet and not self._warnings:
            self._warnings = (f"the model is compiled anew for each batch size, since {why}",)
            warnings.warn(self._warnings[0], stacklevel=1)
        return why

    def _find_why_not_cut(self, one_row: Shapes) -> str | None:
        fixed = self.signature.with_all(one_row)
        ports = zip(fixed.inputs, one_row, self._is_batched, strict=True)
        inputs = (
            replace(p, shape=(None, *shape[1:])) if is_cut else p for p, shape, is_cut in ports
        )
        if why := self._compiler.why_rows_mix(replace(fixed, inputs=tuple(inputs)), self._batched):
            return why
        if not self._costs:
            manifest = self._build(one_row).manifest
            if not all(output_types(manifest.entries[0])):
                return "the shape of an output is known only after a run"
            self._costs = tuple(manifest.batch_costs)
        return None


def _rows(shapes: Shapes, is_batched: Sequence[bool]) -> int:
    """0 unless the batched inputs agree."""
    counts = {shape[0] for shape, is_cut in zip(shapes, is_batched, strict=True) if is_cut}
    return counts.pop() if len(counts) == 1 else 0


def _keeps_rows(runner: Runner, rows: int) -> bool:
    return all(kind and kind[1][:1] == (rows,) for kind in output_types(runner.entry))
