"""The `Model` that `compile` and `load` return."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error, reported_as
from ..files import is_stream, replacing
from ..fold.report import Report
from ..interrupts import interruptible
from ..signature import Signature
from . import ffi, loader
from . import out as checks
from .builds import Build, Plan
from .forks import unforked
from .memory import Workspaces, give_back
from .pool import the_pool
from .shapes import Listed, OnDemand
from .threads import check_threads

_PLANS_KEPT = 1024


class Model:
    """A compiled model. Get one from `compile` or `load`."""

    def __init__(
        self, code: Listed | OnDemand, threads: int | None, workspaces: Workspaces
    ) -> None:
        self._code, self._threads, self._workspaces = code, threads, workspaces
        self._no_arrays = (None,) * len(code.signature.outputs)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Late in the process's exit, this module's globals are gone."""
        if is_exiting() or not (build := self._latest):
            return
        has_graph, is_pooled = isinstance(self._code, OnDemand) and build.is_large, build.is_pooled
        del build, self._code, self._workspaces
        if is_pooled:
            ffi.empty_pools()
        give_back(has_graph)

    @property
    def report(self) -> Report:
        """What happened to each BatchNorm, and any warnings."""
        return self._code.report

    def run(self, inputs: Mapping[str, Any], out: Sequence[Any] | None = None) -> list[Any]:
        """The outputs, in the model's order, for arrays given by input name.

        They are new numpy arrays, unless an input is on a GPU: then they are there too, for DLPack,
        and the work is queued on the caller's stream.
        With `out`, a list of the caller's arrays, they are written into those, which are returned.
        """
        code = self._code
        arrays, key = code.signature.forms(inputs)
        try:
            if not (plan := code.plans.get(key)):
                arrays, plan = self._planned(inputs, out)
            if out is None:
                return self._run(plan, arrays, self._no_arrays)
            self._run_into(plan, arrays, out)
            return list(out)
        except Exception:
            with reported_as("the model failed to run"):
                raise

    def _planned(self, inputs: Mapping[str, Any], out: object) -> tuple[list[Any], Plan]:
        """The checked inputs, and their plan, which is kept for the next of the same form."""
        signature, plans = self._code.signature, self._code.plans
        arrays = signature.arrays(inputs, _device_array)
        plan = self._code.plan(tuple(tuple(x.shape) for x in arrays))
        if any(type(x) is not np.ndarray for x in arrays):
            self._check_gpu_inputs(arrays, out)
            return arrays, plan
        if len(plans) >= _PLANS_KEPT:
            plans.clear()
        checked = {port.name: x for port, x in zip(signature.inputs, arrays, strict=True)}
        plans[signature.forms(checked)[1]] = plan
        return arrays, plan

    def _check_gpu_inputs(self, arrays: Sequence[Any], out: object) -> None:
        pairs = zip(self._signature.inputs, arrays, strict=True)
        where = next(
            f"input {p.name!r} is on {x.device}" for p, x in pairs if type(x) is not np.ndarray
        )
        if not (self._latest and self._latest.manifest.gpu):
            raise Error(f"{where}, and the model runs on cpu")
        if out is not None:
            raise Error(f"{where}, and out is for arrays in the CPU's memory")

    def _run_into(self, plan: Plan, arrays: list[Any], out: Sequence[Any]) -> None:
        targets = checks.writable(out, names := self._signature.outputs)
        checks.check_fit(targets, kinds := plan.outputs, names)
        for i, x in enumerate(arrays):
            if any(np.may_share_memory(x, y) for y in targets):
                arrays[i] = x.copy()
        if all(kinds):
            self._run(plan, arrays, targets)
            return
        if len(results := self._run(plan, arrays, self._no_arrays)) != len(names):
            raise Error("out cannot take an output that is a sequence")
        checks.check_fit(targets, [(y.dtype.name, y.shape) for y in results], names)
        for target, y in zip(targets, results, strict=True):
            target[...] = y

    def _run(self, plan: Plan, arrays: Sequence[Any], out: Sequence[Any]) -> list[Any]:
        pool, workspaces, workspace = the_pool(), self._workspaces, None
        try:
            threads = pool.enter(self._threads)
            (workspace := workspaces.take()).allow(threads)
            return plan.run(arrays, out, workspace)
        except MemoryError:
            workspace = None  # It may have grown for a call that can never run.
            raise
        finally:
            if workspace:
                workspaces.append(workspace)
            pool.leave()

    @interruptible()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one shared library, which `load` or TVM's own runtime can run."""
        if (path := Path(path)).suffix != ".so" and not is_stream(path):
            raise Error(f"a library's name must end in .so, unlike {path}")
        build = self._code.to_save()
        with replacing(path) as draft, unforked():
            build.write(draft)

    # The rest is for the command line.

    @property
    def _signature(self) -> Signature:
        return self._code.signature

    @property
    def _shapes(self) -> tuple[Signature, ...]:
        """Those that it was compiled for, or none if its dimensions are open."""
        return self._code.shapes

    @property
    def _latest(self) -> Build | None:
        return self._code.latest

    @property
    def _precision(self) -> str | None:
        return self._latest.manifest.precision if self._latest else None


def _device_array(value: Any) -> Any:
    from .gpu_arrays import DeviceArray

    return DeviceArray(value)


@interruptible()
def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Open a library that `Model.save` wrote. This runs the library's code."""
    check_threads(threads)
    with reported_as(f"cannot load {path}"), Path(path).open("rb") as file, unforked():
        return Model(Listed(loader.read(file, path)), threads, Workspaces())
