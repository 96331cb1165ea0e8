"""What is known of each value of an ONNX model before it runs: type, shape and perhaps contents.

ONNX's inference is asked one node at a time, so that it sees the constants that were just worked
out, and so that it can start again after an operator that it does not know.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

import numpy as np
import onnx_ir as ir
from onnx import helper

from ..fold.graph import Shape, Size
from ..signature import Signature
from .constants import Evaluator
from .inference import Operand, infer, sizes_of
from .spec import GEMM_OF_ANY_RANK, bodies, is_standard, opset_for, opset_of, to_proto

_SYMBOLS = -(1 << 40)
"""In a tensor that holds a shape, open dimension number `i` is written as `_SYMBOLS - i`."""
_ONLY_MOVE = ("Concat", "Gather", "Identity", "Slice", "Squeeze", "Unsqueeze")
"""Operators that only move elements, and so can be run on a tensor that holds open dimensions."""
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
"""Operators whose results are not taken as constants, since folding into them would undo
quantization. A BatchNorm's own statistics are the exception."""


class ValueInfo:
    def __init__(self, model: ir.Model, signature: Signature) -> None:
        self.opset = opset_of(model)
        self._evaluator = Evaluator(self.opset)
        self.shapes: dict[ir.Value, Shape] = {}
        self.dtypes: dict[ir.Value, ir.DataType] = {}
        self._arrays: dict[ir.Value, np.ndarray] = {}
        self._sizes: dict[ir.Value, np.ndarray] = {}
        """Tensors of sizes, some of which are open."""
        self._names = map(str, count())
        given = {port.name: port.shape for port in signature.inputs}
        for value in model.graph.inputs:
            if (shape := given.get(value.name or "")) is not None:
                self.shapes[value] = self._named(shape)
        self._graph(model.graph)

    def constant(self, value: ir.Value | None) -> np.ndarray | None:
        if value is not None and value.const_value is not None and value not in self._arrays:
            self._arrays[value] = value.const_value.numpy()
        return None if value is None else self._arrays.get(value)

    def _named(self, sizes: Sequence[Size]) -> Shape:
        return tuple(next(self._names) if n is None else n for n in sizes)

    def _declared(self, value: ir.Value) -> None:
        """Record the declared type. Names of sizes are not trusted: two `?` need not be equal."""
        source = value if value.const_value is None else value.const_value
        if source.shape is not None:
            sizes = [n if isinstance(n, int) and n >= 0 else None for n in source.shape]
            self.shapes.setdefault(value, self._named(sizes))
        if source.dtype is not None:
            self.dtypes.setdefault(value, source.dtype)

    def _graph(self, graph: ir.Graph) -> None:
        for value in (*graph.initializers.values(), *graph.inputs):
            self._declared(value)
        for node in graph:
            for body in bodies(node):
                self._graph(body)
            # A malformed node tells nothing. The importer is the one to refuse it.
            with suppress(Exception):
                if is_standard(node) and not self._evaluate(node):
                    self._from_weights(node)
                    self._infer(node)
            for value in node.outputs:
                self._declared(value)

    def _define(self, value: ir.Value, array: np.ndarray, has_symbols: bool = False) -> None:
        is_open = has_symbols and bool((array <= _SYMBOLS).any())
        (self._sizes if is_open else self._arrays)[value] = array
        self.shapes[value], self.dtypes[value] = array.shape, ir.DataType.from_numpy(array.dtype)

    def _contents(self, value: ir.Value | None) -> np.ndarray | None:
        return self._sizes[value] if value in self._sizes else self.constant(value)

    def _evaluate(self, node: ir.Node) -> bool:
        op, inputs = node.op_type, [value for value in node.inputs if value is not None]
        if op == "Shape" and (shape := self.shapes.get(inputs[0])) is not None:
            sizes = [n if isinstance(n, int) else _SYMBOLS - int(n or 0) for n in shape]
            part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            self._define(node.outputs[0], np.array(sizes[part], np.int64), True)
            return True
        if op == "CastLike" and (array := self.constant(inputs[0])) is not None:
            like = np.zeros((), self.dtypes[inputs[1]].numpy())
            self._define(node.outputs[0], *self._evaluator(node, [array, like]) or ())
            return True
        if any(self._contents(value) is None for value in inputs):
            return False
        readers = (user.op_type for user in node.outputs[0].consumers())
        if op in _QUANTIZING and any(each != "BatchNormalization" for each in readers):
            return False
        has_symbols = any(value in self._sizes for value in inputs)
        if has_symbols:
            data = inputs if op == "Concat" else inputs[:1]
            moves = op in _ONLY_MOVE or (op == "Cast" and node.attributes.get_int("to") == 7)
            if not moves or any(v in self._sizes and v not in data for v in inputs):
                return False
        results = self._evaluator(node, [*map(self._contents, node.inputs)])
        for value, array in zip(node.outputs, results or (), strict=False):
            self._define(value, array, has_symbols)
        return results is not None

    def _from_weights(self, node: ir.Node) -> None:
        """What a layer's weights say of its input, which an unknown operator may have made."""
        op, attributes = node.op_type, node.attributes
        if op not in ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization"):
            return
        x, w = node.inputs[:2]
        assert x is not None
        assert w is not None
        weights, have = self.shapes[w], self.shapes.get(x)
        if op == "Gemm":
            if self.opset >= GEMM_OF_ANY_RANK and len(have or ()) != 2:
                return
            rank, axis = 2, 0 if attributes.get_int("transA") else 1
            channels = weights[1 if attributes.get_int("transB") else 0]
        elif op == "MatMul":
            rank, axis, channels = len(have or ()), -1, weights[-2]
        elif op == "BatchNormalization":
            rank, axis, channels = len(have or ()), 1, weights[0]
        else:
            groups = attributes.get_int("group", 1)
            rank, axis, channels = len(weights), 1, weights[1 if op == "Conv" else 0]
            if op == "Conv" and isinstance(channels, int):
                channels *= groups
        sizes = list(have or self._named([None] * rank))
        if isinstance(channels, int) and not isinstance(sizes[axis], int):
            sizes[axis] = channels
            # A branch that is never taken says nothing of the values outside it.
            while x is not None and x.graph is node.graph:
                self.shapes[x] = tuple(sizes)
                self.dtypes.setdefault(x, self.dtypes[w])
                maker = x.producer()
                keeps_shape = maker and maker.op_type in ("BatchNormalization", "Identity")
                x = maker.inputs[0] if maker and keeps_shape and is_standard(maker) else None

    def _infer(self, node: ir.Node) -> None:
        inputs, y = [value for value in node.inputs if value is not None], node.outputs[0]
        if node.op_type == "If":
            self._merge_branches(node)
            return
        if node.op_type == "Reshape" and (sizes := self.sizes(inputs[1])) is not None:
            keeps_zero = bool(node.attributes.get_int("allowzero"))
            self.shapes[y] = self._named(_reshaped(self.shapes.get(inputs[0]), sizes, keeps_zero))
            self.dtypes[y] = self.dtypes[inputs[0]]
            return
        if node.op_type == "GroupNormalization":  # ONNX infers nothing for its first version.
            self.shapes[y], self.dtypes[y] = self.shapes[inputs[0]], self.dtypes[inputs[0]]
            return
        found = infer(
            to_proto(node),
            {v.name or "": self._operand(v) for v in inputs},
            opset_for(node, self.opset),
        )
        for value in node.outputs:
            if (ty := found.get(value.name or "")) and ty.tensor_type.elem_type:
                self.dtypes[value] = ir.DataType(ty.tensor_type.elem_type)
                if (inferred := sizes_of(ty)) is not None:
                    self.shapes[value] = self._named(inferred)

    def _operand(self, value: ir.Value) -> Operand:
        if (array := self.constant(value)) is not None:
            return array
        return helper.make_tensor_type_proto(self.dtypes[value], self.shapes.get(value))

    def sizes(self, value: ir.Value | None) -> Shape | None:
        """The contents of a tensor that holds a shape."""
        if (array := self._contents(value)) is None:
            return None
        return tuple(n if n > _SYMBOLS else str(_SYMBOLS - n) for n in array.ravel().tolist())

    def _merge_branches(self, node: ir.Node) -> None:
        branches = [node.attributes[name].value for name in ("then_branch", "else_branch")]
        if (condition := self.constant(node.inputs[0])) is not None:
            branches = [branches[0 if condition.item() else 1]] * 2
        for value, a, b in zip(node.outputs, *(body.outputs for body in branches), strict=True):
            self.dtypes[value] = self.dtypes[a]
            if len(self.shapes[a]) == len(self.shapes[b]):
                pairs = zip(self.shapes[a], self.shapes[b], strict=True)
                self.shapes[value] = self._named([m if m == n else None for m, n in pairs])


def _reshaped(have: Shape | None, sizes: Shape, keeps_zero: bool) -> list[Size]:
    """ONNX's own inference cannot cancel an open dimension to find what -1 stands for."""
    copied = (None,) * len(sizes) if have is None else have
    want = [copied[i] if n == 0 and not keeps_zero else n for i, n in enumerate(sizes)]
    if -1 in want:
        axis, rest = want.index(-1), None
        if have is not None:
            given = Counter(want) - Counter([-1])
            over, under = ([*c.elements()] for c in (Counter(have) - given, given - Counter(have)))
            numbers = [[n for n in side if isinstance(n, int)] for side in (over, under)]
            if numbers == [over, under]:
                rest = math.prod(numbers[0]) // math.prod(numbers[1])
        want[axis] = rest
    return want
