"""Calling a built module on TVM's virtual machine."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..arena import ALIGNMENT
from ..deploy.library import Manifest
from ..errors import Error
from ..kernels.specs import FLOATS

_WORTH_SHARING = 64 << 10
"""Bytes. Copying a smaller array costs no more than sharing it."""
_FLOATS = frozenset(map(tvm.DataType, FLOATS))


class Runner:
    def __init__(self, manifest: Manifest, module: tvm.runtime.Module) -> None:
        self.manifest, self.module = manifest, module
        self._local = threading.local()

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """`inputs` are contiguous and only read. No output shares memory with anything else.

        Each thread has its own virtual machine and input buffers, and keeps them between calls.
        """
        local = self._local
        if not hasattr(local, "main"):
            local.device, local.buffers = self.manifest.device(), {}
            local.main = relax.VirtualMachine(self.module, local.device)["main"]
        results = _flattened(local.main(*(self._tensor(i, x) for i, x in enumerate(inputs))))
        if all(isinstance(x, np.ndarray) for x in inputs):
            return [self._array(i, result) for i, result in enumerate(results)]
        outputs = [self._on_gpu(i, result) for i, result in enumerate(results)]
        local.device.sync()
        return outputs

    def _tensor(self, i: int, x: Any) -> tvm.runtime.Tensor:
        device = self._local.device
        if not isinstance(x, np.ndarray):
            if x.device != device:
                name = self.manifest.signature.inputs[i].name
                raise Error(f"input {name!r} is on {x.device}, and the model runs on {device}")
            return x
        is_simple = x.dtype.kind in "fiu" and not self.manifest.gpu
        is_shareable = is_simple and x.nbytes >= _WORTH_SHARING and x.flags.writeable
        if is_shareable and x.__array_interface__["data"][0] % ALIGNMENT == 0:
            return tvm.runtime.from_dlpack(x)
        if i not in (buffers := self._local.buffers):
            tensor = tvm.runtime.empty(x.shape, x.dtype.name, device)
            buffers[i] = tensor, np.from_dlpack(tensor) if is_simple else None
        tensor, view = buffers[i]
        if view is None or not view.flags.writeable:
            return tensor.copyfrom(x)
        view[...] = x
        return tensor

    def _on_gpu(self, i: int, result: Any) -> tvm.runtime.Tensor:
        if isinstance(result, tvm.runtime.ShapeTuple):
            return tvm.runtime.tensor(np.array(result, np.int64), self._local.device)
        return result if i in self.manifest.fresh_outputs else result.copyto(self._local.device)

    def _array(self, i: int, result: Any) -> np.ndarray:
        if isinstance(result, tvm.runtime.ShapeTuple):
            return np.array(result, np.int64)
        if result.dtype in _FLOATS and not self.manifest.gpu:
            view, is_fresh = np.from_dlpack(result), i in self.manifest.fresh_outputs
            is_shareable = is_fresh and view.nbytes >= _WORTH_SHARING and view.flags.writeable
            return view if is_shareable else view.copy()
        return result.numpy()


def _flattened(result: Any) -> Iterator[Any]:
    if isinstance(result, tvm.runtime.Tensor | tvm.runtime.ShapeTuple):
        yield result
    else:
        for part in result:
            yield from _flattened(part)
