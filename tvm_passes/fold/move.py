"""One attempt to move one scale and shift until weights, or other ones, have absorbed all of it."""

import heapq
from dataclasses import replace

import numpy as np

from .affine import Affine, Declined
from .graph import BatchNorm, Linear, Node, Norm, Sum
from .rounding import epsilon
from .rules import RULES, check_no_shift, check_not_broadcast
from .scale_shifts import Layer, ScaleShift
from .wiring import Wiring

_MOST_VISITS = 1000
"""Operators that one scale and shift may visit, which keeps the planner's time linear."""


class Move:
    """The graph is not changed before `finish`, which changes all or nothing."""

    def __init__(
        self,
        moved: ScaleShift,
        wiring: Wiring,
        layers: dict[Node, Layer],
        scale_shifts: dict[Node, ScaleShift],
    ) -> None:
        assert moved.affine
        self.moved, self.affine = moved, moved.affine
        self.wiring, self.layers, self.scale_shifts = wiring, layers, scale_shifts
        self.before: dict[Node, Affine] = {}
        """The scale and shift that each node is to apply to its input."""
        self.after: dict[Node, Affine] = {}
        self.visits = 0

    def back(self) -> None:
        self._back(self.wiring.inputs[self.moved.node][0], self.affine)

    def _back(self, start: Node, affine: Affine) -> None:
        """Make `start` come out as `affine(start)`."""
        work = [(start, affine)]
        while work:
            node, affine = work.pop()
            absorbs = self._absorbs(node)
            if len(self.wiring.users[node]) > 1:
                raise Declined(f"{node} has another user, which would see the change")
            if absorbs:
                self.after[node] = affine
            else:
                parts = RULES[type(node)].back(node, affine)
                work += list(zip(self.wiring.inputs[node], parts, strict=True))[::-1]

    def forward(self) -> None:
        """Visits users in graph order, so that each is reached after all of its inputs."""
        wiring = self.wiring
        owed: dict[Node, Affine] = {}
        """The scale and shift that each value now lacks."""
        queue: list[tuple[int, Node]] = []
        seen: set[Node] = set()

        def owe(node: Node, affine: Affine) -> None:
            owed[node] = affine
            for user in wiring.users[node]:
                if user is None:
                    subject = "its result" if node is self.moved.node else node
                    raise Declined(f"{subject} is an output")
                if user not in seen:
                    seen.add(user)
                    heapq.heappush(queue, (wiring.position[user], user))

        owe(self.moved.node, self.affine)
        while queue:
            node = heapq.heappop(queue)[1]
            absorbs, arriving = self._absorbs(node), [owed.get(x) for x in wiring.inputs[node]]
            pending = next(filter(None, arriving))
            if absorbs:
                self._check_takes_input(node, pending)
                self.before[node] = pending
                continue
            other = Affine.identity(len(pending.shape))
            if isinstance(node, Sum) and None in arriving and (pending.scale != 1).any():
                other = self._factor_out(node, wiring.inputs[node][arriving.index(None)], pending)
            owe(node, RULES[type(node)].forward(node, *(affine or other for affine in arriving)))

    def _factor_out(self, node: Sum, operand: Node, affine: Affine) -> Affine:
        """`(s * a + t) + b = s * (a + b / s) + t`, if what makes `b` can absorb `1 / s`."""
        check_not_broadcast(node, operand, affine)
        if np.abs(affine.scale).min() < epsilon(np.dtype(node.value.dtype)) ** 0.5:
            raise Declined(f"its scale is too small to divide the other input of {node} by")
        self._back(operand, Affine.scaling(1 / affine.scale))
        return Affine.scaling(affine.scale)

    def _absorbs(self, node: Node) -> bool:
        """False if `node` lets a scale and shift through. Declines if `node` blocks it."""
        self.visits += 1
        if self.visits > _MOST_VISITS:
            raise Declined(f"it would have to pass more than {_MOST_VISITS} operators")
        layer, scale_shift = self.layers.get(node), self.scale_shifts.get(node)
        if layer or (scale_shift and scale_shift.affine):
            # Handing a norm's scale and shift to another norm, or to a multiply, saves nothing.
            if isinstance(self.moved.node, Norm) and (not layer or layer.original.is_norm):
                raise Declined(f"{node} cannot absorb it")
            return True
        if type(node) in RULES:
            return False
        if isinstance(node, Linear) and not (isinstance(node, Norm) and node.affine):
            why = "quantized" if node.quantized else "not constants"
            raise Declined(f"the weights of {node} are {why}")
        raise Declined(f"{node} {node.obstacle}")

    def _check_takes_input(self, node: Node, affine: Affine) -> None:
        if not isinstance(node, Linear):
            return
        weights = self.layers[node].original
        if weights.is_norm:
            raise Declined(f"{node} cannot absorb it")
        if node.padded:
            check_no_shift(node, affine)
        self.moved.check_cancellation(weights.kernel.dtype, node)

    def finish(self, lower: bool) -> None:
        """Apply the move to the nodes that absorb it, if their dtypes can hold the result."""
        targets = sorted({*self.before, *self.after}, key=self.wiring.position.__getitem__)
        layers, affines = {}, {}
        for node in targets:
            before, after = self.before.get(node), self.after.get(node)
            if layer := self.layers.get(node):
                before, after = _chain(before, layer.before), _chain(layer.after, after)
                weights = layer.original.between(before, after, node.value.dtype, str(node))
                layers[node] = replace(layer, before=before, after=after, weights=weights)
            else:
                affines[node] = self.scale_shifts[node].between(before, after)
                if isinstance(node, BatchNorm) and not lower:
                    self.scale_shifts[node].stored(affines[node])
        self.layers.update(layers)
        for node, affine in affines.items():
            target = self.scale_shifts[node]
            target.affine, target.absorbed = affine, True
            if after := self.after.get(node):
                target.magnitude = np.hypot(after.scale * target.magnitude, after.shift)
        self.moved.into, self.moved.went_forward = targets, bool(self.before)
        if not isinstance(self.moved.node, Norm):
            self.wiring.bypass(self.moved.node)


def _chain(first: Affine | None, second: Affine | None) -> Affine | None:
    return first.then(second) if first and second else first or second
