"""The float model that quantizing starts from: folded, of a recent opset, with unique names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from ..errors import Error, reported_as
from ..fold.affine import Declined
from ..fold.graph import Shape
from ..fold.plan import Options
from ..onnx.batch_norm import rewrite_batch_norms
from ..onnx.operator_form import OF_ONNX_RUNTIME, QUANTIZING, STANDARD
from ..onnx.read import Source, read, signature_of
from ..onnx.spec import described, name_of, opset_of
from ..onnx.value_info import ValueInfo
from ..signature import Signature
from .judged import judged_tensors
from .layers import Layer, Site, is_layer, layer_of

_OPSET, _IR_VERSION = 13, 7
"""The first with a scale for each channel."""
_OF_QUANTIZED_MODELS = (
    *(*QUANTIZING, *STANDARD, *OF_ONNX_RUNTIME),
    *("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger"),
)


@dataclass(frozen=True)
class Prepared:
    model: ir.Model
    signature: Signature
    info: ValueInfo
    layers: list[Layer]
    """Those that can be quantized, in the order in which they run."""
    declined: dict[ir.Node, str]
    """The other convolutions and dense layers, with the reason."""
    judged: list[str]
    """The tensors by whose noise the model is judged."""
    before_upgrade: ir.Model | None
    """The model as it was given, if its opset had to be raised."""

    def constant(self, x: ir.Value | None) -> np.ndarray | None:
        """This and `shape` go by name, so that they also serve a copy of the model."""
        return self.info.constant(self._own(x))

    def shape(self, x: ir.Value | None) -> Shape:
        """Empty if it is not known."""
        own = self._own(x)
        return self.info.shapes.get(own, ()) if own else ()

    def _own(self, x: ir.Value | None) -> ir.Value | None:
        return self._values.get(x.name or "") if x else None

    @cached_property
    def _values(self) -> Mapping[str, ir.Value]:
        return ir.convenience.create_value_mapping(self.model.graph, include_subgraphs=False)

    def readers(self) -> dict[Site, list[Layer]]:
        found: dict[Site, list[Layer]] = {}
        for layer in self.layers:
            found.setdefault(layer.site, []).append(layer)
        return found


def prepared(source: Source, zero_variance: str) -> Prepared:
    # Equalising scales a norm's result again, so folding its gamma first would save nothing.
    options, model = Options(lower=False, zero_variance=zero_variance, norms=False), read(source)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.op_type in _OF_QUANTIZED_MODELS:
            raise Error(f"the model is already quantized: it has {described(node)}")
        node.name = name_of(node)
    signature = signature_of(model)
    signature.require_numbers()
    _tidy(model)
    before_upgrade = None
    if opset_of(model) < _OPSET:
        before_upgrade, model = model, _upgraded(model)
    rewrite_batch_norms(model, ValueInfo(model, signature), options)
    _tidy(model)
    info, layers, declined = ValueInfo(model, signature), [], {}
    for node in filter(is_layer, ir.traversal.RecursiveGraphIterator(model.graph)):
        try:
            if node.graph is not model.graph:
                raise Declined("it is in a branch or a loop")
            layers.append(layer_of(node, info))
        except Declined as reason:
            declined[node] = str(reason)
        except (IndexError, TypeError, ValueError, ZeroDivisionError) as error:
            raise Error(f"cannot make sense of {described(node)}: {error}") from error
    if not layers:
        why = (f"; {described(node)} cannot be, as {why}" for node, why in declined.items())
        raise Error(f"the model has no convolution or dense layer to be quantized{next(why, '')}")
    _declare_outputs(model.graph, info)
    judged = judged_tensors(model.graph, info, layers)
    return Prepared(model, signature, info, layers, declined, judged, before_upgrade)


def _declare_outputs(graph: ir.Graph, info: ValueInfo) -> None:
    """ONNX's checker wants a type and a rank for each, which ONNX Runtime does without."""
    for y in graph.outputs:
        if y.type is None and y in info.dtypes:
            y.dtype = info.dtypes[y]
        if y.type is not None and y.shape is None and y in info.shapes:
            y.shape = ir.Shape(n if isinstance(n, int) else None for n in info.shapes[y])


@reported_as("cannot make sense of the model")
def _tidy(model: ir.Model) -> None:
    model.ir_version = max(model.ir_version, _IR_VERSION)
    common.RemoveInitializersFromInputsPass()(model)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)


def _upgraded(model: ir.Model) -> ir.Model:
    with reported_as(f"cannot raise the model to opset {_OPSET}; export it with that or later"):
        return read(onnx.version_converter.convert_version(ir.to_proto(model), _OPSET))
