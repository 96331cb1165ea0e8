"""`tvm-passes verify`"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import typer

from ..compare import choices
from ..compare.accuracy import compare
from ..compare.noise import MOST_NOISE, noise, spread
from ..compare.overflow import first_overflow
from ..compare.peers import Engine
from ..compare.reference import Reference
from ..deploy import profile
from ..deploy.bundle.written import Written
from ..errors import Error
from ..files import temporary_folder
from ..fold.plan import Options
from ..kernels.backends import checked_precision
from ..onnx.read import read
from ..runtime.model import load
from ..runtime.threads import thread_count
from . import compiling, elsewhere, inputs, output
from .compiling import Job
from .elsewhere import Trial
from .inputs import Example
from .model_file import ModelFile
from .settings import Settings


@dataclass(frozen=True)
class _Verdict:
    """For one set of shapes."""

    differs: bool
    doubt: str = ""
    """Why the results cannot be judged."""


def verify(
    model: Path, settings: Settings, ssh: str | None, library: Path | None, tolerance: float | None
) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise Error(f"--tolerance takes a finite number from 0 up, not {tolerance}")
    precision = checked_precision(settings.precision)
    file, target = ModelFile(model), profile.resolve(settings.target)
    library = library and library.expanduser()
    jobs: Sequence[Job | Trial]
    if library and (written := Written.of(library, thread_count(settings.threads))):
        jobs = elsewhere.trials_of(written, file, target, ssh, settings)
        return check(jobs, replace(settings, precision=precision or written.precision()), tolerance)
    if library:
        if ssh is not None:
            raise Error(f"--ssh runs C bundles, and {library} is not a bundle's, beside its header")
        saved = load(library, settings.threads)
        file.check_is_source(library, shapes := saved._shapes or [saved._signature])
        jobs = [Job(file, saved, x, settings.threads) for x in inputs.examples(shapes, settings)]
        return check(jobs, replace(settings, precision=precision or saved._precision), tolerance)
    with _with_last_layers(file) if precision else nullcontext((file, ())) as (file, layers):
        if elsewhere.is_needed(target, ssh):
            jobs = elsewhere.trials(file, target, ssh, settings)
        else:
            jobs = compiling.prepare(file, settings)
        check(jobs, settings, tolerance, layers)


@contextmanager
def _with_last_layers(file: ModelFile) -> Iterator[tuple[ModelFile, Sequence[str]]]:
    """A copy that also gives the results of the last layers before a choice, and their names."""
    model = None if file.is_from_torch else read(file.path)
    if model is None or not (names := choices.with_last_layers(model)):
        yield file, ()
        return
    with temporary_folder() as folder:
        ir.save(model, folder / "model.onnx", external_data="model.data")
        yield ModelFile(folder / "model.onnx"), names


def check(
    jobs: Sequence[Job | Trial],
    settings: Settings,
    tolerance: float | None = None,
    last_layers: Sequence[str] = (),
) -> None:
    """Every shape is judged before any ends the command, and a difference counts before a doubt."""
    first, precision = jobs[0], settings.precision
    if isinstance(first, Trial):
        output.say(f"Ran the C bundle {first.where}")
    reference = first.file.reference(first.threads)
    if precision:
        reference = replace(reference, narrow_dtypes={*reference.narrow_dtypes, precision})
    if last_layers:
        output.say("Rounding can tip a choice, so what follows the last layers starts from ours.")
    elif precision and choices.last_layers(read(first.file.onnx).graph):
        output.say("A choice, as by TopK, can differ by rounding alone where scores nearly tie.")
    folding = Options(zero_variance=settings.zero_variance)
    verdicts = {
        _shapes(job): _judge(job, reference, folding, tolerance, last_layers)
        for job in output.by_shape(jobs, _shapes)
    }
    if differing := [shapes for shapes, verdict in verdicts.items() if verdict.differs]:
        where = f", for {' and '.join(differing)}" if len(jobs) > 1 else ""
        output.say(f"The results differ from {reference.results}{where}.")
        raise typer.Exit(1)
    for shapes, verdict in verdicts.items():
        if verdict.doubt:
            where = f" for {shapes}" if len(jobs) > 1 else ""
            raise Error(f"cannot tell{where}: {verdict.doubt}")
    where = f", for all {len(jobs)} shapes" if len(jobs) > 1 else ""
    output.say(f"The results match {reference.results}{where}.")


def _shapes(job: Job | Trial) -> str:
    return inputs.shown(job.example.signature)


def _judge(
    job: Job | Trial,
    reference: Reference,
    folding: Options,
    tolerance: float | None,
    last_layers: Sequence[str],
) -> _Verdict:
    ours = job.outputs if isinstance(job, Trial) else job.model.run(job.inputs)
    if last_layers:
        threads = thread_count(job.threads)
        reference = choices.from_our_layers(reference, job.file.path, last_layers, ours, threads)
    if reference.unrounded:
        return _judge_noise(reference, reference.unrounded(), job.example, ours, tolerance)
    if "float16" in reference.narrow_dtypes:
        _warn_of_overflow(job, folding)
    return _judge_error(reference, job.example, ours, tolerance)


def _warn_of_overflow(job: Job | Trial, folding: Options) -> None:
    """Even if the results match: this CPU may not round what another would."""
    # The verdict does not depend on it, and ONNX Runtime cannot run every PyTorch program.
    with suppress(Error):
        if found := first_overflow(job.file.onnx, job.example.arrays, folding):
            output.say(
                f"The first layer to overflow float16 is {found.layer}: its input, from "
                f"{found.source}, reaches {found.largest:.3g}, and float16 ends at 65504."
            )


def _judge_error(
    reference: Reference, example: Example, ours: Sequence[np.ndarray], tolerance: float | None
) -> _Verdict:
    names, given = example.signature.outputs, example.arrays
    wanted, unoptimised = (reference.engine(optimised)(given) for optimised in (True, False))
    comparisons = compare(names, ours, wanted, unoptimised, reference.narrow_dtypes, tolerance)
    output.table(
        ("Output", "Error / largest", "Allowed", "Verdict"),
        ((c.name, f"{c.error:.1e}", _shortest(c.tolerance), c.verdict) for c in comparisons),
    )
    differs = any(c.verdict == "differs" for c in comparisons)
    if not (unclear := [c for c in comparisons if c.verdict == "cannot tell"]):
        return _Verdict(differs)
    cause = "noise can saturate a trained model, so pass real" if example.is_seeded else "try other"
    return _Verdict(
        differs,
        f"on these inputs {reference.name}'s {unclear[0].name!r} is not finite or disagrees with "
        f"its own unoptimised run (by {unclear[0].noise:.1e}); {cause} inputs with "
        "--input NAME=FILE.npy",
    )


def _judge_noise(
    reference: Reference,
    unrounded: Engine,
    example: Example,
    ours: Sequence[np.ndarray],
    tolerance: float | None,
) -> _Verdict:
    node_by_node, given = reference.engine(False), example.arrays
    noises = [*map(noise, ours, node_by_node(given), unrounded(given))]
    allowed = [MOST_NOISE if tolerance is None else tolerance] * len(noises)
    if tolerance is None and MOST_NOISE < max(noises) < math.inf:
        allowed = [MOST_NOISE * each for each in spread(node_by_node, unrounded, given)]
    rows = [
        (name, f"{each:.2f}", f"{most:.2f}", "matches" if each <= most else "differs")
        for name, each, most in zip(example.signature.outputs, noises, allowed, strict=True)
    ]
    output.table(("Output", "Noise", "Allowed", "Verdict"), rows)
    output.say(f"Noise: the distance from the float32 model, over {reference.name}'s node by node.")
    return _Verdict(any(row[-1] == "differs" for row in rows))


def _shortest(number: float) -> str:
    return np.format_float_scientific(number, trim="-")
