"""`tvm-passes bench`"""

import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ..compare import converted, peers, timing
from ..compare.accuracy import relative_error, widened
from ..compare.noise import noise
from ..compare.profile import FALLBACK, by_kind, fallback_share, kernel_times, total_seconds
from ..compare.reference import Reference
from ..deploy.profile import resolve
from ..errors import Error
from ..runtime.threads import thread_count
from . import compiling, elsewhere, output
from .compiling import Job
from .inputs import shown
from .model_file import ModelFile
from .settings import Settings

OURS = "tvm-passes"
Peer = Callable[[Path, int, peers.Inputs], peers.Engine]
_OPTIONAL: dict[str, tuple[Peer, tuple[str, ...]]] = {
    peers.OPENVINO: (peers.openvino, ("openvino",)),
    converted.NCNN: (converted.ncnn, ("ncnn", "pnnx")),
    converted.MNN: (converted.mnn, ("MNN",)),
}
"""The optional peers, each with the packages that it needs."""


def bench(model: Path, settings: Settings, rounds: int, ssh: str | None, profile: bool) -> None:
    file, target = ModelFile(model), resolve(settings.target)
    if not elsewhere.is_needed(target, ssh):
        for job in output.by_shape(compiling.prepare(file, settings), _shapes):
            if profile:
                show_kernels(job)
            else:
                show(job, engines(job, installed_peers()), rounds)
    elif profile:
        raise Error("--profile times kernels on this machine only: run it on the board itself")
    elif ssh is None:
        raise Error(
            f"this machine cannot run {settings.target}, and an emulator's time is not the "
            "board's: pass --ssh HOST"
        )
    else:
        trials, reference = (
            elsewhere.trials(file, target, ssh, settings, rounds),
            file.reference(None),
        )
        for trial in output.by_shape(trials, _shapes):
            _show_alone(trial, reference)


def _shapes(job: Job | elsewhere.Trial) -> str:
    return shown(job.example.signature)


def _judge(reference: Reference, inputs: peers.Inputs) -> Callable[[list[np.ndarray]], str]:
    """Gives the worst error of some outputs or, for a quantized model, their worst noise."""
    wanted = reference.engine(True)(inputs)
    if reference.unrounded:
        real = reference.unrounded()(inputs)
        return lambda outputs: f"{max(map(noise, outputs, wanted, real)):.2f}"
    return lambda outputs: f"{max(map(relative_error, map(widened, outputs), wanted)):.1e}"


def _measure(reference: Reference) -> str:
    return "Noise" if reference.unrounded else "Error"


def _spread(seconds: Sequence[float]) -> list[str]:
    """The median, the least and the most, in milliseconds."""
    return [f"{1e3 * f(seconds):.3f}" for f in (statistics.median, min, max)]


def _show_alone(ran: elsewhere.Trial, reference: Reference) -> None:
    row = OURS, *_spread(ran.seconds), _judge(reference, ran.example.arrays)(ran.outputs)
    output.table(("Engine", "Median ms", "Best run", "Worst run", _measure(reference)), [row])
    output.say(f"The C bundle {ran.where}. Threads: up to {ran.threads}. Runs: {len(ran.seconds)}.")


def installed_peers() -> dict[str, Peer]:
    return {name: peer for name, (peer, needs) in _OPTIONAL.items() if all(map(find_spec, needs))}


def engines(job: Job, others: Mapping[str, Peer]) -> dict[str, peers.Engine]:
    """Our engine, the model's own runtime, and each of `others` that can run the model."""
    threads = thread_count(job.threads)
    found: dict[str, peers.Engine] = {OURS: job.model.run}
    with job.file.as_onnx_file() as path:
        if job.file.is_from_torch:
            from ..compare.eager import pytorch

            found[peers.PYTORCH] = pytorch(job.file.torch_program, threads)
            others = {peers.ONNX_RUNTIME: lambda *_: peers.onnx_runtime(path, threads), **others}
        else:
            found[peers.ONNX_RUNTIME] = peers.onnx_runtime(path, threads)
        for name, peer in others.items():
            try:
                engine = peer(path, threads, job.inputs)
                engine(job.inputs)
                found[name] = engine
            except Error as error:
                output.note(f"warning: {error}")
    return found


def errors(job: Job, found: dict[str, peers.Engine]) -> tuple[str, dict[str, str]]:
    """What is measured against `verify`'s reference, and each engine's figure but its own."""
    reference = job.file.reference(job.threads)
    judge = _judge(reference, job.inputs)
    return _measure(reference), {
        name: judge(engine(job.inputs))
        for name, engine in found.items()
        if name != reference.name or reference.narrow_dtypes or reference.unrounded
    }


def show(job: Job, found: dict[str, peers.Engine], rounds: int) -> None:
    measure, error = errors(job, found)
    times = timing.race(found, job.inputs, rounds, output.rounds)
    rows = []
    for name, t in times.items():
        ratio = f"{t.median / times[OURS].median:.2f}"
        rows.append((name, *_spread(t.rounds), ratio, error.get(name, "")))
    output.table(("Engine", "Median ms", "Best round", "Worst round", "Time / ours", measure), rows)
    output.say(f"Threads: {thread_count(job.threads)}. Rounds: {rounds}, interleaved.")


def show_kernels(job: Job) -> None:
    times = kernel_times(job.model, job.inputs)
    total = total_seconds(times)
    rows, has_types = [], any(re.search("int8|float16", each.number_type) for each in times)
    for each in sorted(times, key=lambda each: -each.seconds):
        ms, share = f"{1e3 * each.seconds:.3f}", f"{each.seconds / total:.1%}"
        flops = f"{each.operations / each.seconds / 1e9:.1f}" if each.operations else ""
        bandwidth = f"{each.bytes / each.seconds / 1e9:.1f}"
        kernel = f"{FALLBACK}: {each.kernel}" if each.is_fallback else each.kernel
        names = ", ".join(each.layers), kernel, *[each.number_type] * has_types
        rows.append((*names, ms, share, flops, bandwidth))
    headings = "Layers", "Kernel", *["Type"] * has_types, "ms", "Share", "GFLOP/s", "GB/s"
    output.table(headings, rows)
    totals = []
    for kind, some in by_kind(times).items():
        calls, seconds = sum(each.calls for each in some), total_seconds(some)
        totals.append((kind, str(calls), f"{1e3 * seconds:.3f}", f"{seconds / total:.1%}"))
    output.table(("Kind", "Calls", "ms", "Share"), totals)
    output.say(
        f"Kernels: {len(times)}, {1e3 * total:.3f} ms. Threads: {thread_count(job.threads)}. "
        f"In the fallback: {fallback_share(times):.1%}."
    )
