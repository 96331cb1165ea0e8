"""TVM's thread pool, which belongs to the calling thread."""

from __future__ import annotations

import os
import threading
import warnings
from numbers import Integral

import tvm

from .errors import Error

_SHARE_THESE_CPUS = -3
"""The only mode in which TVM pins no thread to one core and leaves the caller's affinity alone."""

_applied = threading.local()


def check_threads(threads: int | None) -> None:
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise Error(f"threads must be a whole number above 0, or None, not {threads!r}")


def thread_count(threads: int | None) -> int:
    """Workers spin while they wait, so more of them than cores would only slow each other."""
    cores = len(os.sched_getaffinity(0))
    return cores if threads is None else min(int(threads), cores)


def use_threads(threads: int | None) -> None:
    """Size the calling thread's pool, unless it is as the last call left it."""
    cpus, count = os.sched_getaffinity(0), thread_count(threads)
    # Asking for the size first would create the pool, at a size that can never grow.
    last = getattr(_applied, "state", None)
    if last and last == (cpus, count, tvm.runtime.num_threads()):
        return
    configure = tvm.get_global_func("runtime.config_threadpool")
    configure(_SHARE_THESE_CPUS, count, [str(cpu) for cpu in sorted(cpus)])
    _applied.state = (cpus, count, size := tvm.runtime.num_threads())
    if size < count:
        warnings.warn(
            f"running on {size} threads, not {count}: TVM had already made this thread's pool, "
            "which cannot grow. Set TVM_NUM_THREADS, or run the model from a new thread",
            stacklevel=3,
        )
