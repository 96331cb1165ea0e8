"""TVM's own pool of threads, which kernels use when they are called without a `Model`."""

import os

import tvm

from tvm_passes.runtime.threads import thread_count

SHARE_THESE_CPUS = -3
"""The only mode in which TVM pins no thread to one core, which would cripple the peers."""


def use_threads(threads):
    """The pool cannot grow, so call this with None before anything else."""
    cpus = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
    tvm.get_global_func("runtime.config_threadpool")(SHARE_THESE_CPUS, thread_count(threads), cpus)
