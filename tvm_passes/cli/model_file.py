"""The model that a command is given: an ONNX file, or a program that `torch.export` saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ..compare import reference
from ..errors import Error
from ..files import temporary_folder
from ..onnx.program import OnnxProgram
from ..onnx.read import Source, external_files, read, signature_of
from ..program import Program, as_onnx, is_from_torch, torch_program
from ..runtime.threads import thread_count
from ..signature import Signature
from .output import working


class ModelFile:
    """The file is read when it is first needed, and a torch program is exported once."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_from_torch = path.expanduser(), is_from_torch(path)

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

    def check_is_source(self, library: Path, built: Signature) -> None:
        """Check that `built`, the inputs and outputs of `library`, can be this model's."""
        problem, declared = f"{library} was not compiled from {self.path}", self.signature()
        if _ports(built) != _ports(declared):
            raise Error(f"{problem}: it is {_ports(built)}, and the model is {_ports(declared)}")
        try:
            for port, fixed in zip(declared.inputs, built.inputs, strict=True):
                port.fixed(fixed.guess())
        except Error as error:
            raise Error(f"{problem}, whose {error}") from None

    def program(self) -> Program:
        return OnnxProgram(self.onnx, has_exact_outputs=self.is_from_torch)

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

    def files(self) -> Iterator[Path]:
        """The file, and any others that hold its weights."""
        yield self.path
        if not self.is_from_torch and self.path.suffix != ".so":
            yield from external_files(self.path)


def _ports(signature: Signature) -> str:
    inputs = (f"{port.name}: {port.dtype}" for port in signature.inputs)
    return f"({', '.join(inputs)}) -> ({', '.join(signature.outputs)})"
