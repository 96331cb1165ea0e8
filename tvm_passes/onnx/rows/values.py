"""What the proof knows of a value, and a node with such values for inputs.

Shapes and contents are those at a batch size of N = 1, where ONNX's own inference and evaluator
can find them. Beside them is kept how they grow with N, which is all that the rules must derive.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import helper

from ..inference import Operand, infer, sizes_of
from ..spec import to_proto

UNKNOWN = 2
"""The degree of a number that depends on N in some other way than as a multiple of it."""
USES_BATCH_SIZE = "computes with the batch size"
_WITHOUT_INFERENCE = ("GroupNormalization", "MeanVarianceNormalization")
"""ONNX infers nothing for some versions of these. Their result has the type of their input."""
_POOL_OPSET = 22
"""From this opset, inference drops a last window that starts in the padding, as runtimes do."""


class Declined(Exception):
    """Its message goes after the name of a node: "reduces over the batch"."""


@dataclass(frozen=True)
class Batch:
    """Where the rows are. Index `j` of `axis` belongs to row `j // run % N`.

    So an axis made by merging `(a, N, b)` has a run of `b`. No other axis depends on N, and each
    row's elements are one function, for every row and every N, of that row of the inputs.
    """

    axis: int
    run: int = 1


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that holds rows, or sizes with N in them, or else is the same for every batch."""

    dtype: ir.DataType
    shape: tuple[int, ...]
    array: np.ndarray | None = None
    """The contents, if they are few and do not depend on the data."""
    batch: Batch | None = None
    degrees: np.ndarray | None = None
    """If it holds sizes. For each element: 0 if fixed, 1 if it is `array * N`, or `UNKNOWN`."""
    parts: tuple[Value, ...] | None = None
    """The tensors, if this is not a tensor but a sequence of them."""

    @staticmethod
    def of(array: np.ndarray, degrees: np.ndarray | None = None) -> Value:
        degrees = degrees if degrees is not None and degrees.any() else None
        return Value(ir.DataType.from_numpy(array.dtype), array.shape, array, degrees=degrees)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def all_degrees(self) -> np.ndarray:
        return np.zeros(self.shape, np.int64) if self.degrees is None else self.degrees

    @property
    def operand(self) -> Operand:
        if self.array is not None:
            return self.array
        return helper.make_tensor_type_proto(self.dtype, self.shape)


@dataclass
class Step:
    """A node, with what is known of its inputs."""

    node: ir.Node
    inputs: list[Value | None]
    opset: int
    used: Sequence[bool]
    """For each output, whether the model's results depend on it."""

    def __getitem__(self, i: int) -> Value:
        if (x := self.optional(i)) is None:
            raise Declined(f"lacks its input {i}")
        return x

    def optional(self, i: int) -> Value | None:
        return self.inputs[i] if i < len(self.inputs) else None

    @property
    def arrays(self) -> list[np.ndarray | None] | None:
        """The contents of the inputs, if all are known. An omitted input has None."""
        is_known = all(x.array is not None for x in self.inputs if x)
        return [x.array if x else None for x in self.inputs] if is_known else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def contents(self, i: int) -> tuple[list[Any], list[int]]:
        """The elements of an input that says what the node does, and their degrees."""
        if (array := self[i].array) is None:
            raise Declined("has a shape or an option that depends on the data")
        return array.ravel().tolist(), self[i].all_degrees.ravel().tolist()

    def option(self, name: str, i: int) -> list[Any]:
        """A list that is an attribute in old opsets and input `i` in new ones. Empty if neither."""
        if self.optional(i) is None:
            return list(self.attribute(name, ()))
        numbers, degrees = self.contents(i)
        if any(degrees):
            raise Declined(USES_BATCH_SIZE)
        return numbers

    @cached_property
    def types(self) -> list[Value | None]:
        """The type of each output at N = 1, or None where that is not a fixed shape."""
        if self.node.op_type in _WITHOUT_INFERENCE:
            return [Value(self[0].dtype, self[0].shape)]
        proto = to_proto(self.node)
        given = {name: x.operand for name, x in zip(proto.input, self.inputs, strict=True) if x}
        is_pool = self.node.op_type in ("AveragePool", "LpPool", "MaxPool")
        found = infer(proto, given, max(self.opset, _POOL_OPSET) if is_pool else self.opset)
        types: list[Value | None] = []
        for output in self.node.outputs:
            sizes = sizes_of(ty) if (ty := found.get(output.name or "")) else None
            fixed = tuple(n for n in sizes or () if isinstance(n, int) and n >= 0)
            if ty and sizes is not None and len(fixed) == len(sizes):
                types.append(Value(ir.DataType(ty.tensor_type.elem_type), self._imported(fixed)))
            else:
                types.append(None)
        return types

    def _imported(self, inferred: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that the importer gives the result, where ONNX's inference has another."""
        op = self.node.op_type
        if op == "ConvTranspose" and not self.attribute("output_shape"):
            if self.attribute("auto_pad", "").startswith("SAME"):
                sizes = np.multiply(self[0].shape[2:], self.attribute("strides", 1))
                return (*inferred[:2], *sizes.tolist())
        elif op in ("Resize", "Upsample") and (scales := self.scales()):
            # In float32, in which 10 * 0.7 is 7.
            products = (np.float32(n) * scales.get(i, 1) for i, n in enumerate(self[0].shape))
            return tuple(map(int, products))
        return inferred

    def scales(self) -> dict[int, np.float32]:
        """Those of a Resize, by axis. Empty if it has sizes instead."""
        every = range(self[0].rank)
        scales = self.option("scales", 2 if self.opset >= 11 else 1)
        axes = self.attribute("axes", every) if scales else ()
        return {every[axis]: np.float32(n) for axis, n in zip(axes, scales, strict=True)}

    def result(self, i: int = 0, batch: Batch | None = None) -> Value:
        if (y := self.types[i]) is None:
            raise Declined("has a result whose shape is not known to be fixed")
        return Value(y.dtype, y.shape, batch=batch)
