"""TVM's runtime, through the C interface in `tvm/ffi/c_api.h`.

TVM's Python package loads the compiler, and PyTorch if that is installed. Running a model on a CPU
needs neither. The libraries are the same ones, so the package can be imported before or after.
"""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Iterator, Sequence
from ctypes import POINTER, Structure, byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from .. import installed
from ..signature import numpy_dtype

CPU = 1
_NONE, _INT, _BOOL, _TEXT = 0, 1, 2, 8
_FIRST_OBJECT, _SHAPE, _TENSOR = 64, 69, 70
_HEADER_BYTES = 24
"""Of an object. Its fields follow."""
_DTYPES = (
    *("float32", "float16", "float64", "bool", "bfloat16"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
)
_view = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
"""An array of ctypes would do, but its type, one for each size, would stay in a cache."""
_READ_ONLY = 0x100


class Value(Structure):
    """`TVMFFIAny`"""

    _fields_ = (("kind", c_int32), ("unused", c_int32), ("content", c_int64))


class _Bytes(Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))


class Layout(Structure):
    """`DLTensor`"""

    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("offset", ctypes.c_uint64),
    )


@cache
def _runtime() -> ctypes.PyDLL:
    """For short calls, which keep the GIL."""
    parts = ("tvm_ffi", "libtvm_ffi.so"), ("tvm", "libtvm_runtime.so")
    paths = [installed.folder(package) / "lib" / name for package, name in parts]
    if all(path.exists() for path in paths) and not os.environ.get("TVM_LIBRARY_PATH"):
        for path in paths:
            ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    else:
        import_module("tvm")  # It is not from a wheel, and knows where its libraries are.
    return ctypes.PyDLL(None)


@cache
def _long_call() -> Any:
    return _runtime() and ctypes.CDLL(None).TVMFFIFunctionCall


class Object:
    """One reference to an object of TVM's. A function can be called."""

    def __init__(self, address: int) -> None:
        self.address, self.kind = address, c_int32.from_address(address + 8).value
        self._pointer, self._release = c_void_p(address), _runtime().TVMFFIObjectDecRef

    def __del__(self) -> None:
        self._release(self._pointer)

    @staticmethod
    def of(wrapped: Any) -> Object:
        """From an object of TVM's Python package."""
        _runtime().TVMFFIObjectIncRef(c_void_p(address := wrapped.__chandle__()))
        return Object(address)

    def __call__(self, *args: Any) -> Any:
        texts = [c_char_p(os.fsencode(x)) if isinstance(x, str) else x for x in args]
        result = Value()
        check(_long_call()(self._pointer, values(texts), len(args), byref(result)))
        return taken(result)

    def function(self, name: str) -> Object:
        """Of a module."""
        if found := function("ffi.ModuleGetFunction")(self, name, False):
            return found
        raise LookupError(f"it has no function {name}")


def values(args: Sequence[Object | c_char_p | int]) -> ctypes.Array[Value]:
    """As a call takes them. They are borrowed."""

    def value(x: Object | c_char_p | int) -> Value:
        if isinstance(x, Object):
            return Value(x.kind, 0, x.address)
        if isinstance(x, c_char_p):
            return Value(_TEXT, 0, ctypes.cast(x, c_void_p).value)
        return Value(_BOOL if isinstance(x, bool) else _INT, 0, x)

    return (Value * len(args))(*map(value, args))


def taken(result: Value) -> Any:
    """What a call returned, which leaves `result` ready for the next."""
    kind, content = result.kind, result.content
    result.kind = result.content = _NONE
    if kind >= _FIRST_OBJECT:
        return Object(content)
    return None if kind == _NONE else content


def check(status: int) -> None:
    """Raise the error that a call which failed has left for this thread."""
    if not status:
        return
    _runtime().TVMFFIErrorMoveFromRaised(byref(address := c_void_p()))
    if not address.value:
        raise RuntimeError("a kernel failed")
    error = Object(address.value)
    fields = (_Bytes * 2).from_address(error.address + _HEADER_BYTES)
    kind, message = (ctypes.string_at(f.data, f.size).decode(errors="replace") for f in fields)
    if kind == "KeyboardInterrupt":  # In an operator that TVM computes in Python.
        raise KeyboardInterrupt
    # TVM's allocators throw `std::bad_alloc`.
    raise MemoryError if kind == "MemoryError" or "bad_alloc" in message else RuntimeError(message)


