"""Load an ONNX model and say what it takes and returns."""

import io
import logging
import os
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from .. import limits
from ..collector import collector_paused
from ..errors import Error, reported_as, root_cause
from ..signature import Input, Signature
from .tensors import load_tensors, locations, refuse_lfs_pointer

Source = str | os.PathLike[str] | onnx.ModelProto


@collector_paused()
def read(
    source: Source, inlining: Collection[str] | None = None, content: bytes | None = None
) -> ir.Model:
    """Functions are inlined: all, or those that use one of the operators in `inlining`.

    `content` stands for the bytes of `source`.
    """
    path = None if isinstance(source, onnx.ModelProto) else Path(source).expanduser()

    @cache
    def is_inlined(function: ir.Function) -> bool:
        return inlining is None or any(
            node.op_type in inlining
            or ((inner := model.functions.get(node.op_identifier())) and is_inlined(inner))
            for node in ir.traversal.RecursiveGraphIterator(function)
        )

    with reported_as(f"cannot read {path or 'the model'} as ONNX"):
        proto = _parsed(path, content) if path else source
        if not path and content is not None:
            proto = onnx.load_model_from_string(content)
        assert isinstance(proto, onnx.ModelProto)
        if not proto.graph.output:
            raise ValueError("it has no graph with outputs")
        if proto.graph.sparse_initializer:
            raise ValueError("it has sparse weights, which are not read")
        _check_size(proto)
        model = _deserialized(proto)
        _check_names(model)
        common.InlinePass(is_inlined)(model)
        common.TopologicalSortPass()(model)
        load_tensors(model, path)
        _check_values(model)
    return model


def external_files(path: Path) -> list[Path]:
    with reported_as(f"cannot read {path} as ONNX"):
        return [path.parent / name for name in locations(_deserialized(_parsed(path)))]


def _parsed(path: Path, content: bytes | None = None) -> onnx.ModelProto:
    with path.open("rb") if content is None else io.BytesIO(content) as file:
        refuse_lfs_pointer(file)
        if not (size := os.fstat(file.fileno()).st_size if content is None else len(content)):
            raise ValueError("the file is empty")
        if size > onnx.checker.MAXIMUM_PROTOBUF:
            raise ValueError("it is over 2 GiB, which no ONNX file can be")
        with reported_as(f"cannot read {path} as ONNX: it is truncated, or of another format"):
            return onnx.load_model_from_string(file.read())


def _deserialized(proto: onnx.ModelProto) -> ir.Model:
    # onnx_ir logs each undefined value, which `_check_values` refuses in one line.
    log = logging.getLogger(ir.serde.__name__)
    was_disabled, log.disabled = log.disabled, True
    try:
        model = ir.from_proto(proto)
    except ir.serde.SerdeError as error:
        raise ValueError(root_cause(error)) from error
    finally:
        log.disabled = was_disabled
    # An input that is also an output got the output's declared type, often none: restore its own.
    for value, declared in zip(model.graph.inputs, proto.graph.input, strict=True):
        if value.is_graph_output():
            ir.serde.deserialize_value_info_proto(declared, value)
    return model


def _check_size(proto: onnx.ModelProto) -> None:
    """Counts nodes before inlining, since a few nested calls can stand for millions of nodes."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}

    @cache
    def called(key: tuple[str, str, str], depth: int) -> int:
        return count(functions[key].node, depth)

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > limits.NESTING:
            raise Error(f"the model nests branches or functions over the limit of {limits.NESTING}")
        total = len(nodes)
        for node in nodes if total <= limits.NODES else ():
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                total += called(key, depth + 1)
            total += sum(count(a.g.node, depth + 1) for a in node.attribute if a.HasField("g"))
        return total

    if count(proto.graph.node, 0) > limits.NODES:
        raise Error(f"the model has more nodes than the limit of {limits.NODES:,}")


def _check_names(model: ir.Model) -> None:
    """Protobuf hands over a name that is not UTF-8 as bytes."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        names: list[object] = [value.name for value in graph.inputs]
        for node in ir.traversal.RecursiveGraphIterator(graph):
            values = (value.name for value in (*node.inputs, *node.outputs) if value)
            names += node.name, node.op_type, node.domain, *node.attributes, *values
        if bad := next((name for name in names if isinstance(name, bytes)), None):
            raise ValueError(f"the name {bad!r} is not UTF-8")


def _check_values(model: ir.Model) -> None:
    for graph in model.graphs():
        for value in (*(value for node in graph for value in node.inputs), *graph.outputs):
            if value and not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise Error(f"nothing in the model defines the value {value.name!r}")
    signature_of(model)


def signature_of(model: ir.Model) -> Signature:
    return Signature(
        tuple(_input(value) for value in model.graph.inputs if value.const_value is None),
        tuple(value.name or "" for value in model.graph.outputs),
    )


def _input(value: ir.Value) -> Input:
    shape = None
    if value.shape is not None:
        shape = tuple(n if isinstance(n, int) and n >= 0 else None for n in value.shape)
    is_tensor = isinstance(value.type, ir.TensorType)
    dtype = value.dtype.numpy().name if value.dtype and is_tensor else "object"
    return Input(value.name or "", dtype, shape)
