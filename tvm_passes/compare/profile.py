"""The time of each kernel within whole calls of a model, so that caches are as they really are."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import tvm
import tvm_ffi

from .._tvm.relax import is_builtin
from ..deploy import driver
from ..kernels.kernel import KernelCall
from ..runtime.memory import Workspace, Workspaces
from ..runtime.model import Model
from ..runtime.shapes import Listed
from ..sizes import size_in_bytes
from .peers import Inputs

FALLBACK = "fallback"
_SECONDS = 1.0
_LEAST_RUNS = 5


@dataclass
class KernelTime:
    kernel: str
    layers: tuple[str, ...]
    number_type: str
    is_fallback: bool
    calls: int = 0
    seconds: float = 0
    operations: int = 0
    """Multiplies and adds of the layer as it is defined, however few the kernel makes."""
    bytes: int = 0
    """Of its arguments, each counted once."""


def kernel_times(model: Model, inputs: Inputs) -> list[KernelTime]:
    """In the order of the calls. Each time is a median. The model was compiled for the shapes of
    `inputs`, and not by way of the cache, which does not keep what each kernel is for."""
    built = model._latest
    assert built
    entry = model._shapes.index(
        model._signature.with_shapes({k: x.shape for k, x in inputs.items()})
    )
    calls: list[tuple[str, int]] = []
    runs: list[list[float]] = []

    def watch(_: Any, name: str, is_before: bool, __: Any, *args: Any) -> None:
        if is_builtin(name):
            return
        if is_before and len(runs) == 1:
            tensors = (x for x in args if isinstance(x, tvm.runtime.Tensor))
            calls.append((str(name), sum(size_in_bytes(x.shape, x.dtype) for x in tensors)))
        if built.manifest.gpu:
            driver.synchronize()
        runs[-1].append(time.perf_counter())

    # In a model of its own, which is dropped with the instrument.
    workspace = Workspace()
    watched = Model(Listed(built), model._threads, Workspaces([workspace]))
    built.runner(entry).watch(workspace, tvm_ffi.convert(watch))
    end = time.perf_counter() + _SECONDS
    while len(runs) < _LEAST_RUNS or time.perf_counter() < end:
        runs.append([])
        watched.run(inputs)

    logged: dict[str, list[KernelCall]] = {}
    for call in built.calls[entry]:
        logged.setdefault(call.function, []).append(call)
    counts = Counter(name for name, _ in calls)
    origins = {name: cycle(_origins(name, n, logged.get(name, []))) for name, n in counts.items()}
    found: dict[tuple[str, tuple[str, ...]], KernelTime] = {}
    for i, (name, size) in enumerate(calls):
        call = next(origins[name])
        empty = KernelTime(call.kernel, call.layers, call.number_type, call.is_fallback)
        row = found.setdefault((name, call.layers), empty)
        row.seconds += statistics.median(run[2 * i + 1] - run[2 * i] for run in runs[1:])
        row.calls += 1
        row.operations += call.operations
        row.bytes += size
    return list(found.values())


def _origins(function: str, count: int, logged: list[KernelCall]) -> list[KernelCall]:
    """What the `count` calls of a function were for. The slices of a batch repeat the list."""
    if not logged:
        return [KernelCall(function, function, is_fallback=True)]
    if count % len(logged):
        # Some are in a branch that was not taken, so a call may be for any of them.
        layers = tuple(dict.fromkeys(name for call in logged for name in call.layers))
        return [replace(logged[0], layers=layers)]
    return logged


def by_kind(times: Iterable[KernelTime]) -> dict[str, list[KernelTime]]:
    """The slowest kind first. A kind is one of our kernels, or the fallback."""
    kinds: dict[str, list[KernelTime]] = {}
    for each in times:
        kinds.setdefault(FALLBACK if each.is_fallback else each.kernel, []).append(each)
    return dict(sorted(kinds.items(), key=lambda kind: -total_seconds(kind[1])))


def total_seconds(times: Iterable[KernelTime]) -> float:
    return sum(each.seconds for each in times)


def fallback_share(times: Sequence[KernelTime]) -> float:
    """Of the time in kernels. A model that only passes its input on has none."""
    return total_seconds(x for x in times if x.is_fallback) / (total_seconds(times) or 1)
