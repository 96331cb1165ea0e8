"""How many threads a model may use."""

from __future__ import annotations

import math
import os
from numbers import Integral

from ..errors import Error
from .cgroups import cpu_quota

MOST_THREADS = 1024


def check_threads(threads: int | None) -> None:
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise Error(f"threads must be a whole number above 0, or None, not {threads!r}")


def thread_count(threads: int | None, cpus: set[int] | None = None) -> int:
    """More threads than cores would only slow each other. `cpus` defaults to the caller's."""
    cores = len(cpus or os.sched_getaffinity(0))
    return int(min(cores, cpu_quota(), threads or math.inf, MOST_THREADS))
