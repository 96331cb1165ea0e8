"""The functions of TVM's runtime that have no public interface in Python."""

from __future__ import annotations

import numpy as np
import tvm

from ..sizes import size_in_bytes


def load_library(path: str) -> tvm.runtime.Module:
    """Unlike `load_module`, this needs no suffix, and lets the library be unloaded again."""
    return tvm.get_global_func("ffi.Module.load_from_file.so")(path, "so")


def bytes_of(tensor: tvm.runtime.Tensor) -> np.ndarray:
    """With no copy, and whatever its dtype."""
    size = size_in_bytes(tensor.shape, tensor.dtype)
    return np.from_dlpack(tensor._create_view((size,), "uint8"))
