"""The formats that `compile` reads."""

from __future__ import annotations

import os
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from .errors import Error
from .fold.plan import Options
from .fold.report import Report
from .installed import imported
from .signature import Signature

if TYPE_CHECKING:
    import tvm


class Program(Protocol):
    """A model in one of the formats that `compile` reads."""

    signature: Signature

    def report(self, signature: Signature, options: Options) -> Report:
        """What `folded` would report. Dimensions may be open."""

    def folded(self, signature: Signature, options: Options) -> tuple[tvm.IRModule, Report]:
        """The model for the fixed shapes of `signature`, with its BatchNorms folded."""

    def why_rows_mix(self, signature: Signature, batched: Collection[str]) -> str | None:
        """Why a batch may not be run in pieces, as a clause, or None if it is proved that it may.

        Only axis 0 of the `batched` inputs is open in `signature`, and it is one size N for all.
        The proof is that for every N each output has N rows of one fixed shape, and that row i is
        always the same function of row i of those inputs, and of the whole of the others.
        """


def read_program(source: Any, content: bytes | None = None) -> Program:
    """`content` is the bytes that `source`, an ONNX model, had when they were read."""
    # Whoever has a module has imported TVM already.
    if (tvm := imported("tvm")) and isinstance(source, tvm.IRModule):
        from .relax.program import RelaxProgram

        return RelaxProgram(source)
    from .onnx.program import OnnxProgram

    return OnnxProgram(as_onnx(source), is_from_torch(source), content)


def is_from_torch(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() == ".pt2"
    # Whoever has such a program has imported torch already.
    export = imported("torch.export")
    return export is not None and isinstance(source, export.ExportedProgram)


def torch_program(source: Any) -> Any:
    """`source`, which is from torch, loaded if it is a path."""
    if not isinstance(source, str | os.PathLike):
        return source
    if not find_spec("torch"):
        raise Error(f"reading {source} needs PyTorch: `pip install torch` (the extra `torch`)")
    from .torch import load

    return load(Path(source).expanduser())


def as_onnx(source: Any) -> Any:
    """An ONNX model, or the path of one."""
    if is_from_torch(source):
        program = torch_program(source)
        from .torch import to_onnx

        return to_onnx(program)
    import onnx

    if not isinstance(source, str | os.PathLike | onnx.ModelProto):
        raise Error(
            "the model must be the path of an ONNX or a .pt2 file, an onnx.ModelProto, a "
            f"torch.export.ExportedProgram or a Relax IRModule, not {type(source).__name__}"
        )
    return source
