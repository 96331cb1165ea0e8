"""A proof that an ONNX model treats each row of a batch by itself, whatever the batch size N.

It is an abstract interpretation: `values.py` has what is known of a value, `rules.py` how
operators move the batch, and `sizes.py` the arithmetic on shapes. The shapes that the model
declares are not read, since they are often those of the batch that it was exported with.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from ...signature import Signature
from ..constants import Evaluator
from ..spec import described, is_deterministic, is_standard, needed, opset_for, opset_of
from . import sizes
from .rules import RULES, Results, split_to_sequence
from .values import Batch, Declined, Step, Value

_SMALL = 256
"""A constant of up to this many elements may be a shape or an axis, so its contents are kept."""
_NO_RULE = "is not known to keep rows apart"


class _Unproved(Exception):
    """Its message is the whole reason, with the node's name."""


def why_rows_mix(model: ir.Model, signature: Signature, batched: Collection[str]) -> str | None:
    """See `Program.why_rows_mix`."""
    proof, ports = _Proof(opset_of(model)), {port.name: port for port in signature.inputs}
    for value in model.graph.inputs:
        if (port := ports.get(value.name or "")) is None:
            continue
        shape, batch = port.shape, Batch(0) if port.name in batched else None
        if batch:
            shape = (1, *shape[1:]) if shape and shape[0] is None else None
        if shape is None or None in shape or value.dtype is None:
            return f"the batch is not the only open dimension of input {port.name!r}"
        proof.values[value] = Value(value.dtype, tuple(n or 0 for n in shape), batch=batch)
    try:
        results = proof.graph(model.graph)
    except _Unproved as reason:
        return str(reason)
    for name, y in zip(signature.outputs, results, strict=True):
        if y.batch != Batch(0) or y.shape[0] != 1:
            return f"output {name!r} does not have the batch as its first axis"
    return None


def _constant(tensor: ir.TensorProtocol) -> Value:
    array = tensor.numpy() if tensor.size <= _SMALL else None
    return Value(tensor.dtype, tuple(tensor.shape.numpy()), array)


class _Proof:
    def __init__(self, opset: int) -> None:
        self.opset, self.evaluator = opset, Evaluator(opset)
        self.values: dict[ir.Value, Value] = {}
        self.needed: set[ir.Node] = set()

    def value(self, value: ir.Value) -> Value:
        if value not in self.values:
            assert value.const_value is not None
            self.values[value] = _constant(value.const_value)
        return self.values[value]

    def is_used(self, value: ir.Value) -> bool:
        """A reader in a branch counts, as it is not yet known whether that is taken."""
        readers = value.consumers()
        is_read = any(node in self.needed or node.graph is not value.graph for node in readers)
        return is_read or value.is_graph_output()

    def graph(self, graph: ir.Graph) -> list[Value]:
        self.needed.update(nodes := needed(graph))
        for node in nodes:
            try:
                inputs = [None if x is None else self.value(x) for x in node.inputs]
                used = [*map(self.is_used, node.outputs)]
                results = self.step(Step(node, inputs, opset_for(node, self.opset), used))
            except _Unproved:
                raise
            except Exception as error:
                # Inference refuses an invalid node, and a rule may trip on one before that.
                why = error if isinstance(error, Declined) else "is not understood for these inputs"
                raise _Unproved(f"{described(node)} {why}") from error
            self.values.update((x, y) for x, y in zip(node.outputs, results, strict=False) if y)
        return [*map(self.value, graph.outputs)]

    def step(self, step: Step) -> Results:
        node, op = step.node, step.node.op_type
        if op == "If" and is_standard(node):
            if step[0].array is None or step[0].degrees is not None:
                on = "data" if step[0].array is None else "batch size"
                raise Declined(f"branches on the {on}")
            return self.graph(step.attribute("then_branch" if step[0].array else "else_branch"))
        if not is_deterministic(node):
            raise Declined(_NO_RULE)
        if op == "SequenceAt":
            return [(step[0].parts or ())[step.option("position", 1)[0]]]
        if any(x and x.parts is not None for x in step.inputs):
            raise Declined(_NO_RULE)
        if op == "SplitToSequence":
            return split_to_sequence(step)
        if op == "Constant" and "value" in node.attributes:
            return [_constant(step.attribute("value"))]
        if op in ("Shape", "Size"):
            return [sizes.measured(step)]
        if op == "Dropout" and any(step.option("training_mode", 2)):
            raise Declined("is in training mode, and draws random numbers")
        if op == "CastLike":
            step.inputs[1] = Value.of(np.zeros((), step[1].dtype.numpy()))
        inputs = [x for x in step.inputs if x]
        makes_rows = op in ("ConstantOfShape", "Expand", "Tile") and inputs[-1].degrees is not None
        if makes_rows or any(x.batch for x in inputs):
            if op not in RULES:
                raise Declined(_NO_RULE)
            return RULES[op](step)
        if any(x.degrees is not None for x in inputs):
            return sizes.computed(step, self.evaluator)
        return self.without_batch(step)

    def without_batch(self, step: Step) -> Results:
        """The node gives the same results for every batch, so only their types matter."""
        given = step.arrays
        if given is not None and all(math.prod(y.shape) <= _SMALL for y in step.types if y):
            with suppress(Exception):  # The evaluator fails on some valid nodes.
                if arrays := self.evaluator(step.node, given):
                    return [*map(Value.of, arrays)]
        return [step.result(i) if used else None for i, used in enumerate(step.used)]
