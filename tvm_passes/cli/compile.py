"""`tvm-passes compile`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ..deploy.library import check_name
from ..files import check_writable
from . import options, output


def compile(
    model: options.OnnxFile,
    out: Annotated[Path, typer.Option("-o", "--output", metavar="OUT.so", help="The library.")],
    target: options.TargetName = "host",
    input_shapes: options.InputShapes = None,
    inputs: options.InputFiles = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
) -> None:
    """Compile a model into one shared library. Its threads are chosen when it is loaded."""
    check_name(out)
    check_writable(out)
    job = options.prepare(model, input_shapes, inputs, threads, zero_variance, target)
    with output.working("Linking", "Linked"):
        job.model.save(out)
    output.summarize(job.model.report)
    output.say(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
