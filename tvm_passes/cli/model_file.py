"""The model that a command is given: an ONNX file, or a program that `torch.export` saved."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ..compare import reference
from ..errors import Error
from ..files import check_writable, temporary_folder
from ..onnx.read import Source, external_files, read, signature_of
from ..program import as_onnx, torch_program
from ..runtime.threads import thread_count
from ..signature import Signature
from . import inputs
from .output import working
from .settings import Settings


class ModelFile:
    """The file is read when it is first needed, and a torch program is exported once."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_from_torch = path.expanduser(), path.suffix.lower() == ".pt2"

    @cached_property
    def torch_program(self) -> Any:
        return torch_program(self.path)

    @cached_property
    def onnx(self) -> Source:
        if not self.is_from_torch:
            return self.path
        with working("Exporting from PyTorch"):
            return as_onnx(self.torch_program)

    def signature(self) -> Signature:
        return signature_of(read(self.onnx))

    def check_is_source(self, library: Path, shapes: Sequence[Signature]) -> None:
        """Check that `shapes`, the inputs and outputs of `library`, can be this model's."""
        problem, declared = f"{library} was not compiled from {self.path}", self.signature()
        for built in shapes:
            if (theirs := _ports(built)) != (own := _ports(declared)):
                raise Error(f"{problem}: it is {theirs}, and the model is {own}")
            try:
                for port, fixed in zip(declared.inputs, built.inputs, strict=True):
                    port.fixed(fixed.guess())
            except Error as error:
                raise Error(f"{problem}, whose {error}") from None

    def reference(self, threads: int | None) -> reference.Reference:
        if self.is_from_torch:
            return reference.of_torch(self.torch_program, thread_count(threads))
        return reference.of_onnx(self.path, thread_count(threads))

    @contextmanager
    def as_onnx_file(self) -> Iterator[Path]:
        """The model as an ONNX file, for the other runtimes to load."""
        if not self.is_from_torch:
            yield self.path
            return
        with temporary_folder() as folder:
            ir.save(self.for_export(read(self.onnx)), folder / "model.onnx")
            yield folder / "model.onnx"

    def for_export(self, model: ir.Model) -> ir.Model:
        """A module that is called twice gives two nodes its name, which ONNX Runtime refuses."""
        return NameFixPass()(model).model if self.is_from_torch else model

    def check_output(self, out: Path, settings: Settings, *others: str) -> None:
        """That `out` can be written, and is none of the files that the command reads."""
        named = (Path(os.path.expanduser(text)) for text in others)
        check_writable(out, chain(inputs.paths(settings), named, self._files()))

    def _files(self) -> Iterator[Path]:
        """The file, and any others that hold its weights."""
        yield self.path
        if not self.is_from_torch:
            yield from external_files(self.path)


def _ports(signature: Signature) -> str:
    ports = (f"{port.name}: {port.dtype}" for port in signature.inputs)
    return f"({', '.join(ports)}) -> ({', '.join(signature.outputs)})"
