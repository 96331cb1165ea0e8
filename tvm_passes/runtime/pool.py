"""The one pool of threads of the process. `deploy/pool.ll` has what they run.

A call first waits its turn for a core, and runs on its caller's thread. Each of its parallel loops
then borrows workers for the cores that no other call is on, so threads never outnumber cores.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from ctypes import POINTER, Structure, byref, c_int32, c_int64, c_size_t, c_ulong, c_void_p
from typing import Any

from ..deploy import pool as code
from . import ffi
from .threads import MOST_THREADS, thread_count

_REPLACED = "ParallelLaunch", "AllocWorkspace", "FreeWorkspace"
_libc = ctypes.PyDLL(None)


class _Worker(Structure):
    _fields_ = (
        ("state", c_int32 * 2),
        ("number", c_int32),
        ("job", c_int32 * 7),
        ("semaphore", c_int64 * 11),
    )


class _State(Structure):
    _fields_ = (
        ("cores", c_int32),
        ("callers", c_int32),
        ("started", c_int32),
        ("key", c_int32),
        ("workers", POINTER(_Worker)),
    )


class _Block(Structure):
    _fields_ = (("next", c_void_p), ("previous", c_void_p), ("memory", c_void_p), ("size", c_int64))


class _Seat(Structure):
    _fields_ = (("head", _Block), ("deepest", c_void_p), ("threads", c_int32), ("_", c_int32 * 5))


class Seats:
    """The scratch memory of each thread of one call at a time. The kernels grow it as they need."""

    def __init__(self, count: int) -> None:
        self.all = (_Seat * count)()
        self.first, self._free = self.all[0], _libc.free

    def __del__(self) -> None:
        for seat in self.all:
            address = seat.head.next
            while address:
                block = _Block.from_address(address)
                self._free(c_void_p(block.memory))
                address, done = block.next, address
                self._free(c_void_p(done))


class Pool:
    def __init__(self, module: ffi.Object) -> None:
        # Workers, and every module that is loaded from now on, run this code until the very end.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._module = module
        state, call, self._work, *ours = (c_size_t * 6).from_address(module.function("addresses")())
        self._state = _State.from_address(state)
        self.call = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_int32, c_void_p)(call)
        """Takes the seats, a function, its arguments, their number, and a place for the result."""
        if error := _libc.pthread_key_create(byref(self._state, _State.key.offset), None):
            raise OSError(error, os.strerror(error))
        self._workers = self._state.workers = (_Worker * MOST_THREADS)()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        for name, address in zip(_REPLACED, ours, strict=True):
            ffi.provide(f"__TVMBackend{name}", address)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._running: set[int] = set()
        self._waiting: dict[int, Any] = {}
        self._threads: list[c_ulong] = []
        self._callers_cpus: set[int] = set()
        self._cpus: set[int] = set()
        self._callers_cores = self._state.callers = self._state.started = 0

    def enter(self, threads: int | None) -> int:
        """Wait for a core, first come first served, and say how many threads the call may use.

        `leave` must follow, even if this is interrupted.
        """
        thread, state, cpus = threading.get_ident(), self._state, os.sched_getaffinity(0)
        with self._lock:
            if cpus != self._callers_cpus:
                self._follow_affinity(cpus)
            count, turn = min(self._callers_cores, threads or MOST_THREADS), None
            if thread in self._running or (len(self._running) < state.cores and not self._waiting):
                self._running.add(thread)
                state.callers = len(self._running)
                if state.started < (wanted := min(state.cores - 1, state.callers * (count - 1))):
                    self._start_workers(wanted)
            else:
                (turn := threading.Lock()).acquire()
                self._waiting[thread] = turn
                self._admit()
        if turn:
            turn.acquire()
        return count

    def leave(self) -> None:
        with self._lock:
            self._running.discard(thread := threading.get_ident())
            self._waiting.pop(thread, None)
            self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._state.cores:
            self._running.add(thread := next(iter(self._waiting)))
            self._waiting.pop(thread).release()
        self._state.callers = len(self._running)

    def _follow_affinity(self, callers: set[int]) -> None:
        """A caller that is pinned gets few threads, but does not confine the others."""
        self._callers_cpus, self._callers_cores = callers, thread_count(None, callers)
        if (cpus := callers | os.sched_getaffinity(os.getpid())) != self._cpus:
            self._cpus, self._state.cores = cpus, thread_count(None, cpus)
            for thread in self._threads:
                self._confine(thread)

    def _confine(self, thread: c_ulong) -> None:
        size = (max(self._cpus) // 64 + 1) * 8
        mask = sum(1 << cpu for cpu in self._cpus).to_bytes(size, "little")
        _libc.pthread_setaffinity_np(thread, c_size_t(size), mask)

    def _start_workers(self, count: int) -> None:
        """If the system allows no more threads, loops are shared among those that there are."""
        for number in range(len(self._threads), count):
            self._workers[number] = _Worker(number=number)
            worker, thread = self._workers[number], c_ulong()
            _libc.sem_init(byref(worker, _Worker.semaphore.offset), 0, 0)
            if _libc.pthread_create(byref(thread), None, c_void_p(self._work), byref(worker)):
                return
            self._threads.append(thread)
            self._state.started = len(self._threads)
            self._confine(thread)
            _libc.pthread_setname_np(thread, b"tvm-passes")


_pool: list[Pool] = []
_starting = threading.Lock()


def the_pool(carried: Callable[[], ffi.Object] | None = None) -> Pool:
    """It must be there before a module of kernels is loaded. Its code is that which a library has
    `carried`, or else is compiled now. Call it `unforked`."""
    if _pool:
        return _pool[0]
    with _starting:
        if not _pool:
            ffi.function("ffi.ModuleGetFunction")  # Loads the runtime, which the pool calls.
            _pool.append(Pool(carried() if carried else ffi.Object.of(code.compiled())))
        return _pool[0]
