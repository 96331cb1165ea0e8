"""A model that a command compiles, or a library that it checks, with inputs to try it on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ..build import Compiler
from ..runtime.model import Model
from ..source import Source
from .inputs import Arrays, Example, examples, shapes_of
from .model_file import ModelFile
from .output import working
from .settings import Settings

if TYPE_CHECKING:  # They import TVM, which a build from the cache does without.
    from ..dump import Dump
    from ..program import Program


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


def program_of(file: ModelFile, content: bytes | None = None) -> Program:
    from ..onnx.program import OnnxProgram

    return OnnxProgram(file.onnx, file.is_from_torch, content)


def compiler_of(
    file: ModelFile, settings: Settings, dump: Dump | None = None, may_cache: bool = True
) -> Compiler:
    source = Source(file.path, partial(program_of, file))
    options = settings.threads, settings.zero_variance, settings.precision
    return Compiler(source, settings.target, *options, dump, may_cache)


def prepare(file: ModelFile, settings: Settings) -> list[Job]:
    """One for each set of shapes, all with the same model. It is compiled anew, to be judged."""
    compiler = compiler_of(file, settings, may_cache=False)
    tried = examples([compiler.signature], settings)
    model = compiled(compiler, tried)
    return [Job(file, model, example, settings.threads) for example in tried]


def compiled(compiler: Compiler, tried: Sequence[Example]) -> Model:
    with working("Compiling", "Compiled"):
        return compiler.model([shapes_of(example.signature) for example in tried])
