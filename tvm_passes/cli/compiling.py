"""A model that a command compiles, or a library that it checks, with inputs to try it on."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..build import compile_program
from ..dump import Dump
from ..kernels.backends import checked_precision
from ..onnx.program import OnnxProgram
from ..program import Program
from ..runtime.model import Model
from ..signature import Signature
from .inputs import Arrays, Example, examples, shapes_of
from .model_file import ModelFile
from .output import working
from .settings import Settings


@dataclass(frozen=True)
class Job:
    """A compiled model, and inputs of one of its shapes."""

    file: ModelFile
    model: Model
    example: Example
    threads: int | None

    @property
    def inputs(self) -> Arrays:
        return self.example.arrays


def program_of(file: ModelFile, settings: Settings) -> Program:
    """The precision is checked first, since a file can take long to read."""
    checked_precision(settings.precision)
    return OnnxProgram(file.onnx, has_exact_outputs=file.is_from_torch)


def compiled(
    program: Program, signatures: Sequence[Signature], settings: Settings, dump: Dump | None = None
) -> Model:
    shapes = [*map(shapes_of, signatures)]
    options = settings.threads, settings.zero_variance, settings.precision
    return compile_program(program, settings.target, shapes, *options, dump)


def prepare(file: ModelFile, settings: Settings) -> list[Job]:
    """One for each set of shapes, all with the same model."""
    program = program_of(file, settings)
    return jobs_of(file, program, examples([program.signature], settings), settings)


def jobs_of(
    file: ModelFile, program: Program, tried: Sequence[Example], settings: Settings
) -> list[Job]:
    with working("Compiling", "Compiled"):
        model = compiled(program, [example.signature for example in tried], settings)
    return [Job(file, model, example, settings.threads) for example in tried]
