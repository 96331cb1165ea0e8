"""From a user's model to something that runs, for one set of input shapes."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import tvm
from tvm import relax
from tvm.target import Target

from .deploy import cpu, gpu
from .deploy.bundle import Bundle
from .deploy.library import Manifest, Unlinked, with_manifest
from .errors import Error, reported_as
from .fold.plan import Options
from .fold.report import Report, joined
from .kernels.kernel import KernelCall
from .relax.graph import with_defaults
from .relax.pipeline import Pipeline
from .relax.program import RelaxProgram
from .runtime.runner import Runner
from .signature import Signature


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


@dataclass(eq=False)
class Build:
    manifest: Manifest
    module: tvm.runtime.Module
    content: Callable[[], Unlinked | bytes]
    """Gives what `save` writes."""
    claimed: Sequence[KernelCall] = ()

    def __post_init__(self) -> None:
        self.runner = Runner(self.manifest, self.module)


def build(program: Program, signature: Signature, target: Target, options: Options) -> Build:
    with _lowered(program, signature, target, options, for_bundle=False) as lowered:
        module, report, claimed = lowered
        features = tuple(cpu.features(target))
        if arch := gpu.architecture(target):
            gpu.prefer_nvcc()
        manifest = Manifest(signature, report, cpu.architecture(target), features, arch)
        module = with_manifest(module, manifest)
        executable = tvm.compile(module, target, relax_pipeline=None)
    return Build(manifest, executable.mod, partial(_relinked, module, executable, target), claimed)


def build_bundle(
    program: Program,
    signature: Signature,
    target: Target,
    options: Options,
    name: str,
    threads: int | None,
) -> tuple[Bundle, Report]:
    """The same as C that needs no runtime. Its arena has scratch for `threads` threads."""
    with _lowered(program, signature, target, options, for_bundle=True) as (module, report, _):
        return Bundle.of(module, signature, target, name, threads), report


@contextmanager
def _lowered(
    program: Program, signature: Signature, target: Target, options: Options, for_bundle: bool
) -> Iterator[tuple[tvm.IRModule, Report, list[KernelCall]]]:
    """The module after our passes, inside the context in which to generate its code."""
    module, report = program.folded(signature, options)
    passes: tvm.transform.Pass = Pipeline(replace(options, fold=False), for_bundle)
    # `Model.run` checks the inputs. Without its own checks a kernel builds in half the time. But a
    # second context would start and end the caller's instruments again, which resets some.
    is_watched = bool(tvm.transform.PassContext.current().instruments)
    context = nullcontext() if is_watched else with_defaults({"tirx.disable_assert": True})
    with reported_as("TVM cannot compile the model"), target, context:
        module = passes(module)
        yield module, joined(report, Report(warnings=passes.shape_warnings)), passes.claimed


def _relinked(module: tvm.IRModule, executable: tvm.runtime.Executable, target: Target) -> Unlinked:
    """The same kernels under new bytecode.

    Running an executable marks each of its constants. Saved after that, it logs a line for each,
    and so does every process that loads it.
    """
    bytecode = relax.ExecBuilder()
    relax._ffi_api.VMCodeGen(bytecode, module)
    (kernels,) = executable.mod.imports
    return Unlinked(relax._ffi_api.VMLink(bytecode, target, kernels, [], {}), target)
