"""Move each BatchNorm's scale and shift back through the graph until weights absorb it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .affine import Affine, Statistics
from .graph import BatchNorm, Graph, Key, Linear, Node
from .report import Action, Record, Report
from .weights import Declined, Weights


@dataclass
class Plan:
    """What an adapter is to write. Nodes that are not mentioned stay as they are."""

    weights: dict[Key, Weights] = field(default_factory=dict)
    """Layers that get new weights."""
    removed: set[Key] = field(default_factory=set)
    """BatchNorms that become their input."""
    lowered: dict[Key, Affine | None] = field(default_factory=dict)
    """BatchNorms that become a multiply and an add. None: compute the two at run time."""
    report: Report = field(default_factory=Report)


def plan(graph: Graph, *, fold: bool, lower: bool, zero_variance: str) -> Plan:
    planner = _Planner(graph, fold, lower, zero_variance == "repair")
    records = [planner.decide(k, node) for k, node in graph.items() if isinstance(node, BatchNorm)]
    return replace(planner.plan, report=Report(tuple(records), tuple(planner.warnings)))


class _Planner:
    def __init__(self, graph: Graph, fold: bool, lower: bool, repair: bool) -> None:
        self.graph, self.fold, self.lower, self.repair = graph, fold, lower, repair
        self.plan = Plan()
        self.warnings: list[str] = []
        self.absorbed: dict[Key, Affine] = {}
        """All that each layer has absorbed, so that its weights are rounded only once."""
        self.went_into: dict[Key, Key] = {}

    def decide(self, key: Key, norm: BatchNorm) -> Record:
        if norm.training:
            reason = "it is in training mode, so its statistics come from each batch"
            return Record(norm.name, "kept", reason=reason)
        if norm.statistics is None:
            return Record(
                norm.name, self.stay(key, None), reason="its statistics are not constants"
            )
        norm.statistics.check(norm.name)
        dead = tuple(np.flatnonzero(norm.statistics.dead).tolist())
        affine = (norm.statistics.repaired() if self.repair else norm.statistics).affine()
        try:
            if not self.fold:
                raise Declined("LowerBatchNorm does not fold; run FoldBatchNorm before it")
            self.went_into[key] = self.back(norm.source, affine, norm.axis)
        except Declined as reason:
            record = Record(norm.name, self.stay(key, affine), (), str(reason), dead)
        else:
            self.plan.removed.add(key)
            record = Record(norm.name, "folded", (self.graph[self.went_into[key]].name,), "", dead)
        self.warn_of_dead_channels(record, norm.statistics)
        return record

    def stay(self, key: Key, affine: Affine | None) -> Action:
        if not self.lower:
            return "kept"
        self.plan.lowered[key] = affine
        return "lowered"

    def warn_of_dead_channels(self, record: Record, statistics: Statistics) -> None:
        if not (count := len(record.dead_channels)):
            return
        if statistics.dead.all():
            advice = "there is no live channel to repair them with"
        elif self.repair and record.action != "kept":
            advice = "they were repaired, which can change results"
        else:
            advice = "their large scales hurt per-tensor quantization; see zero_variance"
        self.warnings.append(
            f"BatchNorm {record.name!r} has zero variance in {count} of "
            f"{statistics.dead.size} channels: {advice}"
        )

    def back(self, key: Key, affine: Affine, axis: int) -> Key:
        """Make the value `key` come out as `affine(value)`. Returns the node that absorbed it."""
        node = self.graph[key]
        if not (rule := _BACK.get(type(node))):
            raise Declined(f"it follows {_describe(node)}, which cannot absorb it")
        if node.users > 1:
            raise Declined(f"{_describe(node)} has another user, which would see the change")
        return rule(self, key, node, affine, axis)


def _describe(node: Node) -> str:
    return f"{node.kind} {node.name!r}"


def _same_channels(node: Linear | BatchNorm, axis: int) -> None:
    if node.axis != axis:
        raise Declined(f"it is over axis {axis}, and {_describe(node)} is over axis {node.axis}")


def _into_linear(planner: _Planner, key: Key, node: Linear, affine: Affine, axis: int) -> Key:
    """`s * (w x + b) + t = (s * w) x + (s * b + t)`"""
    _same_channels(node, axis)
    if node.weights is None:
        raise Declined(f"the weights of {_describe(node)} are not constants")
    if key in planner.absorbed:
        affine = planner.absorbed[key].then(affine)
    planner.plan.weights[key] = node.weights.followed_by(affine)
    planner.absorbed[key] = affine
    return key


def _into_norm(planner: _Planner, key: Key, node: BatchNorm, affine: Affine, axis: int) -> Key:
    """`s * (s1 * x + t1) + t = (s * s1) * x + (s * t1 + t)`, wherever the first one went."""
    _same_channels(node, axis)
    if key in planner.went_into:
        return planner.back(planner.went_into[key], affine, axis)
    if (earlier := planner.plan.lowered.get(key)) is None:
        raise Declined(f"it follows {_describe(node)}, which is not folded")
    planner.plan.lowered[key] = earlier.then(affine)
    return key


_BACK: dict[type, Callable[[_Planner, Key, Any, Affine, int], Key]] = {
    Linear: _into_linear,
    BatchNorm: _into_norm,
}
"""A rule either changes the plan and returns the absorbing node, or raises `Declined`."""
