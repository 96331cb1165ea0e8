"""Making a bundle fit a budget of RAM.

Only Winograd's transformed weights can be given up. Raising the price of a byte gives them up in
the order of what they gain for their size. Last goes Winograd itself, and with it its scratch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tvm

from ...errors import Error
from ...fold.report import Report
from ...kernels.cpu.conv.winograd_plan import plan_for
from ...kernels.cpu.machine import Machine
from ...kernels.kernel import KernelCall
from ...kernels.specs import Conv, FusedLayers
from .memory import Memory
from .steps import Steps

_PRICES = [2 ** (n / 4) for n in range(-32, 80)]
"""In cycles for a byte. At the last, no layer's weights grow."""


@dataclass(frozen=True)
class Lowered:
    """A model for one set of input shapes."""

    steps: Steps
    calls: Sequence[KernelCall]
    report: Report
    module: tvm.IRModule | None
    """Kept only for a dump, since it has its own copy of the weights."""


@dataclass(frozen=True)
class Draft:
    """A model that is lowered for one description of the machine, before its code is generated."""

    shapes: Sequence[Lowered]
    memory: Memory


def _convs(calls: Sequence[KernelCall]) -> list[Conv]:
    specs = (call.spec for call in calls)
    firsts = (spec.first if isinstance(spec, FusedLayers) else spec for spec in specs)
    return [spec for spec in firsts if isinstance(spec, Conv)]


def within(budget: int | None, machine: Machine, lower: Callable[[Machine], Draft]) -> Draft:
    """The fastest draft, by the cost model, whose process needs no more than `budget` bytes."""
    draft = lower(machine)
    if budget is None or (least := draft.memory.peak_bytes) <= budget:
        return draft
    shapes = [_convs(shape.calls) for shape in draft.shapes]

    def growth(priced: Machine) -> int:
        """The shapes share their weights, so it is not their sum."""
        plans = ((plan_for(conv, priced) for conv in convs) for convs in shapes)
        return max(sum(plan.growth for plan in each if plan) for each in plans)

    # Lowering takes seconds, so only a price that promises to fit is tried, or the last.
    grown, prices = growth(machine), (p for p in _PRICES if p > machine.cycles_per_byte)
    for priced in (replace(machine, cycles_per_byte=price) for price in prices):
        left = growth(priced)
        if left < grown and (not left or draft.memory.peak_bytes - grown + left <= budget):
            draft, grown = lower(priced), left
            if (least := min(least, draft.memory.peak_bytes)) <= budget:
                return draft
    if any(plan_for(conv, machine) for convs in shapes for conv in convs):
        draft = lower(replace(machine, winograd=False))
        if (least := min(least, draft.memory.peak_bytes)) <= budget:
            return draft
    raise Error(
        f"the bundle does not fit in {budget / 1e6:g} MB of RAM: the least that would do is "
        f"--max-ram {math.ceil(least / 1e5) / 10:g}M, of which "
        f"{draft.memory.weights.stored_bytes / 1e6:.1f} MB is weights"
    )
