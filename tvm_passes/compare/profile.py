"""The time of each kernel within whole calls of a model, so that caches are as they really are."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi

from .._tvm.relax import is_builtin
from ..kernels.kernel import KernelCall
from ..runtime.memory import Workspace, Workspaces
from ..runtime.model import Model
from ..runtime.shapes import Listed
from ..sizes import size_in_bytes
from .peers import Inputs

_SECONDS = 1.0
_LEAST_RUNS = 5


@dataclass
class KernelTime:
    kernel: str
    layers: tuple[str, ...]
    """Empty for a kernel that TVM made, whose name lists its operators."""
    number_type: str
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
    device = tvm.cuda() if built.manifest.gpu else tvm.cpu()
    calls: list[tuple[str, int]] = []
    runs: list[list[float]] = []

    def watch(_: Any, name: str, is_before: bool, __: Any, *args: Any) -> None:
        if is_builtin(name):
            return
        if is_before and len(runs) == 1:
            tensors = (x for x in args if isinstance(x, tvm.runtime.Tensor))
            calls.append((str(name), sum(size_in_bytes(x.shape, x.dtype) for x in tensors)))
        if built.manifest.gpu:
            device.sync()
        runs[-1].append(time.perf_counter())

    # In a model of its own, which is dropped with the instrument.
    workspace = Workspace()
    watched = Model(Listed(built), model._threads, Workspaces([workspace]))
    built.runner(entry).watch(workspace, tvm_ffi.convert(watch))
    end = time.perf_counter() + _SECONDS
    while len(runs) < _LEAST_RUNS or time.perf_counter() < end:
        runs.append([])
        watched.run(inputs)

    found: dict[tuple[str, int], KernelTime] = {}
    seen = Counter[str]()
    for i, (name, size) in enumerate(calls):
        # The slices of a batch make the same calls over again.
        claims = [claim for claim in built.calls[entry] if claim.function == name]
        number = seen[name] % len(claims) if claims else seen[name]
        claim = claims[number] if claims else KernelCall(name, name)
        row = found.setdefault(
            (name, number), KernelTime(claim.kernel, claim.layers, claim.number_type)
        )
        row.seconds += statistics.median(run[2 * i + 1] - run[2 * i] for run in runs[1:])
        row.operations += claim.operations
        row.bytes += size
        seen[name] += 1
    return list(found.values())
