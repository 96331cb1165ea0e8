"""NVIDIA's driver, for what TVM's runtime does not offer: contexts, events and graphs.

A stream is its handle, and 0 is the default one. All but `gpus` and `current` need a current GPU.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

from ..errors import Error

_MULTIPROCESSORS, _MAJOR, _MINOR = 16, 75, 76
"""Attributes of a device. These and the next are from `cuda.h`."""
_NON_BLOCKING, _NO_TIMING = 1, 2
_RELAXED = 2
"""A stricter capture fails if Python's collector happens to free some memory meanwhile."""


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        _library().cuGetErrorName(status, byref(said := c_char_p()))
        raise Error(f"NVIDIA's driver failed in {name}: {(said.value or b'?').decode()} ({status})")


def _made(name: str, *args: Any, kind: Any = c_void_p) -> Any:
    """What a function leaves in its first argument."""
    _call(name, byref(result := kind()), *args)
    return result


class Properties(NamedTuple):
    capability: int
    """90 for sm_90."""
    multiprocessors: int


@cache
def gpus() -> tuple[Properties, ...]:
    """Those that this process may use, in CUDA's order."""
    try:
        _call("cuInit", 0)
    except (OSError, Error):
        return ()

    def properties(number: int) -> Properties:
        device = _made("cuDeviceGet", number, kind=c_int)
        major, minor, count = (
            _made("cuDeviceGetAttribute", key, device, kind=c_int).value
            for key in (_MAJOR, _MINOR, _MULTIPROCESSORS)
        )
        return Properties(10 * major + minor, count)

    return tuple(map(properties, range(_made("cuDeviceGetCount", kind=c_int).value)))


@cache
def _context(number: int) -> c_void_p:
    """The one that TVM and PyTorch use too."""
    return _made("cuDevicePrimaryCtxRetain", _made("cuDeviceGet", number, kind=c_int))


@contextmanager
def current(number: int) -> Iterator[None]:
    """Afterwards the thread has its own GPU again. TVM would leave it with this one."""
    _call("cuCtxPushCurrent_v2", _context(number))
    try:
        yield
    finally:
        _made("cuCtxPopCurrent_v2")


def synchronize(stream: int | None = None) -> None:
    """Wait for a stream, or for them all."""
    if stream is None:
        return _call("cuCtxSynchronize")
    _call("cuStreamSynchronize", c_void_p(stream))


def is_capturing(stream: int) -> bool:
    _call("cuStreamIsCapturing", c_void_p(stream), byref(status := c_int()))
    return bool(status.value)


def copy(to: int, source: int, size: int, stream: int) -> None:
    """Queue a copy between two addresses on the GPU."""
    if size:
        addresses = c_uint64(to), c_uint64(source)
        _call("cuMemcpyDtoDAsync_v2", *addresses, c_size_t(size), c_void_p(stream))


class Event:
    """A point in a stream's queue, for which other streams can wait."""

    def __init__(self) -> None:
        self._destroy, self._handle = _library().cuEventDestroy_v2, None
        self._handle = _made("cuEventCreate", _NO_TIMING)

    def __del__(self) -> None:
        if self._handle:
            self._destroy(self._handle)

    def record(self, stream: int) -> None:
        """It is now the end of what `stream` has been given. Earlier waits are unaffected."""
        _call("cuEventRecord", self._handle, c_void_p(stream))

    def precede(self, stream: int) -> None:
        """What `stream` is given from now on comes after it. The host does not wait."""
        _call("cuStreamWaitEvent", c_void_p(stream), self._handle, 0)


def order(first: int, second: int) -> None:
    """What `second` is given from now on comes after all that `first` has been given."""
    (event := Event()).record(first)
    event.precede(second)


class Graph:
    """The kernels that `queue` gives to a stream, recorded so that one launch runs them all."""

    def __init__(self, queue: Callable[[int], None]) -> None:
        self._destroy, self._handle = _library().cuGraphExecDestroy, None
        # The caller's stream may be the default one, which cannot be captured.
        stream, graph = _made("cuStreamCreate", _NON_BLOCKING), c_void_p()
        try:
            _call("cuStreamBeginCapture_v2", stream, _RELAXED)
            try:
                queue(stream.value)
            finally:
                _call("cuStreamEndCapture", stream, byref(graph))
            self._handle = _made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        finally:
            if graph:
                _call("cuGraphDestroy", graph)
            _call("cuStreamDestroy_v2", stream)

    def __del__(self) -> None:
        if self._handle:
            self._destroy(self._handle)

    def launch(self, stream: int) -> None:
        _call("cuGraphLaunch", self._handle, c_void_p(stream))
