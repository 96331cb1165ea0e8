"""The functions of TVM's runtime that have no Python interface."""

from __future__ import annotations

from collections.abc import Iterable

import tvm

_SHARE_THESE_CPUS = -3
"""The only mode in which TVM pins no thread to one core and leaves the caller's affinity alone."""

pool_size = tvm.get_global_func("runtime.NumThreads")
"""Of the calling thread's pool, which this creates if there is none."""


def resize_pool(count: int, cpus: Iterable[int]) -> None:
    configure = tvm.get_global_func("runtime.config_threadpool")
    configure(_SHARE_THESE_CPUS, count, [str(cpu) for cpu in sorted(cpus)])


def release_idle_memory() -> None:
    """TVM keeps each buffer that was freed for the next of the same size, which may never come."""
    tvm.get_global_func("vm.builtin.memory_manager.clear")()
