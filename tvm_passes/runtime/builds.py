"""A model's code for some sets of input shapes, and the steps by which one call runs it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..deploy import this_cpu
from ..deploy.manifest import Entry, Manifest, Type
from ..deploy.weights import Weight
from . import ffi
from .forks import unforked
from .memory import Workspace
from .pool import the_pool
from .runner import CpuRunner, new_output

if TYPE_CHECKING:
    from pathlib import Path

    from ..deploy.executable import Executable
    from ..kernels.kernel import KernelCall

Shapes = tuple[tuple[int, ...], ...]
"""Of each input, in order."""
_LARGE_BYTES = 8 << 20


class Runner(Protocol):
    entry: Entry

    def run(self, inputs: Sequence[Any], out: Sequence[Any], workspace: Workspace) -> list[Any]: ...
    def watch(self, workspace: Workspace, instrument: Any) -> None: ...


def check_runs_here(manifest: Manifest) -> None:
    if manifest.gpu:
        from ..deploy import gpu

        gpu.first(manifest.gpu)
    this_cpu.check_runs(manifest.architecture, manifest.cpu_features)


@dataclass(eq=False)
class Build:
    manifest: Manifest
    weights: Mapping[str, Weight]
    open_module: Callable[[], Any]
    """Gives a module of TVM's Python package or, only for a CPU, an `ffi.Object`."""
    write: Callable[[Path], None]
    """The library."""
    executable: Executable | None = None
    """Unless it runs from a library."""
    calls: Sequence[Sequence[KernelCall]] = ()
    """Of each entry. A library does not keep them."""
    is_new: bool = False
    """Whether it was compiled in this process."""
    _runners: dict[int, Runner] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_large(self) -> bool:
        """Whether its model is worth a run of Python's collector, which can take 0.2 s."""
        return sum(len(weight.content) for weight in self.weights.values()) > _LARGE_BYTES

    @property
    def is_pooled(self) -> bool:
        """Whether it leaves buffers with TVM, for any later call that wants the same size."""
        return any(not entry.direct or entry.direct.is_pooled for entry in self.manifest.entries)

    def runner(self, number: int = 0) -> Runner:
        """For one of the manifest's entries."""
        if number not in self._runners:
            with unforked(), self._lock:
                if number not in self._runners:
                    self._runners[number] = self._new_runner(self.manifest.entries[number])
        return self._runners[number]

    @cached_property
    def _new_runner(self) -> Callable[[Entry], Runner]:
        check_runs_here(self.manifest)
        pool, module, weights = the_pool(), self.open_module(), self.weights
        if self.manifest.gpu:
            from .gpu_runner import GpuModule, GpuRunner

            shared = GpuModule(module, self.manifest)
            return lambda entry: GpuRunner(entry, shared)
        module = module if isinstance(module, ffi.Object) else ffi.Object.of(module)
        return lambda entry: CpuRunner(entry, module, weights, pool)


def output_types(entry: Entry) -> Sequence[Type | None]:
    """None for each that is known only after a run."""
    return entry.direct.outputs if entry.direct else (None,) * len(entry.signature.outputs)


class Whole:
    """A call that some entry was compiled for."""

    def __init__(self, runner: Runner) -> None:
        self.outputs, self.run = output_types(runner.entry), runner.run


class InPieces:
    """A batch, cut into the sizes that were compiled for. The last piece may be short of rows."""

    def __init__(
        self, pieces: Sequence[tuple[Runner, int]], rows: int, is_batched: Sequence[bool]
    ) -> None:
        """An input that is not batched goes whole to each piece."""
        kinds = filter(None, output_types(pieces[0][0].entry))
        self.outputs: list[Type] = [(dtype, (rows, *shape[1:])) for dtype, shape in kinds]
        self._pieces, self._is_batched = pieces, is_batched

    def run(self, inputs: Sequence[Any], out: Sequence[Any], workspace: Workspace) -> list[Any]:
        kinds, start = zip(out, self.outputs, strict=True), 0
        outputs: list[np.ndarray] = [new_output(kind) if y is None else y for y, kind in kinds]
        for runner, size in self._pieces:
            rows, start = slice(start, start + size), start + size
            pairs = zip(inputs, self._is_batched, strict=True)
            cut = [x[rows] if is_batched else x for x, is_batched in pairs]
            runner.run(cut, [y[rows] for y in outputs], workspace)
        return outputs


Plan = Whole | InPieces