def _bytes(text: bytes) -> Any:
    """Valid while `text` is."""
    return byref(_Bytes(ctypes.cast(c_char_p(text), c_void_p), len(text)))


@cache
def function(name: str) -> Object:
    text, address = name.encode(), c_void_p()
    check(_runtime().TVMFFIFunctionGetGlobal(_bytes(text), byref(address)))
    if not address.value:
        raise LookupError(f"TVM has no function {name}")
    return Object(address.value)


def empty_pools() -> None:
    """Of buffers that TVM keeps for the next of the same size, which may never come."""
    function("vm.builtin.memory_manager.clear")()


def provide(symbol: str, address: int) -> None:
    """Set a function pointer of that name in each module that is loaded from now on."""
    check(_runtime().TVMFFIEnvModRegisterContextSymbol(symbol.encode(), c_void_p(address)))


@cache
def _dtype(name: str) -> int:
    text, code = name.encode(), ctypes.c_uint32()
    check(_runtime().TVMFFIDataTypeFromString(_bytes(text), byref(code)))
    return code.value


@cache
def _dtype_name(code: int) -> str:
    for name in _DTYPES:
        if _dtype(name) == code:
            return name
    raise TypeError("an output has a type that numpy lacks")


def _layout(data: int, dtype: str, shape: Sequence[int]) -> Layout:
    numbers = c_int64 * max(len(shape), 1)
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Layout(data, (CPU, 0), len(shape), _dtype(dtype), numbers(*shape), numbers(*strides))


@cache
def _no_owner() -> Object:
    """TVM makes a tensor with its own copy of the shape only as a view of another."""
    # A `DLManagedTensor` with no deleter, which is never freed.
    libc = ctypes.CDLL(None)
    libc.calloc.restype = c_void_p
    managed = libc.calloc(c_size_t(1), c_size_t(ctypes.sizeof(Layout) + 16))
    layout = Layout.from_address(managed)
    layout.device, layout.dtype = (CPU, 0), _dtype("uint8")
    check(_runtime().TVMFFITensorFromDLPack(c_void_p(managed), 0, 0, byref(made := c_void_p())))
    return Object(made.value or 0)


def tensor(data: int, dtype: str, shape: Sequence[int]) -> Object:
    """Over memory that the caller keeps. It can be moved, by way of its `layout`."""
    like, source, made = _layout(data, dtype, shape), c_void_p(_no_owner().address), c_void_p()
    check(_runtime().TVMFFITensorCreateUnsafeView(source, byref(like), byref(made)))
    return Object(made.value or 0)


def layout(tensor: Object) -> Layout:
    return Layout.from_address(tensor.address + _HEADER_BYTES)


def leaves(result: Object) -> Iterator[Object]:
    """The tensors and shapes in what a function of Relax returned."""
    if not isinstance(result, Object):
        raise TypeError("an output is not a tensor")
    if result.kind in (_TENSOR, _SHAPE):
        yield result
    else:
        for i in range(function("ffi.ArraySize")(result)):
            yield from leaves(function("ffi.ArrayGetItem")(result, i))


def viewed(leaf: Object) -> np.ndarray:
    """Valid only while `leaf` is kept."""
    if leaf.kind == _SHAPE:
        sizes = _Bytes.from_address(leaf.address + _HEADER_BYTES)
        data, dtype, shape = sizes.data or 0, np.dtype(np.int64), [sizes.size]
    else:
        t = layout(leaf)
        data, shape = (t.data or 0) + t.offset, t.shape[: t.rank]
        dtype = numpy_dtype(_dtype_name(t.dtype))
    size = math.prod(shape) * dtype.itemsize
    return np.frombuffer(_view(data, size, _READ_ONLY) if size else b"", dtype).reshape(shape)
