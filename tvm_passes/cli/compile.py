"""`tvm-passes compile`"""

import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import typer

from ..deploy import bundle, library, profile, toolchain
from ..deploy.bundle.names import identifier
from ..dump import dumping
from ..errors import Error
from ..files import is_stream
from ..fold.plan import Options
from ..request import Request
from . import options, output
from .model_file import ModelFile
from .output import size

Destination = Annotated[
    str,
    typer.Option(
        "-o", "--output", metavar="OUT.so|DIR/", help="A library for TVM's runtime, or a C bundle."
    ),
]
Name = Annotated[
    str | None, typer.Option(help="Begins a bundle's file and C names. By default, the model's.")
]
Capacity = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The most that a bundle gives of, say, detections."),
]
MaxRam = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Make a bundle's process fit in so much RAM, such as 64M."),
]
DumpFolder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Write the IR after each phase, the plans and the assembly."),
]


def compile(
    model: options.ModelPath,
    out: Destination,
    target: options.TargetName = "host",
    input_shapes: options.InputShapes = None,
    inputs: options.InputFiles = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
    precision: options.Precision = None,
    name: Name = None,
    dump: DumpFolder = None,
    capacity: Capacity = None,
    max_ram: MaxRam = None,
) -> None:
    """Compile a model into a library for TVM's runtime, or a folder of C that needs no runtime."""
    path, resolved = Path(out), profile.resolve(target)
    if not (out.endswith("/") or (out and path.is_dir())):
        if path.suffix != ".so" and not is_stream(path):
            raise Error(f"-o must end in .so for a library or in / for a C bundle, unlike {out!r}")
        for flag, value in ("--name", name), ("--capacity", capacity), ("--max-ram", max_ram):
            if value is not None:
                raise Error(f"{flag} is for a C bundle, and -o names a library")
        options.check_output(path, model, inputs, target)
        library.linker(resolved)
        with dumping(dump) as files:
            settings = threads, zero_variance, precision, target, files
            job = options.prepare(model, input_shapes, inputs, *settings)
        with output.working("Linking", "Linked"):
            job.model.save(path)
        with output.beside(path):
            output.summarize(job.model.report)
            output.wrote(path)
        return

    name = identifier(model.stem if name is None else name)
    budget = None if max_ram is None else _byte_count(max_ram)
    bundle.check_target(resolved)
    bundle.check_destination(path, name)
    compiler, program = toolchain.find(resolved), ModelFile(model).program()
    signature, _ = options.shaped(program.signature, input_shapes, inputs)
    signature.require_fixed()
    with dumping(dump) as files, output.working("Compiling", "Compiled"):
        folding = Options(zero_variance=zero_variance)
        request = Request(program, [signature], resolved, folding, files, precision)
        built, report = request.bundle(name, threads, capacity, budget)
    with output.working(f"Linking with {compiler.name}", "Linked"):
        written = built.write(path, compiler)
    output.summarize(report)
    _describe(built, path, written)


def _byte_count(text: str) -> int:
    """`64M` and `64 MB` are millions, as the sizes that we print are, and `64MiB` is binary."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?) ?(?:([kmg])(i?))?b?", text.strip().lower())
    if not found:
        raise Error(f"--max-ram takes a size such as 64M, 1.5G or 512MiB, not {text!r}")
    number, unit, is_binary = found.groups(" ")
    return int(Fraction(number) * (1024 if is_binary == "i" else 1000) ** " kmg".index(unit))


def _describe(built: bundle.Bundle, folder: Path, written: list[str]) -> None:
    memory, storage = built.memory, (folder / f"lib{built.name}.so").stat().st_size
    code = storage - memory.program.weights.stored_bytes
    output.say(f"Wrote {', '.join(written)} in {folder}")
    for remark in built.remarks(written):
        output.say(remark)
    output.say(f"Storage: {size(storage)}, of which {size(code)} is not weights")
    output.say(
        f"RAM: {size(memory.peak_bytes)}, of which {size(memory.arena_bytes)} is the "
        f"arena, for up to {built.threads} threads"
    )
