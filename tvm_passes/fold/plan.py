"""Where each BatchNorm goes, or why it cannot."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ..errors import Error
from . import advice
from .affine import Affine, Declined
from .graph import BatchNorm, Graph, Node
from .move import Move
from .report import Action, Record, Report
from .scale_shifts import Layer, Pair, find_layers, find_pairs
from .statistics import Statistics
from .weights import Weights
from .wiring import Wiring


@dataclass(frozen=True)
class Options:
    fold: bool = True
    lower: bool = True
    zero_variance: str = "keep"

    def __post_init__(self) -> None:
        if self.zero_variance not in ("keep", "repair"):
            raise Error(f"zero_variance must be 'keep' or 'repair', not {self.zero_variance!r}")


@dataclass
class Plan:
    """What an adapter is to write. Nodes that are not mentioned stay as they are."""

    weights: dict[Node, Weights] = field(default_factory=dict)
    """Layers that get new weights and, unless it is None, a new bias."""
    biases: dict[Node, Node] = field(default_factory=dict)
    """For some of them, the step that added the old bias. It is among the `removed`."""
    statistics: dict[Node, Statistics] = field(default_factory=dict)
    """BatchNorms that get new parameters."""
    removed: set[Node] = field(default_factory=set)
    """Nodes that become their input."""
    went_forward: set[Node] = field(default_factory=set)
    """Those of them whose input keeps its value, so that their own is no longer computed."""
    lowered: dict[Node, Affine | None] = field(default_factory=dict)
    """Nodes that become a multiply and an add. None: compute the two at run time."""
    report: Report = field(default_factory=Report)


@np.errstate(all="ignore")
def plan(graph: Graph, options: Options) -> Plan:
    wiring = Wiring(graph)
    layers = find_layers(graph, wiring)
    pairs = find_pairs(graph, wiring, options.zero_variance == "repair")
    folded = _fold(wiring, layers, pairs, options) if options.fold else []
    for pair in reversed(folded):
        # A pair that absorbed this one may have been folded since.
        ends = (pairs[n].into if n in pairs and pairs[n].into else [n] for n in pair.into)
        pair.into = list(dict.fromkeys(node for nodes in ends for node in nodes))

    result = Plan()
    warnings: list[str] = []
    batch_norms: list[Record] = []
    scale_shifts: list[Record] = []
    for node, pair in pairs.items():
        record = _record(pair, _settle(pair, result, options))
        if isinstance(node, BatchNorm):
            batch_norms.append(record)
            warnings += advice.dead_channels(pair, options.zero_variance)
        elif (
            pair.into or pair.absorbed or len(pair.nodes) > 1 or (pair.affine and pair.affine.axes)
        ):
            scale_shifts.append(record)
    for node, layer in layers.items():
        if layer.weights:
            result.weights[node] = layer.weights
            if layer.bias:
                result.biases[node] = layer.bias
                result.removed.add(layer.bias)
            warnings += advice.weight_range(node, layer.original, layer.weights)
    result.report = Report(tuple(batch_norms), tuple(scale_shifts), tuple(warnings))
    return result


def _fold(
    wiring: Wiring, layers: dict[Node, Layer], pairs: dict[Node, Pair], options: Options
) -> list[Pair]:
    """The pairs that were folded, in order. One that goes can clear the way for another."""
    folded: list[Pair] = []

    def attempt(pair: Pair, direction: str) -> str:
        move = Move(pair, wiring, layers, pairs)
        try:
            getattr(move, direction)()
            move.finish(options.lower)
        except Declined as reason:
            return f"{direction}: {reason}"
        folded.append(pair)
        return ""

    left = [pair for pair in pairs.values() if pair.affine]
    while True:
        count = len(folded)
        for pair in left:
            pair.reason = attempt(pair, "back")
        for pair in reversed(left):
            if not pair.into:
                reason = attempt(pair, "forward")
                pair.reason = reason and f"{pair.reason}; {reason}"
        left = [pair for pair in left if not pair.into]
        if len(folded) == count:
            return folded


def _settle(pair: Pair, result: Plan, options: Options) -> Action:
    """Enter a pair's fate in the plan."""
    node = pair.node
    if pair.into:
        result.removed.update(pair.nodes)
        result.went_forward.update(pair.nodes if pair.went_forward else ())
        return "folded"
    if not isinstance(node, BatchNorm):
        if pair.absorbed:
            result.lowered[node] = pair.affine
            result.removed.update(pair.nodes[1:])
    elif node.training:
        return "kept"
    elif options.lower:
        result.lowered[node] = pair.affine
    elif pair.absorbed or advice.is_repaired(pair, options.zero_variance):
        result.statistics[node] = pair.stored(pair.affine if pair.absorbed else None)
    return "lowered" if options.lower else "kept"


def _record(pair: Pair, action: Action) -> Record:
    reason = pair.reason or "LowerBatchNorm does not fold; run FoldBatchNorm before it"
    into = tuple(node.value.name for node in pair.into)
    return Record(pair.node.value.name, action, into, "" if into else reason, pair.dead)
