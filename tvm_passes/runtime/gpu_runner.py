"""Calling the code for one set of shapes on a GPU, on TVM's virtual machine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..deploy import gpu
from ..deploy.manifest import Entry
from ..errors import Error
from .memory import Workspace


class GpuModule:
    """Its shapes share a virtual machine, since each machine has its own copy of the weights."""

    def __init__(self, module: tvm.runtime.Module, arch: str) -> None:
        self._module, self.device = module, gpu.device(arch)

    def machine(self, workspace: Workspace) -> relax.VirtualMachine:
        if self not in workspace.bindings:
            workspace.bindings[self] = relax.VirtualMachine(self._module, self.device)
        return workspace.bindings[self]


class GpuRunner:
    def __init__(self, entry: Entry, module: GpuModule) -> None:
        self.entry, self._module, self._device = entry, module, module.device

    def watch(self, workspace: Workspace, instrument: Any) -> None:
        self._module.machine(workspace).set_instrument(instrument)

    def run(
        self, inputs: Sequence[Any], out: Sequence[np.ndarray | None], workspace: Workspace
    ) -> list[Any]:
        """New arrays, on the GPU if an input is. Their shapes are not known beforehand, so `out`
        has only None."""
        if self not in workspace.bindings:
            workspace.bindings[self] = self._module.machine(workspace)[self.entry.function], {}
        main, buffers = workspace.bindings[self]
        results = _flattened(main(*(self._tensor(i, x, buffers) for i, x in enumerate(inputs))))
        if all(isinstance(x, np.ndarray) for x in inputs):
            return [*map(_array, results)]
        outputs = [self._on_gpu(i, result) for i, result in enumerate(results)]
        self._device.sync()
        return outputs

    def _tensor(self, i: int, x: Any, buffers: dict[int, Any]) -> tvm.runtime.Tensor:
        if not isinstance(x, np.ndarray):
            if x.device != self._device:
                name = self.entry.signature.inputs[i].name
                raise Error(
                    f"input {name!r} is on {x.device}, and the model runs on {self._device}"
                )
            return x
        if i not in buffers:
            buffers[i] = tvm.runtime.empty(x.shape, x.dtype.name, self._device)
        return buffers[i].copyfrom(x)

    def _on_gpu(self, i: int, result: Any) -> tvm.runtime.Tensor:
        if isinstance(result, tvm.runtime.ShapeTuple):
            return tvm.runtime.tensor(np.array(result, np.int64), self._device)
        return result if i in self.entry.fresh_outputs else result.copyto(self._device)


def _array(result: Any) -> np.ndarray:
    is_shape = isinstance(result, tvm.runtime.ShapeTuple)
    return np.array(result, np.int64) if is_shape else result.numpy()


def _flattened(result: Any) -> Iterator[Any]:
    if isinstance(result, tvm.runtime.Tensor | tvm.runtime.ShapeTuple):
        yield result
    else:
        for part in result:
            yield from _flattened(part)
