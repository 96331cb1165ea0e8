"""The memory that calls work in, and giving it back."""

from __future__ import annotations

import ctypes
import gc
import weakref
from typing import Any

import numpy as np

from ..arena import ALIGNMENT
from .pool import Seats


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def aligned_bytes(size: int) -> np.ndarray:
    """As the kernels need them, which numpy does not promise."""
    spare = np.empty(size + ALIGNMENT, np.uint8)
    start = -address_of(spare) % ALIGNMENT
    return spare[start : start + size]


class Workspace:
    """For one call at a time, of any of a model's shapes. It grows to what the largest needs."""

    def __init__(self) -> None:
        self.seats, self._arena = Seats(1), aligned_bytes(0)
        self.bindings = weakref.WeakKeyDictionary[object, Any]()
        """What each runner has set up in this arena."""

    def allow(self, threads: int) -> None:
        if len(self.seats.all) < threads:
            self.seats = Seats(threads)
        self.seats.first.threads = threads

    def arena(self, size: int) -> np.ndarray:
        if len(self._arena) < size:
            self.bindings.clear()
            self._arena = aligned_bytes(0)
            self._arena = aligned_bytes(size)
        return self._arena


class Workspaces(list[Workspace]):
    """Those of a model that are idle. It has as many as calls have ever run at once."""

    def take(self) -> Workspace:
        try:
            return self.pop()
        except IndexError:
            return Workspace()


def give_back(has_cycles: bool) -> None:
    """Return free memory to the system. glibc would keep it, and a build leaves several times the
    model's size. `has_cycles` is for a large model's graph, which only Python's collector frees."""
    if has_cycles:
        gc.collect()
    ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
