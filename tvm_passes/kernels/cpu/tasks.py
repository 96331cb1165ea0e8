"""When the CPU's kernels share work among threads."""

from ...sizes import ceil_div
from .machine import Machine

PARALLEL_WORK = 1 << 12
"""Vector operations below which waking a second thread costs more than it saves."""
MIN_LANES = 4
"""The narrowest vector that is worth using."""
TASK_ROW = 1024
"""Longer rows are cut up, so that one long signal is shared among threads too."""


def keeps_cores_busy(tasks: int, machine: Machine) -> bool:
    """Whether equal tasks, dealt out evenly, leave the cores little time idle."""
    return tasks / (ceil_div(tasks, machine.cores) * machine.cores) > 0.85
