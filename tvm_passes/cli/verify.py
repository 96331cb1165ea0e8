"""`tvm-passes verify`"""

from __future__ import annotations

import typer

from ..compare import peers
from ..compare.accuracy import compare
from ..errors import Error
from ..threads import thread_count
from . import options, output


def verify(
    model: options.OnnxFile,
    target: options.TargetName = "host",
    inputs: options.InputFiles = None,
    input_shapes: options.InputShapes = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
) -> None:
    """Compare each output with ONNX Runtime's. Exits with 1 if one differs."""
    check(options.prepare(model, input_shapes, inputs, threads, zero_variance, target))


def check(job: options.Job) -> None:
    ours = job.model.run(job.inputs)
    reference, unoptimised = (
        peers.onnx_runtime(job.path, thread_count(job.threads), optimised)(job.inputs)
        for optimised in (True, False)
    )
    comparisons = compare(job.outputs, ours, reference, unoptimised)
    output.table(
        ("Output", "Error / largest", "Allowed", "Verdict"),
        ((c.name, f"{c.error:.1e}", f"{c.tolerance:.0e}", c.verdict) for c in comparisons),
    )
    if any(c.verdict == "differs" for c in comparisons):
        output.say("The results differ from ONNX Runtime's.")
        raise typer.Exit(1)
    if unclear := [c for c in comparisons if c.verdict == "cannot tell"]:
        cause = "noise can saturate a trained model, so pass real" if job.is_seeded else "try other"
        raise Error(
            f"cannot tell: on these inputs ONNX Runtime's {unclear[0].name!r} is not finite or "
            f"disagrees with its own unoptimised run (by {unclear[0].noise:.1e}); "
            f"{cause} inputs with --input NAME=FILE.npy"
        )
    output.say("The results match ONNX Runtime's.")
