"""Targets with the options that are off by default, and arrays as PyTorch would pass them."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tvm

import tvm_passes
from tvm_passes.deploy import driver
from tvm_passes.runtime import ffi


def target_with(**keys):
    lines = (
        'format = 1\ngpu = "native"\ncpu = "native"\n',
        *(f"{k} = {v}\n" for k, v in keys.items()),
    )
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "gpu.toml")).write_text("".join(lines).lower())
        return tvm_passes.target(path)


class Producer:
    """A view of a contiguous numpy array, as the same view of a copy on a GPU."""

    def __init__(self, view, number=0):
        base = view if view.base is None else view.base
        with driver.current(number):
            self.memory = tvm.runtime.tensor(base.ravel(), tvm.cuda(number))
        self._view = self.memory._create_view([0] * view.ndim)
        layout = ffi.layout(ffi.Object.of(self._view))
        layout.data += view.ctypes.data - base.ctypes.data
        for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            layout.shape[axis], layout.strides[axis] = size, stride // view.itemsize

    def __dlpack_device__(self):
        return self._view.__dlpack_device__()

    def __dlpack__(self, stream):
        if stream != -1:
            driver.order(TORCH.stream, 0 if stream == 1 else stream)
        return self._view.__dlpack__()

    def overwrite(self, other):
        """On the current stream."""
        size = np.dtype(self.memory.dtype).itemsize * self.memory.numel()
        driver.copy(self.memory.data_ptr(), other.memory.data_ptr(), size, TORCH.stream)


class TorchTensor(Producer):
    pass


TORCH = SimpleNamespace(Tensor=TorchTensor, stream=0)
"""What a call uses of the module, and the current stream."""
TORCH.cuda = SimpleNamespace(
    device=lambda _: nullcontext(), current_stream=lambda: SimpleNamespace(cuda_stream=TORCH.stream)
)


def queue_read(result, stream, copy):
    """Takes it as `torch.from_dlpack` does, and queues a `copy`. Returns what waits for that."""
    taken = tvm.runtime.from_dlpack(result.__dlpack__(stream=stream or 1))
    driver.copy(copy.data_ptr(), taken.data_ptr(), 4 * copy.numel(), stream)

    def wait():
        driver.synchronize(stream)
        return copy.numpy()

    return wait
