"""The plan for a graph: where each scale and shift is folded, or why it cannot be."""

from dataclasses import dataclass, field

import numpy as np

from ..errors import Error
from . import advice
from .affine import Affine, Declined
from .graph import BatchNorm, Graph, Node, Norm
from .move import Move
from .norms import held_by
from .report import Action, Record, Report
from .scale_shifts import ScaleShift, find_layers, find_scale_shifts
from .statistics import Statistics
from .weights import Weights
from .wiring import Wiring


@dataclass(frozen=True)
class Options:
    fold: bool = True
    lower: bool = True
    zero_variance: str = "keep"
    norms: bool = True
    """Whether layer, RMS and group norms hand on their scale and shift."""

    def __post_init__(self) -> None:
        if self.zero_variance not in ("keep", "repair"):
            raise Error(f"zero_variance must be 'keep' or 'repair', not {self.zero_variance!r}")


@dataclass
class Plan:
    """What an adapter is to write. Nodes that are not mentioned stay as they are."""

    weights: dict[Node, Weights] = field(default_factory=dict)
    """Layers that get new weights and, unless it is None, a new bias."""
    biases: dict[Node, Node] = field(default_factory=dict)
    """For a layer in `weights`, the step that added its old bias, if any. It is in `removed`."""
    statistics: dict[Node, Statistics] = field(default_factory=dict)
    """BatchNorms that get new parameters."""
    bare: set[Node] = field(default_factory=set)
    """Norms that get a gamma of ones and a beta of zeros."""
    removed: set[Node] = field(default_factory=set)
    """Nodes that are replaced by their input."""
    went_forward: set[Node] = field(default_factory=set)
    """Removed nodes whose input keeps its value, so that their own is no longer computed."""
    lowered: dict[Node, Affine | None] = field(default_factory=dict)
    """Nodes that become a multiply and an add. None: compute the scale and shift at run time."""
    report: Report = field(default_factory=Report)


def plan(graph: Graph, options: Options) -> Plan:
    return Planner(graph, options).finish()


class Planner:
    """An adapter may fold the BatchNorms that it matches itself. `finish` does the rest."""

    @np.errstate(all="ignore")
    def __init__(self, graph: Graph, options: Options) -> None:
        self._options, self._wiring = options, Wiring(graph)
        self._layers = find_layers(graph, self._wiring)
        repair = options.zero_variance == "repair"
        self._scale_shifts = find_scale_shifts(graph, self._wiring, repair)
        self._folded: list[ScaleShift] = []

    @np.errstate(all="ignore")
    def fold_into(self, layer: Node, norm: Node) -> Weights | None:
        """The layer's weights, if it has absorbed the BatchNorm that follows it and its bias."""
        scale_shift = self._scale_shifts[norm]
        is_next = layer in self._layers and self._wiring.inputs[norm][0] is layer
        if not (self._options.fold and is_next and scale_shift.affine):
            return None
        return None if self._attempt(scale_shift, "back") else self._layers[layer].weights

    def _attempt(self, scale_shift: ScaleShift, direction: str) -> str:
        """Why the move is declined. Empty if it is made."""
        move = Move(scale_shift, self._wiring, self._layers, self._scale_shifts)
        try:
            getattr(move, direction)()
            move.finish(self._options.lower)
        except Declined as reason:
            return f"{direction}: {reason}"
        self._folded.append(scale_shift)
        return ""

    def _fold_the_rest(self) -> None:
        """One fold can clear the way for another."""
        left = [each for each in self._scale_shifts.values() if each.affine and not each.into]
        while True:
            count = len(self._folded)
            for scale_shift in left:
                scale_shift.reason = self._attempt(scale_shift, "back")
            for scale_shift in reversed(left):
                if not scale_shift.into:
                    reason = self._attempt(scale_shift, "forward")
                    scale_shift.reason = reason and f"{scale_shift.reason}; {reason}"
            left = [scale_shift for scale_shift in left if not scale_shift.into]
            if len(self._folded) == count:
                return

    def _fold_norms(self) -> None:
        """Comes last, so that a norm takes along what it has absorbed."""
        norms: dict[Node, ScaleShift] = {}
        for node in self._wiring.position:
            if not isinstance(node, Norm):
                continue
            if held := held_by(node, self._layers.get(node), bool(self._wiring.users[node])):
                norms[node] = held
                held.reason = self._attempt(held, "forward") if held.affine else held.reason
        self._scale_shifts.update(norms)

    @np.errstate(all="ignore")
    def finish(self) -> Plan:
        """The whole plan, with the folds that were made before."""
        options = self._options
        if options.fold:
            self._fold_the_rest()
        if options.fold and options.norms:
            self._fold_norms()
        moved_to: dict[Node, list[Node]] = {}
        for moved in reversed(self._folded):
            # The scale and shift that absorbed this one may have been folded since.
            ends = (end for node in moved.into for end in moved_to.get(node, [node]))
            moved.into = moved_to[moved.node] = list(dict.fromkeys(ends))

        result = Plan()
        warnings: list[str] = []
        batch_norms: list[Record] = []
        runs: list[Record] = []
        for node in sorted(self._scale_shifts, key=self._wiring.position.__getitem__):
            scale_shift = self._scale_shifts[node]
            record = _record(node.value.name, scale_shift, _settle(scale_shift, result, options))
            if isinstance(node, BatchNorm):
                batch_norms.append(record)
                warnings += advice.dead_channels(scale_shift, options.zero_variance)
            elif isinstance(node, Norm) or _is_reported(scale_shift):
                runs.append(record)
        for node, layer in self._layers.items():
            if layer.weights and node not in result.bare:
                result.weights[node] = layer.weights
                if layer.bias:
                    result.biases[node] = layer.bias
                    result.removed.add(layer.bias)
                warnings += advice.weight_range(node, layer.original, layer.weights)
        result.report = Report(tuple(batch_norms), tuple(runs), tuple(warnings))
        return result


def _settle(scale_shift: ScaleShift, result: Plan, options: Options) -> Action:
    """Enter in the plan what becomes of one scale and shift."""
    node = scale_shift.node
    if scale_shift.into:
        gone = scale_shift.nodes
        if isinstance(node, Norm):
            result.bare.add(node)
            gone = gone[1:]
        result.removed.update(gone)
        result.went_forward.update(gone if scale_shift.went_forward else ())
        return "folded"
    if isinstance(node, Norm):
        return "kept"
    if not isinstance(node, BatchNorm):
        if scale_shift.absorbed:
            result.lowered[node] = scale_shift.affine
            result.removed.update(scale_shift.nodes[1:])
    elif node.training:
        return "kept"
    elif options.lower:
        result.lowered[node] = scale_shift.affine
    elif scale_shift.absorbed:
        result.statistics[node] = scale_shift.stored(scale_shift.affine)
    elif advice.is_repaired(scale_shift, options.zero_variance):
        result.statistics[node] = scale_shift.stored(None)
    return "lowered" if options.lower else "kept"


def _is_reported(run: ScaleShift) -> bool:
    """False for a lone scalar step that stays as it is."""
    return bool(run.into or run.absorbed or len(run.nodes) > 1 or (run.affine and run.affine.axes))


def _record(name: str, scale_shift: ScaleShift, action: Action) -> Record:
    reason = scale_shift.reason or "LowerBatchNorm does not fold; run FoldBatchNorm before it"
    into = tuple(node.value.name for node in scale_shift.into)
    return Record(name, action, into, "" if into else reason, scale_shift.dead)
