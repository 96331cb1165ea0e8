"""`tvm-passes compile`"""

import re
from fractions import Fraction
from pathlib import Path

from ..deploy import bundle, library, profile, toolchain
from ..deploy.bundle.names import identifier
from ..dump import dumping
from ..errors import Error
from ..files import is_stream
from ..fold.plan import Options
from ..kernels.backends import checked_precision
from ..request import Request
from . import compiling, inputs, output
from .model_file import ModelFile
from .settings import Settings
from .text import size


def compile(
    model: Path,
    out: str,
    settings: Settings,
    dump: Path | None,
    name: str | None,
    capacity: int | None,
    max_ram: str | None,
) -> None:
    path, file = Path(out), ModelFile(model)
    if out.endswith("/") or (out and path.is_dir()):
        name = identifier(model.stem if name is None else name)
        budget = None if max_ram is None else _byte_count(max_ram)
        return _write_bundle(file, path, settings, dump, name, capacity, budget)
    if path.suffix != ".so" and not is_stream(path):
        raise Error(f"-o must end in .so for a library or in / for a C bundle, unlike {out!r}")
    for flag, value in ("--name", name), ("--capacity", capacity), ("--max-ram", max_ram):
        if value is not None:
            raise Error(f"{flag} is for a C bundle, and -o names a library")
    _write_library(file, path, settings, dump)


def _write_library(file: ModelFile, path: Path, settings: Settings, dump: Path | None) -> None:
    target = profile.resolve(settings.target)
    file.check_output(path, settings, settings.target)
    library.linker(target)
    with dumping(dump) as files:
        compiler = compiling.compiler_of(file, settings, files)
        signatures = inputs.signatures(compiler.signature, settings)
        # With an open batch, it is `save` that compiles.
        with output.working("Compiling", "Compiled"):
            model = compiler.model([*map(inputs.shapes_of, signatures)])
            model.save(path)
    with output.beside(path):
        output.summarize(model.report)
        output.wrote(path)


def _write_bundle(
    file: ModelFile,
    folder: Path,
    settings: Settings,
    dump: Path | None,
    name: str,
    capacity: int | None,
    budget: int | None,
) -> None:
    bundle.check_target(target := profile.resolve(settings.target))
    bundle.check_destination(folder, name)
    checked_precision(settings.precision)
    compiler, program = toolchain.find(target), compiling.program_of(file)
    signatures = inputs.signatures(program.signature, settings)
    signatures[0].require_fixed()
    with dumping(dump) as files, output.working("Compiling", "Compiled"):
        folding = Options(zero_variance=settings.zero_variance)
        request = Request(program, signatures, target, folding, files, settings.precision)
        built, report = request.bundle(name, settings.threads, capacity, budget)
    with output.working(f"Linking with {compiler.name}", "Linked"):
        written = built.write(folder, compiler)
    output.summarize(report)
    _describe(built, folder, written)


def _byte_count(text: str) -> int:
    """`64M` and `64 MB` are millions, as the sizes that we print are, and `64MiB` is binary."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?) ?(?:([kmg])(i?))?b?", text.strip().lower())
    if not found:
        raise Error(f"--max-ram takes a size such as 64M, 1.5G or 512MiB, not {text!r}")
    number, unit, is_binary = found.groups(" ")
    return int(Fraction(number) * (1024 if is_binary == "i" else 1000) ** " kmg".index(unit))


def _describe(built: bundle.Bundle, folder: Path, written: list[str]) -> None:
    memory, storage = built.memory, (folder / f"lib{built.name}.so").stat().st_size
    code = storage - memory.weights.stored_bytes
    output.say(f"Wrote {', '.join(written)} in {folder}")
    for remark in built.remarks(written):
        output.say(remark)
    output.say(f"Storage: {size(storage)}, of which {size(code)} is not weights")
    output.say(
        f"RAM: {size(memory.peak_bytes)}, of which {size(memory.arena_bytes)} is the "
        f"arena, for up to {built.threads} threads"
    )
