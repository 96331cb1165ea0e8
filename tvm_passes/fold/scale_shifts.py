"""The places in a graph that hold a scale and shift: BatchNorms, runs of steps, and biases."""

from dataclasses import dataclass, field, replace

import numpy as np

from ..errors import Error
from .affine import Affine, Declined, along
from .graph import BatchNorm, Graph, Linear, Node, Step
from .rounding import epsilon
from .statistics import Statistics, check_epsilon
from .weights import Weights
from .wiring import Wiring


@dataclass(eq=False)
class ScaleShift:
    """A BatchNorm, a run of constant steps, or a norm's gamma and beta.

    Its first node stands for it in the wiring.
    """

    nodes: list[Node]
    affine: Affine | None
    """Includes what has been absorbed. None if it cannot move, and then `reason` says why."""
    reason: str = ""
    statistics: Statistics | None = None
    """A BatchNorm's parameters, in float64, and repaired if that was asked for."""
    dead: tuple[int, ...] = ()
    magnitude: np.ndarray = field(default_factory=lambda: np.ones(()))
    """How large the results are expected to be."""
    absorbed: bool = False
    went_forward: bool = False
    into: list[Node] = field(default_factory=list)

    @property
    def node(self) -> Node:
        return self.nodes[0]

    def between(self, before: Affine | None, after: Affine | None) -> Affine:
        """`s2 * (s1 * x + t1) + t2 = (s2 * s1) * x + (s2 * t1 + t2)`"""
        assert self.affine
        merged = before.then(self.affine) if before else self.affine
        merged = merged.then(after) if after else merged
        grew = merged.shape != self.affine.shape
        if len(merged.axes) > 1 or (grew and isinstance(self.node, BatchNorm)):
            raise Declined(f"{self.node} is over another axis")
        if not np.isfinite([merged.scale, merged.shift]).all():
            raise Declined(f"the new scale of {self.node} would overflow")
        return merged

    def stored(self, affine: Affine | None) -> Statistics:
        """The parameters of a BatchNorm that stays one, if it is to compute `affine`."""
        assert isinstance(self.node, BatchNorm)
        assert self.node.statistics
        assert self.statistics
        exact = self.statistics.computing(affine) if affine else self.statistics
        return exact.rounded_like(self.node.statistics, str(self.node))

    def check_cancellation(self, dtype: np.dtype, layer: Node) -> None:
        """Declines a large mean, which `layer` would subtract only after rounding its weights."""
        assert self.affine
        shift, size = (np.sqrt(np.mean(np.square(x))) for x in (self.affine.shift, self.magnitude))
        if shift * 4 * epsilon(dtype) ** 0.5 > size:
            raise Declined(f"its mean is too large to be taken off inside {layer} in {dtype}")


@dataclass(eq=False)
class Layer:
    """Weights, and the scales and shifts that they absorbed: applied together, to round once."""

    original: Weights
    bias: Node | None
    """The step that adds the bias, if the layer has none of its own."""
    before: Affine | None = None
    after: Affine | None = None
    weights: Weights | None = None


def find_layers(graph: Graph, wiring: Wiring) -> dict[Node, Layer]:
    """The layers with constant weights. Takes each step that adds a bias out of the wiring."""
    layers: dict[Node, Layer] = {}
    for node in graph.nodes:
        if not isinstance(node, Linear):
            continue
        weights, step, bias = node.weights, wiring.only_user(node), None
        if isinstance(step, Step) and step.kind == "add" and not node.biased:
            wiring.bypass(bias := step)
            if weights:
                shift = step.affine.shift.astype(node.value.dtype)
                weights = replace(weights, bias=shift, factors=(weights.factors[0], 1))
        if weights:
            layers[node] = Layer(weights, bias)
    return layers


def find_scale_shifts(graph: Graph, wiring: Wiring, repair: bool) -> dict[Node, ScaleShift]:
    """The BatchNorms and the runs of steps. Of a run, only the first step stays in the wiring."""
    found: dict[Node, ScaleShift] = {}
    for node in graph.nodes:
        if isinstance(node, BatchNorm):
            found[node] = norm = _batch_norm(node, repair)
            if not wiring.users[node] and norm.affine:
                norm.affine, norm.reason = None, "nothing reads its result"
        elif isinstance(node, Step) and wiring.users[node] and (run := _run(node, wiring)):
            found[node] = run
    return found


def _run(first: Step, wiring: Wiring) -> ScaleShift | None:
    steps, affine = [first], first.affine
    # Hard-swish and GELU end in a constant factor, by which other tools recognise them.
    is_factor = not affine.axes and not affine.shift.any()
    if len(affine.axes) > 1 or (is_factor and _is_product(first.inputs[0])):
        return None
    while isinstance(step := wiring.only_user(first), Step):
        if len(affine.axes | step.affine.axes) > 1:
            break
        steps.append(step)
        affine = affine.then(step.affine)
        wiring.bypass(step)
    return ScaleShift([*steps], affine, magnitude=np.maximum(np.abs(affine.scale), 1))


def _is_product(node: Node) -> bool:
    return node.kind == "multiply" and len(node.inputs) == 2


def _batch_norm(node: BatchNorm, repair: bool) -> ScaleShift:
    name, shape, channels = node.value.name, node.inputs[0].value.shape, None
    check_epsilon(name, node.epsilon)
    if shape is not None:
        if not -len(shape) <= node.axis < len(shape):
            raise Error(
                f"BatchNorm {name!r} is over axis {node.axis}, but its input has rank {len(shape)}"
            )
        channels = size if isinstance(size := shape[node.axis], int) else None
    if node.training:
        reason = "it is in training mode, so its statistics come from each batch"
        return ScaleShift([node], None, reason)
    if node.statistics is None:
        return ScaleShift([node], None, "its statistics are not constants")
    exact = node.statistics.widened()
    exact.check(name, channels)
    dead = tuple(np.flatnonzero(exact.dead).tolist())
    exact = exact.repaired() if repair else exact
    if shape is None:
        return ScaleShift([node], None, "the rank of its input is not known", exact, dead)
    sizes = along(node.axis % len(shape), len(shape))
    affine = exact.affine().map(lambda part: part.reshape(sizes))
    magnitude = np.hypot(exact.gamma, exact.beta).reshape(sizes)
    return ScaleShift([node], affine, "", exact, dead, magnitude)
