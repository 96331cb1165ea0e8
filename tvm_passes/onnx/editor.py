"""Add nodes and constants to an ONNX model, and keep as many of its names as possible."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count

import numpy as np
import onnx_ir as ir


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.names = model, set(_names(model))

    def fresh(self, stem: str) -> str:
        names = (f"{stem}_{i}" if i else stem for i in count())
        self.names.add(name := next(name for name in names if name not in self.names))
        return name

    def constant(self, array: np.ndarray, name: str) -> ir.Value:
        tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.model.graph.register_initializer(value)
        if self.model.ir_version < 4:
            self.model.graph.inputs.append(value)
        return value

    def insert(
        self, after: ir.Node, op: str, stem: str, *inputs: ir.Value | None, **attributes: int
    ) -> ir.Node:
        after.append(node := self._node(op, stem, inputs, attributes))
        return node

    def insert_before(
        self, before: ir.Node, op: str, stem: str, *inputs: ir.Value | None, **attributes: int
    ) -> ir.Node:
        before.prepend(node := self._node(op, stem, inputs, attributes))
        return node

    def _node(
        self, op: str, stem: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, int]
    ) -> ir.Node:
        result = ir.Value(name=self.fresh(f"{stem}_output"))
        return ir.node(op, inputs, attributes, outputs=[result], name=self.fresh(stem))

    def hand_over(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes the users, the name and the description of `old`."""
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, old.name = old.name, new.name
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)


def _names(model: ir.Model) -> Iterator[str | None]:
    for graph in model.graphs():
        yield from graph.initializers
        yield from (value.name for value in graph.inputs)
        for node in graph:
            yield node.name
            yield from (value.name for value in node.outputs)
