"""Load an ONNX model and say what it takes and returns."""

from __future__ import annotations

import os

import onnx
import onnx_ir as ir
import tvm
from onnx_ir.passes import common

from ..errors import Error, reported_as
from ..signature import Input, Signature
from .importer import check_operators, to_relax


class OnnxProgram:
    def __init__(self, source: str | os.PathLike[str] | onnx.ModelProto) -> None:
        label = "the model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
        with reported_as(f"cannot read {label} as ONNX"):
            proto = source if isinstance(source, onnx.ModelProto) else onnx.load(label, "protobuf")
            if not proto.graph.output:
                raise Error(f"cannot read {label} as ONNX: it has no graph with outputs")
            self._model = ir.from_proto(proto)
            ir.passes.Sequential(common.InlinePass(), common.TopologicalSortPass())(self._model)
        check_operators(self._model)
        graph = self._model.graph
        self.signature = Signature(
            tuple(_input(value) for value in graph.inputs if value.const_value is None),
            tuple(value.name or "" for value in graph.outputs),
        )

    def to_relax(self, signature: Signature) -> tvm.IRModule:
        return to_relax(self._model, signature)


def _input(value: ir.Value) -> Input:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING):
        raise Error(f"input {value.name!r} is not a tensor of numbers")
    shape = None
    if value.shape is not None:
        shape = tuple(n if isinstance(n, int) and n >= 0 else None for n in value.shape)
    return Input(value.name or "", value.type.dtype.numpy().name, shape)
