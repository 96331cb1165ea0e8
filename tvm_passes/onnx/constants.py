"""Constant folding of ONNX nodes, by ONNX's own evaluator where that is right."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper
from onnx.reference import ReferenceEvaluator

from .. import limits
from ..errors import Error
from .inference import infer, sizes_of
from .spec import is_deterministic, opset_for, to_proto

_NOT_EVALUATED = (
    *("BatchNormalization", "Dropout", "Erf", "GatherElements", "Gelu", "GroupNormalization"),
    *("GRU", "Hardmax", "HardSwish", "LayerNormalization", "LogSoftmax", "LRN", "LSTM"),
    *("MatMulInteger", "MaxUnpool", "MeanVarianceNormalization", "RMSNormalization", "RNN"),
    *("RoiAlign", "Softmax", "AveragePool", "Conv", "ConvTranspose", "GridSample", "LpPool"),
    *("ConvInteger", "MaxPool", "Resize", "Upsample"),
)
"""Converted even on constants. Every BatchNorm belongs in the report, and the windows and resizes
would take the evaluator minutes. The others it gets wrong for some opset, dtype or attribute."""
_SUMMING = ("Col2Im", "Cum", "Einsum", "Gemm", "Global", "Lp", "MatMul", "Reduce")
"""Operators with these prefixes are evaluated in float32, not in a narrower float."""
_EVALUATED_AS = {"DequantizeLinear": 19}
"""The oldest opset in which the evaluator has an operator. It is a superset of the earlier ones."""


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    """Unlike Python, ONNX takes the first element when a backward slice starts before it."""
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    cuts = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        cuts[axis] = slice(max(int(start), -x.shape[axis]), int(end), int(step))
    return x[*cuts]


_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(np.ravel(axes))),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
}
"""Shape arithmetic needs these operators, and the evaluator fails if their axes are not sorted."""


def _overflows(node: onnx.NodeProto, feeds: dict[str, np.ndarray]) -> bool:
    """Whether a QuantizeLinear may overflow the evaluator, which casts to int32 and then clips."""
    x, scale = (np.abs(feeds[name].astype(np.float64)) for name in node.input[:2])
    return not x.max(initial=0) <= scale.min(initial=np.inf) * np.iinfo(np.int32).max


class Evaluator:
    def __init__(self, opset: int) -> None:
        self.opset, self._bytes = opset, 0

    def __call__(
        self, node: ir.Node, inputs: Sequence[np.ndarray | None]
    ) -> list[np.ndarray] | None:
        """None if the node is to be left for run time."""
        op = node.op_type
        if op in _NOT_EVALUATED or not is_deterministic(node):
            return None
        if op == "Constant" and "value" in node.attributes:
            return [node.attributes["value"].value.numpy()]
        if op == "Identity" and inputs[0] is not None:
            return [inputs[0]]
        proto = to_proto(node)
        feeds = {name: x for name, x in zip(proto.input, inputs, strict=False) if x is not None}
        if op == "Range":  # Exporters write Range's scalars as vectors, and runtimes take them.
            feeds = {name: x.reshape(()) for name, x in feeds.items()}
        if op in ("Div", "Mod") and (by := feeds[proto.input[1]]).dtype.kind in "iu" and 0 in by:
            raise ValueError("it divides a whole number by zero")
        types = infer(proto, feeds, opset := opset_for(node, self.opset))
        dtypes = [_dtype(types.get(name)) for name in proto.output]
        if op == "QuantizeLinear" and np.dtype(dtypes[0]).kind in "iu" and _overflows(proto, feeds):
            return None
        self._reserve(proto, types)
        if op in _IN_NUMPY:
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            return [np.asarray(_IN_NUMPY[op](*inputs, **attributes))]
        if op.startswith(_SUMMING):
            feeds = {
                name: x.astype(np.float32) if x.dtype.name in ("float16", "bfloat16") else x
                for name, x in feeds.items()
            }
        # Given a bare node, the evaluator ignores `opsets` and uses the newest.
        given = [*map(helper.make_empty_tensor_value_info, feeds)]
        wanted = [*map(helper.make_empty_tensor_value_info, proto.output)]
        opset = max(opset, _EVALUATED_AS.get(op, 0))
        with np.errstate(all="ignore"):
            graph = helper.make_graph([proto], "constant", given, wanted)
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
            if any(result is None or isinstance(result, list) for result in results):
                return None
            return [*map(np.asarray, results, dtypes)]

    def _reserve(self, node: onnx.NodeProto, types: dict[str, onnx.TypeProto]) -> None:
        needed = self._bytes
        for ty in types.values():
            if (sizes := sizes_of(ty)) and (dtype := _dtype(ty)) is not None:
                needed += dtype.itemsize * math.prod(n for n in sizes if isinstance(n, int))
        if needed > limits.COMPUTED_BYTES:
            limit = f"the limit of {limits.COMPUTED_BYTES >> 30} GiB"
            raise Error(f"{node.op_type} {node.output[0]!r} takes computed constants over {limit}")
        self._bytes = needed


def _dtype(ty: onnx.TypeProto | None) -> np.dtype | None:
    number = ty.tensor_type.elem_type if ty else 0
    return helper.tensor_dtype_to_np_dtype(number) if number else None
