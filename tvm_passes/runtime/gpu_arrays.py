"""Arrays on a GPU, as they pass between the caller's streams and a model."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi

from .._tvm.runtime import is_shared, view_of
from ..arena import ALIGNMENT
from ..deploy import driver
from ..installed import imported
from ..sizes import size_in_bytes
from . import ffi

_UNORDERED, _DEFAULT = -1, 1
"""DLPack's numbers: for no ordering at all, and for the stream that CUDA calls 0."""
_BUFFERS_KEPT = 8
"""For each output. One that is pushed out is freed once the caller drops it."""


class DeviceArray:
    """An input, which is ready for any work that `stream` is given from now on."""

    def __init__(self, value: Any) -> None:
        self.number = int(value.__dlpack_device__()[1])
        self.is_callers_stream = True
        """Whether the caller's later work, which may overwrite it, is on that stream too."""
        if (torch := imported("torch")) and isinstance(value, torch.Tensor):
            with torch.cuda.device(self.number):
                self.stream = int(torch.cuda.current_stream().cuda_stream)
                capsule = value.__dlpack__(stream=_UNORDERED)
        else:
            self.is_callers_stream = isinstance(value, tvm.runtime.Tensor)
            self.stream = tvm_ffi.get_raw_stream(value.device) if self.is_callers_stream else 0
            with driver.current(self.number):
                capsule = value.__dlpack__(stream=self.stream or _DEFAULT)
        self.tensor = tensor = tvm_ffi.from_dlpack(capsule)
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device


def is_aligned(tensor: tvm.runtime.Tensor) -> bool:
    """As a kernel needs it, which ignores the offset from the tensor's pointer."""
    layout = ffi.layout(ffi.Object.of(tensor))
    return not layout.offset and (layout.data or 0) % ALIGNMENT == 0


@dataclass(eq=False)
class _Buffer:
    memory: tvm.runtime.Tensor
    readers: set[int] = field(default_factory=set)
    """The streams that DLPack has handed its latest result to."""


class Result:
    """A TVM tensor that may not be computed yet. The caller's stream and the default one wait for
    it, and so does any other that takes it through DLPack.

    TVM's own tensor ignores that stream, and cannot be subclassed. So this stands in for one.
    """

    def __init__(self, tensor: tvm.runtime.Tensor, writer: int, readers: set[int]) -> None:
        self._tensor, self._writer, self._readers = tensor, writer, readers

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> object:
        self._readers.add(reader := 0 if stream is None or stream == _DEFAULT else stream)
        if reader not in (_UNORDERED, 0, self._writer):
            with driver.current(self._tensor.device.index):
                driver.order(0, reader)
        return self._tensor.__dlpack__(**options)

    def __tvm_ffi_object__(self) -> tvm.runtime.Tensor:
        return self._tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._tensor)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tensor"), name)

    def __setitem__(self, where: slice, value: Any) -> None:
        self._tensor[where] = value

    def __repr__(self) -> str:
        return repr(self._tensor)


class Results:
    """The memory of one output, which is used again once the caller has dropped it."""

    def __init__(self, device: tvm.runtime.Device) -> None:
        self._device, self._buffers = device, deque[_Buffer](maxlen=_BUFFERS_KEPT)

    def new(self, dtype: str, shape: tuple[int, ...], stream: int) -> Result:
        """`stream` may write it from now on. The default stream must then be made to wait."""
        buffer = self._free(size_in_bytes(shape, dtype), stream)
        buffer.readers = set()
        return Result(view_of(buffer.memory, dtype, shape), stream, buffer.readers)

    def _free(self, size: int, stream: int) -> _Buffer:
        for buffer in self._buffers:
            if buffer.memory.shape[0] >= size and not is_shared(buffer.memory):
                # One that never left TVM was read on the default stream, if at all.
                if (others := (buffer.readers or {0}) - {stream}) == {0}:
                    driver.order(0, stream)
                elif others:
                    driver.synchronize()  # Their handles may no longer be valid.
                return buffer
        self._buffers.append(_Buffer(tvm.runtime.empty([max(size, 1)], "uint8", self._device)))
        return self._buffers[-1]
