"""A `torch.export` program as an ONNX model, by way of PyTorch's own exporter.

The exporter's translations are not all right: some ignore an argument, and some take a short cut
that loses digits. So a program is first reduced to PyTorch's core operators, by PyTorch's own
decompositions and, for the operators that the exporter would still get wrong, by ours.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnxscript import opset20
from torch.export.graph_signature import ConstantArgument, InputKind

from ..errors import Error, reported_as, root_cause
from . import arithmetic, indexing, integers, layers, ordering, reductions  # noqa: F401
from .rules import CUMPROD_OPSET, OPSET, aten, decompositions

_LAYERS = (
    *("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "GroupNormalization"),
    *("InstanceNormalization", "LayerNormalization", "MatMul", "RMSNormalization"),
)
"""The operators that a report can name."""


def load(path: Path) -> torch.export.ExportedProgram:
    with reported_as(f"cannot read {path}"), path.open("rb") as file, _quietly():
        problem = "it is truncated, or was not written by this PyTorch's torch.export.save"
        with reported_as(f"cannot read {path}: {problem}"):
            return torch.export.load(file)


def to_onnx(program: torch.export.ExportedProgram) -> onnx.ModelProto:
    """The model's outputs have the types that PyTorch gives them."""
    problem = "cannot import the torch program"
    with _quietly(), reported_as(problem), _first_cause(), _reusable(program):
        model = torch.onnx.export(
            program.run_decompositions(decompositions()),
            dynamo=True,
            opset_version=OPSET,
            optimize=False,  # It would fold the BatchNorms, by rules that are not ours.
            verbose=False,
            custom_translation_table={aten.scalar_tensor.default: _exact_scalar},
        ).model
        _check_dtypes(program, model.graph)
        nodes = [*ir.traversal.RecursiveGraphIterator(model.graph)]
        nodes += [node for function in model.functions.values() for node in function]
        for node in nodes:
            _name_by_module(node)
        if any(node.op_type == "CumProd" for node in nodes):
            model.opset_imports[""] = CUMPROD_OPSET
        _name_inputs(program, model.graph)
        _number_outputs(model.graph)
        return ir.to_proto(model)


@contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs what it skips, such as each operator of a torchvision that is not there."""
    logs = [*map(logging.getLogger, ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"))]
    levels = [log.level for log in logs]
    try:
        for log in logs:
            log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.setLevel(level)


@contextmanager
def _first_cause() -> Iterator[None]:
    """Raise only the root cause's first line, which PyTorch wraps in pages of advice."""
    try:
        yield
    except Exception as error:
        cause = root_cause(error)
        raise ValueError(str(cause).strip().partition("\n")[0] or type(cause).__name__) from error


@contextmanager
def _reusable(program: torch.export.ExportedProgram) -> Iterator[None]:
    """The exporter leaves the sizes that depend on data in a list of the program's, and any later
    export of that program fails on them."""
    try:
        yield
    finally:
        for node in program.graph.nodes:
            if mode := getattr(node.meta.get("val"), "fake_mode", None):
                mode.shape_env.pending_fresh_unbacked_symbols.clear()


def _exact_scalar(s: Any, dtype: int = ir.DataType.FLOAT, **_: Any) -> Any:
    """`aten.scalar_tensor`. The exporter's own goes through float32, whatever the dtype."""
    kind = ir.DataType(ir.DataType.FLOAT if dtype == -1 else dtype)
    op: Any = opset20
    if not isinstance(s, ir.Value):
        widest = torch.float64 if isinstance(s, float) else torch.int64
        s = op.Constant(value=ir.tensor(torch.tensor(s, dtype=widest)))
    return op.Cast(s, to=kind)


def _check_dtypes(program: torch.export.ExportedProgram, graph: ir.Graph) -> None:
    """The exporter would make a complex number a pair of floats, and it widens some results."""
    signature = program.graph_signature
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    for name in (*signature.user_inputs, *signature.user_outputs):
        if isinstance(x := values.get(name), torch.Tensor) and x.is_complex():
            raise Error(f"{name!r} holds complex numbers")
    names = (name for name in signature.user_outputs if name is not None)
    for name, output in zip(names, graph.outputs, strict=True):
        made = output.dtype and f"torch.{output.dtype.numpy().name}"
        if made and isinstance(x := values.get(name), torch.Tensor) and made != str(x.dtype):
            raise Error(f"PyTorch's exporter makes {name!r} a {made}, not a {x.dtype}")


def _name_by_module(node: ir.Node) -> None:
    """A layer's node is named by its module's path, as is any node that `torch.nn` calls."""
    if (call := node.meta.get("node")) is not None:
        path, kind = [("", ""), *call.meta.get("nn_module_stack", {}).values()][-1]
        is_layer = node.op_type in _LAYERS
        if is_layer or str(node.name).startswith(f"node_{call.name}"):
            is_own = is_layer or str(kind).startswith("torch.nn.")
            node.name = path if path and is_own else ".".join(filter(None, (path, call.name)))
    # These hold stack traces, which would make a written model larger and name the user's files.
    node.metadata_props.clear()


def _name_inputs(program: torch.export.ExportedProgram, graph: ir.Graph) -> None:
    """Restore the inputs' names: the exporter renames an input that is also an output."""
    specs = (s for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT)
    names = (spec.arg.name for spec in specs if not isinstance(spec.arg, ConstantArgument))
    for value, name in zip(graph.inputs, names, strict=True):
        value.name = name


def _number_outputs(graph: ir.Graph) -> None:
    """Name each output on an Identity, since it may be an input, a weight or another output."""
    taken = {value.name for value in (*graph.inputs, *graph.initializers.values())}
    for i, value in enumerate(graph.outputs):
        name = f"output_{i}"
        output = ir.Value(name=name + "_" * (name in taken), type=value.type, shape=value.shape)
        graph.append(ir.node("Identity", [value], outputs=[output], name=output.name))
        graph.outputs[i] = output
