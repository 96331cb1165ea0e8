"""`tvm-passes verify`"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ..compare.accuracy import compare
from ..deploy import profile
from ..deploy.bundle.written import Written
from ..errors import Error
from ..runtime.model import load
from ..runtime.threads import thread_count
from . import elsewhere, options, output
from .model_file import ModelFile

Library = Annotated[
    Path | None,
    typer.Option(metavar="LIB.so", help="Check this library from `compile`, not a new build."),
]
Tolerance = Annotated[
    float | None, typer.Option(metavar="X", help="The error allowed, in place of the default.")
]


def verify(
    model: options.ModelPath,
    target: options.TargetName = "host",
    inputs: options.InputFiles = None,
    input_shapes: options.InputShapes = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
    ssh: elsewhere.Ssh = None,
    library: Library = None,
    tolerance: Tolerance = None,
) -> None:
    """Compare each output with ONNX Runtime's or PyTorch's. Exits 1 if one differs."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise Error(f"--tolerance takes a finite number from 0 up, not {tolerance}")
    file, resolved = ModelFile(model), profile.resolve(target)
    library = library and library.expanduser()
    if library and (written := Written.of(library, thread_count(threads))):
        ran = elsewhere.trial_of(written, file, resolved, ssh, input_shapes, inputs)
    elif library:
        if ssh is not None:
            raise Error(f"--ssh runs C bundles, and {library} is not a bundle's, beside its header")
        return check(_saved(file, library, input_shapes, inputs, threads), tolerance)
    elif elsewhere.is_needed(resolved, ssh):
        ran = elsewhere.trial(file, resolved, ssh, input_shapes, inputs, threads, zero_variance)
    else:
        job = options.prepare(model, input_shapes, inputs, threads, zero_variance, target)
        return check(job, tolerance)
    output.say(f"Ran the C bundle {ran.where}")
    _judge(file, ran, ran.names, ran.outputs, tolerance)


def _saved(
    file: ModelFile,
    library: Path,
    shapes: Sequence[str] | None,
    files: Sequence[str] | None,
    threads: int | None,
) -> options.Job:
    model = load(library, threads)
    file.check_is_source(library, model._signature)
    inputs, is_seeded = options.example_inputs(model._signature, shapes, files)
    return options.Job(file, model, inputs, is_seeded, threads)


def check(job: options.Job, tolerance: float | None = None) -> None:
    _judge(job.file, job, job.outputs, job.model.run(job.inputs), tolerance)


def _judge(
    file: ModelFile,
    job: options.Job | elsewhere.Trial,
    names: Sequence[str],
    ours: Sequence[np.ndarray],
    tolerance: float | None,
) -> None:
    reference = file.reference(job.threads)
    wanted, unoptimised = (reference.engine(optimised)(job.inputs) for optimised in (True, False))
    comparisons = compare(names, ours, wanted, unoptimised, reference.narrow_dtypes, tolerance)
    output.table(
        ("Output", "Error / largest", "Allowed", "Verdict"),
        ((c.name, f"{c.error:.1e}", _shortest(c.tolerance), c.verdict) for c in comparisons),
    )
    if any(c.verdict == "differs" for c in comparisons):
        output.say(f"The results differ from {reference.results}.")
        raise typer.Exit(1)
    if unclear := [c for c in comparisons if c.verdict == "cannot tell"]:
        cause = "noise can saturate a trained model, so pass real" if job.is_seeded else "try other"
        raise Error(
            f"cannot tell: on these inputs {reference.name}'s {unclear[0].name!r} is not finite or "
            f"disagrees with its own unoptimised run (by {unclear[0].noise:.1e}); "
            f"{cause} inputs with --input NAME=FILE.npy"
        )
    output.say(f"The results match {reference.results}.")


def _shortest(number: float) -> str:
    return np.format_float_scientific(number, trim="-")
