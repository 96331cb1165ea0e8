"""What `verify` and `bench` share when the model runs as a C bundle, emulated or on a board."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Annotated

import numpy as np
import typer
from tvm.target import Target

from ..deploy import bundle, cpu, device, toolchain
from ..deploy.bundle.written import Written
from ..fold.plan import Options
from ..request import Request
from ..signature import Input, Signature
from . import options, output
from .model_file import ModelFile

Ssh = Annotated[
    str | None, typer.Option("--ssh", metavar="HOST", help="Run on this board, over ssh.")
]


def is_needed(target: Target, ssh: str | None) -> bool:
    return ssh is not None or (target.kind.name == "llvm" and not cpu.runs_here(target))


@dataclass(frozen=True)
class Trial:
    file: ModelFile
    inputs: dict[str, np.ndarray]
    is_seeded: bool
    names: tuple[str, ...]
    outputs: list[np.ndarray]
    seconds: list[float]
    threads: int
    where: str


def _place(target: Target, ssh: str | None) -> device.Device:
    bundle.check_target(target)
    if ssh is not None:
        return device.board(ssh)
    return device.Device("here") if cpu.runs_here(target) else device.emulator(target)


def trial(
    file: ModelFile,
    target: Target,
    ssh: str | None,
    shapes: Sequence[str] | None,
    files: Sequence[str] | None,
    threads: int | None,
    zero_variance: str,
    precision: str | None,
    timed_runs: int = 0,
) -> Trial:
    place = _place(target, ssh)
    compiler, program = toolchain.find(target), file.program()
    inputs, is_seeded = options.example_inputs(program.signature, shapes, files)
    if place.is_remote:
        device.check_board(place, target)
    signature = program.signature.with_shapes({name: x.shape for name, x in inputs.items()})
    with output.working("Compiling", "Compiled"):
        settings = Options(zero_variance=zero_variance)
        request = Request(program, [signature], target, settings, precision=precision)
        built, _ = request.bundle("model", threads)
    # How long an emulator takes says nothing of the board, so it is not shown.
    output.note(f"Running {place.where}")
    outputs, seconds = device.run(built, compiler, place, [*inputs.values()], timed_runs)
    return Trial(
        file, inputs, is_seeded, signature.outputs, outputs, seconds, built.threads, place.where
    )


def trial_of(
    written: Written,
    file: ModelFile,
    target: Target,
    ssh: str | None,
    shapes: Sequence[str] | None,
    files: Sequence[str] | None,
) -> Trial:
    """Like `trial`, for a bundle that was written before. Its header lacks the model's names."""
    place, compiler, declared = _place(target, ssh), toolchain.find(target), file.signature()
    ports = zip_longest(written.inputs, declared.inputs)
    outputs = zip_longest(written.outputs, declared.outputs)
    built = Signature(
        tuple(Input((own or c).name, c.dtype, c.shape) for c, own in ports if c),
        tuple(c.name if name is None else name for c, name in outputs if c),
    )
    file.check_is_source(written.library, built)
    inputs, is_seeded = options.example_inputs(built, shapes, files)
    if place.is_remote:
        device.check_board(place, target)
    output.note(f"Running {place.where}")
    results, _ = device.run(written, compiler, place, [*inputs.values()])
    return Trial(file, inputs, is_seeded, built.outputs, results, [], written.threads, place.where)
