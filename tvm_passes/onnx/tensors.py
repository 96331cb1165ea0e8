"""The tensors that a model stores, in itself or in files beside it."""

from collections.abc import MutableMapping
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from .. import limits
from ..errors import reported_as

_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(file: BinaryIO) -> None:
    if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise ValueError("it is a Git LFS pointer; fetch the real file with `git lfs pull`")
    file.seek(0)


def load_tensors(model: ir.Model, path: Path | None) -> None:
    """Check every tensor, and load the external ones. `path` is the model's own file."""
    for graph in _graphs(model):
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            value.const_value = _loaded(value.const_value, name, path)
        for node in graph:
            _load_attributes(node.attributes, node.outputs[0].name if node.outputs else None, path)
    for function in model.functions.values():
        _load_attributes(function.attributes, None, path)


def _load_attributes(
    attributes: MutableMapping[str, ir.Attr], label: str | None, path: Path | None
) -> None:
    """In a function, an attribute may refer to the caller's and so have no value."""
    for name, attribute in attributes.items():
        if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
            attributes[name] = ir.AttrTensor(name, _loaded(attribute.value, label or name, path))


def locations(model: ir.Model) -> set[str]:
    """The files that hold the external tensors, as the model names them."""
    graphs = _graphs(model)
    tensors = [value.const_value for graph in graphs for value in graph.initializers.values()]
    tensors += (a.value for graph in graphs for node in graph for a in node.attributes.values())
    tensors += (a.value for f in model.functions.values() for a in f.attributes.values())
    return {str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def _graphs(model: ir.Model) -> list[ir.Graph]:
    bodies = (function.graph for function in model.functions.values())
    return [*model.graphs(), *(graph for body in bodies for graph in (body, *body.subgraphs()))]


def _loaded(tensor: ir.TensorProtocol, name: str, path: Path | None) -> ir.TensorProtocol:
    with reported_as(f"the tensor {name!r} is damaged"):
        limits.check_shape(f"the tensor {name!r}", tensor.shape.dims)
        if min(tensor.shape.numpy(), default=0) < 0:
            raise ValueError(f"it has the shape {tensor.shape}")
        if isinstance(tensor, ir.ExternalTensor):
            with reported_as(f"cannot read the tensor {name!r} from {tensor.location}"):
                tensor = _external(tensor, path)
        tensor.numpy()
    return tensor


def _external(tensor: ir.ExternalTensor, path: Path | None) -> ir.TensorProtocol:
    """Read an external tensor. ONNX's own loader refuses the links in a model hub's cache."""
    if path is None:
        raise ValueError("the model was loaded without its external data; pass its path instead")
    source = (path.parent / tensor.location).resolve()
    if not any(map(source.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
        raise ValueError("external data must be inside the model's folder")
    if not source.is_file():
        raise ValueError("there is no such file; keep it beside the model, under that name")
    with source.open("rb") as file:
        refuse_lfs_pointer(file)
        if file.seek(tensor.offset or 0) + tensor.nbytes > source.stat().st_size:
            raise ValueError("the file is truncated")
        if tensor.length not in (None, tensor.nbytes):
            raise ValueError(f"its shape needs {tensor.nbytes} bytes, not {tensor.length}")
        proto = onnx.TensorProto(
            name=tensor.name,
            data_type=tensor.dtype.value,
            dims=tensor.shape.numpy(),
            raw_data=file.read(tensor.nbytes),
        )
    return ir.serde.deserialize_tensor(proto)
