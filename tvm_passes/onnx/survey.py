"""Import as much of a model as can be, and find every node that `compile` would refuse.

A node that is left out is bridged where its outputs' types are known: they become inputs of the
module, and what it reads becomes outputs. So the nodes on both sides are still examined.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir
import tvm
from tvm import relax

from ..collector import collector_paused
from ..errors import Error, reported_as
from ..fold.plan import Options
from ..signature import Signature
from .batch_norm import rewrite_batch_norms
from .checks import faults
from .importer import Importer
from .node import Value
from .spec import WRITTEN_AS, bodies, described, kind_of, name_of, needed, opset_of
from .value_info import ValueInfo


@dataclass(frozen=True)
class Operator:
    """A node, as the user's model has it."""

    name: str
    op_type: str


@dataclass
class Survey:
    refused: dict[Operator, str] = field(default_factory=dict)
    """With the reason."""
    skipped: list[Operator] = field(default_factory=list)
    """Those that read a value which is unknown, since a refused node leads to it."""
    module: tvm.IRModule | None = None
    """All the others, if the input shapes are fixed."""
    operators: dict[str, Operator] = field(default_factory=dict)
    """By the names that the module's values have."""


@collector_paused()
def survey(model: ir.Model, signature: Signature, options: Options, found: Survey) -> None:
    """Changes `model`. An `Error` is about the whole model, and leaves `found` filled so far."""
    found.operators = _told_apart(model)
    faulty = set()
    for node, reason in faults(model):
        _refuse(found, node, reason)
        faulty.add(name_of(node))
    signature.require_numbers()
    if not signature.is_fixed:
        return
    rewrite_batch_norms(model, ValueInfo(model, signature), options)
    found.operators = {
        name_of(node): _operator(node) for node in _all(model.graph)
    } | found.operators
    importer = _Bridging(model, signature, faulty, found)
    found.module = importer.module(model.graph, signature)


def _all(graph: ir.Graph) -> Iterator[ir.Node]:
    return iter(ir.traversal.RecursiveGraphIterator(graph))


def _operator(node: ir.Node) -> Operator:
    return Operator(name_of(node), node.metadata_props.get(WRITTEN_AS, kind_of(node)))


def _told_apart(model: ir.Model) -> dict[str, Operator]:
    """Give each node a name of its own. The operators of one PyTorch module share its name."""
    counts = Counter(map(name_of, _all(model.graph)))
    operators: dict[str, Operator] = {}
    for number, node in enumerate(_all(model.graph)):
        operator = _operator(node)
        if counts[operator.name] > 1:
            node.name = f"{operator.name} #{number}"
        operators[name_of(node)] = operator
    return operators


def _refuse(found: Survey, node: ir.Node, message: str) -> None:
    reason = message.removeprefix(f"cannot import {described(node)}: ")
    reason = reason.removeprefix(f"{described(node)} ")
    found.refused.setdefault(found.operators[name_of(node)], " ".join(reason.split()))


class _Bridging(Importer):
    def __init__(
        self, model: ir.Model, signature: Signature, faulty: set[str], found: Survey
    ) -> None:
        super().__init__(opset_of(model))
        self._main, self._faulty, self._found = model.graph, faulty, found
        with reported_as("cannot make sense of the model"):
            self._info = ValueInfo(model, signature)

    def graph(self, graph: ir.Graph) -> list[Value]:
        # A branch that fails is the concern of its `If`, which may do without it.
        if graph is not self._main:
            return super().graph(graph)
        unknown: set[ir.Value | None] = set()
        ends: list[ir.Value | None] = []
        for node in needed(graph):
            inner = [each for body in bodies(node) for each in _all(body)]
            read = [value for each in (node, *inner) for value in each.inputs]
            is_refused = any(name_of(each) in self._faulty for each in (node, *inner))
            if not is_refused and not unknown.isdisjoint(read):
                self._found.skipped.append(self._found.operators[name_of(node)])
            elif not is_refused:
                try:
                    self.add(node)
                    continue
                except Error as error:
                    _refuse(self._found, node, str(error))
            ends += node.inputs
            unknown.update(value for value in node.outputs if not self._bridge(value))
        results = [self.value(x) for x in graph.outputs if x not in unknown]
        reached = (self.values.get(x) for x in ends if x is not None)
        return [*results, *(x for x in reached if isinstance(x, relax.Expr))]

    def _bridge(self, value: ir.Value) -> bool:
        """Not integers: as an input, a shape that would be a constant gets its readers refused."""
        shape, dtype = self._info.shapes.get(value), self._info.dtypes.get(value)
        if shape is None or dtype is None or not dtype.is_floating_point():
            return False
        if not all(isinstance(n, int) and n > 0 for n in shape):
            return False
        self.params.append(relax.Var("bridged", relax.TensorType(shape, dtype.numpy().name)))
        self.values[value] = self.params[-1]
        return True
