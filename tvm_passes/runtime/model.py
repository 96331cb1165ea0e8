"""The `Model` that `compile` and `load` return."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm

from ..deploy import library
from ..deploy.library import Manifest, Unlinked
from ..errors import reported_as
from ..fold.report import Report
from ..interrupts import interruptible
from ..kernels.kernel import KernelCall
from ..signature import Signature
from .runner import Runner
from .threads import check_threads, with_threads


@dataclass(eq=False)
class Build:
    """A model's code, for one set of input shapes."""

    manifest: Manifest
    module: tvm.runtime.Module
    content: Callable[[], Unlinked | bytes]
    """Gives what `save` writes."""
    calls: Sequence[KernelCall] = ()

    def __post_init__(self) -> None:
        self.runner = Runner(self.manifest, self.module)


class Model:
    """A compiled model. Get one from `compile` or `load`."""

    def __init__(
        self,
        signature: Signature,
        build_for: Callable[[Signature], Build],
        report: Callable[[], Report],
        threads: int | None,
    ) -> None:
        self._signature, self._build_for, self._threads = signature, build_for, threads
        self._report = report
        self._latest = build_for(signature) if signature.is_fixed else None

    @property
    def report(self) -> Report:
        """What happened to each BatchNorm, and any warnings."""
        return self._latest.manifest.report if self._latest else self._report()

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the model's order, for arrays given by input name.

        They are numpy arrays, unless an input is on a GPU: then they are there too, for DLPack.
        """
        signature, built = self._signature, self._latest
        arrays = signature.arrays(inputs)
        if built is None or not signature.is_fixed:
            shapes = {p.name: tuple(x.shape) for p, x in zip(signature.inputs, arrays, strict=True)}
            built = self._latest = self._build_for(signature.with_shapes(shapes))
        with reported_as("the model failed to run"):
            return with_threads(self._threads, lambda: built.runner.run(arrays))

    @interruptible()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one shared library, which `load` or TVM's own runtime can run."""
        self._signature.require_fixed()
        library.write(self._build_for(self._signature).content(), Path(path))


def of_build(built: Build, threads: int | None) -> Model:
    return Model(built.manifest.signature, lambda _: built, lambda: built.manifest.report, threads)


@interruptible()
def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Open a library that `Model.save` wrote. This runs the library's code."""
    check_threads(threads)
    content, manifest, module = library.read(Path(path))
    return of_build(Build(manifest, module, lambda: content), threads)
