"""What `verify` and `bench` share when the model runs as a C bundle, emulated or on a board."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from tvm.target import Target

from ..deploy import bundle, cpu, device, toolchain
from ..deploy.bundle.ports import Ports
from ..deploy.bundle.written import Written
from ..fold.plan import Options
from ..kernels.backends import checked_precision
from ..request import Request
from ..signature import Input, Signature
from . import compiling, inputs, output
from .inputs import Example
from .model_file import ModelFile
from .settings import Settings


def is_needed(target: Target, ssh: str | None) -> bool:
    return ssh is not None or (target.kind.name == "llvm" and not cpu.runs_here(target))


@dataclass(frozen=True)
class Trial:
    """What a bundle gave for one of its shapes."""

    file: ModelFile
    example: Example
    outputs: list[np.ndarray]
    seconds: list[float]
    threads: int
    where: str


def _place(target: Target, ssh: str | None) -> device.Device:
    bundle.check_target(target)
    if ssh is not None:
        return device.board(ssh)
    return device.Device("here") if cpu.runs_here(target) else device.emulator(target)


def trials(
    file: ModelFile, target: Target, ssh: str | None, settings: Settings, timed_runs: int = 0
) -> list[Trial]:
    place = _place(target, ssh)
    checked_precision(settings.precision)
    compiler, program = toolchain.find(target), compiling.program_of(file)
    examples = inputs.examples([program.signature], settings)
    if place.is_remote:
        device.check_board(place, target)
    with output.working("Compiling", "Compiled"):
        signatures = [example.signature for example in examples]
        folding = Options(zero_variance=settings.zero_variance)
        request = Request(program, signatures, target, folding, precision=settings.precision)
        built, _ = request.bundle("model", settings.threads)
    return _ran(built, compiler, place, file, examples, timed_runs)


def trials_of(
    written: Written, file: ModelFile, target: Target, ssh: str | None, settings: Settings
) -> list[Trial]:
    """Like `trials`, for a bundle that was written before."""
    place, compiler, declared = _place(target, ssh), toolchain.find(target), file.signature()
    built = [_named(ports, declared) for ports in written.shapes]
    file.check_is_source(written.library, built)
    examples = inputs.examples(built, settings)
    if place.is_remote:
        device.check_board(place, target)
    return _ran(written, compiler, place, file, examples)


def _named(ports: Ports, declared: Signature) -> Signature:
    """A header lacks the model's names."""
    given = zip_longest(ports.inputs, declared.inputs)
    results = zip_longest(ports.outputs, declared.outputs)
    return Signature(
        tuple(Input((own or c).name, c.dtype, c.shape) for c, own in given if c),
        tuple(c.name if name is None else name for c, name in results if c),
    )


def _ran(
    built: bundle.Bundle | Written,
    compiler: toolchain.Toolchain,
    place: device.Device,
    file: ModelFile,
    examples: Sequence[Example],
    timed_runs: int = 0,
) -> list[Trial]:
    # How long an emulator takes says nothing of the board, so it is not shown.
    output.note(f"Running {place.where}")
    input_sets = [[*example.arrays.values()] for example in examples]
    results = device.run_each(built, compiler, place, input_sets, timed_runs)
    return [
        Trial(file, example, *result, built.threads, place.where)
        for example, result in zip(examples, results, strict=True)
    ]
