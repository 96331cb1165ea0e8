"""`compile`: from a user's model to something that runs."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import tvm
from tvm.ir.transform import PassContext
from tvm.target import Target

from ._tvm.relax import fresh_outputs, relinked
from ._tvm.runtime import release_idle_memory
from .deploy import cpu, gpu, profile
from .deploy.bundle import Bundle
from .deploy.library import Manifest, Unlinked, with_manifest
from .dump import Dump
from .errors import Error, reported_as
from .fold.plan import Options
from .fold.report import Report, joined
from .interrupts import interruptible
from .kernels.kernel import KernelCall
from .relax.graph import with_defaults
from .relax.pipeline import Pipeline
from .relax.program import RelaxProgram
from .runtime.model import Build, Model, of_build
from .runtime.threads import check_threads
from .signature import Signature

_SHAPES_KEPT = 8


class Program(Protocol):
    """A model in one of the formats that `compile` reads."""

    signature: Signature

    def report(self, signature: Signature, options: Options) -> Report:
        """What `folded` would report. Dimensions may be open."""

    def folded(self, signature: Signature, options: Options) -> tuple[tvm.IRModule, Report]:
        """The model for the fixed shapes of `signature`, with its BatchNorms folded."""


def read_program(source: Any) -> Program:
    if isinstance(source, tvm.IRModule):
        return RelaxProgram(source)
    from .onnx.program import OnnxProgram

    return OnnxProgram(as_onnx(source), has_exact_outputs=is_from_torch(source))


def is_from_torch(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() == ".pt2"
    # Whoever has such a program has imported torch already.
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(source, export.ExportedProgram)


def torch_program(source: Any) -> Any:
    """`source`, which is from torch, loaded if it is a path."""
    if not isinstance(source, str | os.PathLike):
        return source
    if not find_spec("torch"):
        raise Error(f"reading {source} needs PyTorch: `pip install torch` (the extra `torch`)")
    from .torch import load

    return load(Path(source).expanduser())


def as_onnx(source: Any) -> Any:
    """An ONNX model, or the path of one."""
    if is_from_torch(source):
        program = torch_program(source)
        from .torch import to_onnx

        return to_onnx(program)
    import onnx

    if not isinstance(source, str | os.PathLike | onnx.ModelProto):
        raise Error(
            "the model must be the path of an ONNX or a .pt2 file, an onnx.ModelProto, a "
            f"torch.export.ExportedProgram or a Relax IRModule, not {type(source).__name__}"
        )
    return source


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
    dump: Dump | None = None,
) -> Model:
    check_threads(threads)
    options = Options(zero_variance=zero_variance)
    resolved = profile.resolve(target)
    signature = program.signature.with_shapes({} if input_shapes is None else input_shapes)
    if not cpu.runs_here(resolved):
        signature.require_fixed()
    if signature.is_fixed:
        return of_build(build(program, signature, resolved, options, dump), threads)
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


def build(
    program: Program,
    signature: Signature,
    target: Target,
    options: Options,
    dump: Dump | None = None,
) -> Build:
    with _lowered(program, signature, target, options, False, dump) as (module, report, calls):
        if arch := gpu.architecture(target):
            gpu.prefer_nvcc()
        is_fresh = fresh_outputs(module["main"])
        fresh = tuple(
            i for i, yes in enumerate(is_fresh) if yes and len(is_fresh) == len(signature.outputs)
        )
        machine = cpu.architecture(target), tuple(cpu.features(target)), arch
        module = with_manifest(module, manifest := Manifest(signature, report, *machine, fresh))
        executable = tvm.compile(module, target, relax_pipeline=None)
    return Build(
        manifest,
        executable.mod,
        lambda: Unlinked(relinked(module, executable, target), target),
        calls,
    )


def build_bundle(
    program: Program,
    signature: Signature,
    target: Target,
    options: Options,
    name: str,
    threads: int | None,
    dump: Dump | None = None,
) -> tuple[Bundle, Report]:
    """The model as C that needs no runtime. Its arena has scratch for `threads` threads."""
    with _lowered(program, signature, target, options, True, dump) as (module, report, _):
        return Bundle.of(module, signature, target, name, threads), report


@contextmanager
def _lowered(
    program: Program,
    signature: Signature,
    target: Target,
    options: Options,
    for_bundle: bool,
    dump: Dump | None,
) -> Iterator[tuple[tvm.IRModule, Report, list[KernelCall]]]:
    """The module after our passes, inside the context in which to generate its code."""
    module, report = program.folded(signature, options)
    after_phase = dump.phase if dump else None
    passes: tvm.transform.Pass = Pipeline(replace(options, fold=False), for_bundle, after_phase)
    # `Model.run` checks the inputs. Without its own checks a kernel builds in half the time. But a
    # second context would start and end the caller's instruments again, which resets some.
    is_watched = bool(PassContext.current().instruments)
    context = nullcontext() if is_watched else with_defaults({"tirx.disable_assert": True})
    with reported_as("TVM cannot compile the model"), target, context:
        module = passes(module)
        if dump:
            dump.kernels(module, passes.calls, target, for_bundle)
        yield module, joined(report, Report(warnings=passes.shape_warnings)), passes.calls
