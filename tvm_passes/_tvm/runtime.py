"""The functions of TVM's runtime that have no public interface in Python."""

from __future__ import annotations

import ctypes

import numpy as np
import tvm

from ..sizes import itemsize, size_in_bytes


def load_library(path: str) -> tvm.runtime.Module:
    """Unlike `load_module`, this needs no suffix, and lets the library be unloaded again."""
    return tvm.get_global_func("ffi.Module.load_from_file.so")(path, "so")


def bytes_of(tensor: tvm.runtime.Tensor) -> np.ndarray:
    """With no copy, and whatever its dtype."""
    return np.from_dlpack(view_of(tensor, "uint8"))


def view_of(
    tensor: tvm.runtime.Tensor, dtype: str, shape: tuple[int, ...] | None = None
) -> tvm.runtime.Tensor:
    """From its first byte on. By default, a vector of all of it. The view keeps `tensor` alive."""
    if shape is None:
        shape = (size_in_bytes(tensor.shape, tensor.dtype) // itemsize(dtype),)
    return tensor._create_view(shape, dtype)


def is_shared(tensor: tvm.runtime.Tensor) -> bool:
    """Whether anything else refers to it, such as a view. An object begins with that count."""
    return ctypes.c_uint64.from_address(tensor.__chandle__()).value % (1 << 32) > 1
