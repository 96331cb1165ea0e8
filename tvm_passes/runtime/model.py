"""`compile`, `load`, and the `Model` that both return."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from tvm.ir.transform import PassContext
from tvm.target import Target

from ..build import Build, Program, build, read_program
from ..deploy import cpu, library, profile
from ..errors import reported_as
from ..fold.plan import Options
from ..fold.report import Report
from ..interrupts import interruptible
from ..signature import Signature
from .runner import release_idle_memory
from .threads import check_threads, with_threads

_SHAPES_KEPT = 8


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


@interruptible()
def compile(
    model: Any,
    target: str | os.PathLike[str] | Target = "host",
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
    zero_variance: str = "keep",
) -> Model:
    """Compile an ONNX or a .pt2 file, an `onnx.ModelProto`, a `torch.export` program or Relax.

    `target` is a profile's name, a profile's path or a TVM target. `input_shapes` fixes open
    dimensions by input name; if some stay open, `run` builds for each new shape on first use.
    `threads` defaults to every core that the process may use. `zero_variance="repair"` gives a
    BatchNorm's dead channels the mean variance of the others, which can change results.
    """
    return compile_program(read_program(model), target, input_shapes, threads, zero_variance)


def compile_program(
    program: Program,
    target: str | os.PathLike[str] | Target,
    input_shapes: Mapping[str, Sequence[int]] | None,
    threads: int | None,
    zero_variance: str,
) -> Model:
    check_threads(threads)
    options = Options(zero_variance=zero_variance)
    resolved = profile.resolve(target)
    signature = program.signature.with_shapes({} if input_shapes is None else input_shapes)
    if not cpu.runs_here(resolved):
        signature.require_fixed()
    if signature.is_fixed:
        return _fixed(build(program, signature, resolved, options), threads)
    report = cache(lambda: program.report(signature, options))
    context = PassContext.current()

    @interruptible()
    def build_later(fixed: Signature) -> Build:
        with nullcontext() if context.same_as(PassContext.current()) else context:
            return build(program, fixed, resolved, options)

    return Model(signature, _keeping(build_later), report, threads)


def _keeping(build_for: Callable[[Signature], Build]) -> Callable[[Signature], Build]:
    """Keep the latest builds. Threads that ask for the same new shape share one."""
    lock = threading.Lock()

    @lru_cache(_SHAPES_KEPT)
    def kept(signature: Signature) -> Build:
        release_idle_memory()
        return build_for(signature)

    def locked(signature: Signature) -> Build:
        with lock:
            return kept(signature)

    return locked


def _fixed(built: Build, threads: int | None) -> Model:
    return Model(built.manifest.signature, lambda _: built, lambda: built.manifest.report, threads)


@interruptible()
def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Open a library that `Model.save` wrote. This runs the library's code."""
    check_threads(threads)
    content, manifest, module = library.read(Path(path))
    return _fixed(Build(manifest, module, lambda: content), threads)
