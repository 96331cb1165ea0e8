"""What a model's results are judged by: ONNX Runtime for an ONNX file, PyTorch for a program."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..files import temporary_folder
from ..onnx.read import read
from . import float32, peers
from .accuracy import widened


@dataclass(frozen=True)
class Reference:
    name: str
    engine: Callable[[bool], peers.Engine]
    """Takes whether to optimise. How far the two results differ shows how stable the model is."""
    narrow_dtypes: Collection[str]
    """The 16-bit floats that the model computes in, which the reference replaces by float32."""

    @property
    def results(self) -> str:
        return f"{self.name}'s" + " in float32" * bool(self.narrow_dtypes)


def of_onnx(path: Path, threads: int) -> Reference:
    model = read(path)
    if not (narrow := float32.widen(model)):
        return Reference(peers.ONNX_RUNTIME, partial(peers.onnx_runtime, path, threads), narrow)

    def engine(optimised: bool) -> peers.Engine:
        with temporary_folder() as folder:
            ir.save(model, folder / "wide.onnx", external_data="wide.data")
            run = peers.onnx_runtime(folder / "wide.onnx", threads, optimised)
        return lambda inputs: run({name: widened(x) for name, x in inputs.items()})

    return Reference(peers.ONNX_RUNTIME, engine, narrow)


def of_torch(program: Any, threads: int) -> Reference:
    from . import eager

    narrow = eager.narrow_dtypes(program)
    engine = partial(eager.pytorch, program, threads, in_float32=bool(narrow))
    return Reference(peers.PYTORCH, engine, narrow)
