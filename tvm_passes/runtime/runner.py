"""Calling the code for one set of shapes on a CPU, on TVM's virtual machine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ctypes import addressof
from functools import lru_cache, partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import numpy as np

from ..arena import ALIGNMENT, aligned
from ..deploy.manifest import Direct, Entry, Type
from ..deploy.weights import Weight
from ..signature import numpy_dtype
from ..sizes import size_in_bytes
from . import ffi
from .memory import Workspace, address_of, aligned_bytes
from .pool import Pool

_WORTH_SHARING = 64 << 10
"""Bytes. Copying a smaller array costs no more than sharing it."""
_NAIVE, _POOLED = 1, 2
"""TVM's allocators. The second keeps each buffer for the next of the same size."""


def new_output(kind: Type) -> np.ndarray:
    return _maker(kind)()


@lru_cache(maxsize=1024)
def _maker(kind: Type) -> Callable[[], np.ndarray]:
    shape, dtype = kind[1], numpy_dtype(kind[0])
    if (size := size_in_bytes(shape, kind[0])) < _WORTH_SHARING:
        return partial(np.empty, shape, dtype)
    return lambda: aligned_bytes(size).view(dtype).reshape(shape)


class _Port:
    """An input or an output. The kernels use the caller's array if they can, and else `staged`."""

    def __init__(self, memory: np.ndarray, kind: Type, as_bytes: bool) -> None:
        self.staged = memory.view(numpy_dtype(kind[0])).reshape(kind[1])
        self._home, self._is_large = address_of(memory), len(memory) >= _WORTH_SHARING
        self.tensor = ffi.tensor(self._home, *(("uint8", memory.shape) if as_bytes else kind))
        self._layout = ffi.layout(self.tensor)

    def takes(self, array: np.ndarray) -> bool:
        """Points the tensor at `array` and says so, or else at `staged`."""
        if not self._is_large:
            return False
        fits = array.shape == self.staged.shape and array.flags.c_contiguous
        is_taken = fits and (address := address_of(array)) % ALIGNMENT == 0
        self._layout.data = address if is_taken else self._home
        return is_taken


class _Binding:
    """A virtual machine and its arguments, in one workspace."""

    def __init__(self, runner: CpuRunner, workspace: Workspace) -> None:
        direct, ports = runner.direct, runner.entry.signature.inputs
        inputs = [(port.dtype, port.guess()) for port in ports]
        kinds = [*inputs, *filter(None, (direct.outputs[i] for i in direct.given))]
        sizes = [*(size_in_bytes(shape, dtype) for dtype, shape in kinds), *direct.storages]
        *starts, end = accumulate(map(aligned, sizes), initial=0)
        arena = workspace.arena(end)
        places = [arena[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        ours = [_Port(places[i], kind, i >= len(inputs)) for i, kind in enumerate(kinds)]
        self.inputs = ours[: len(inputs)]
        self.outputs = dict(zip(direct.given, ours[len(inputs) :], strict=True))
        storages = (ffi.tensor(address_of(x), "uint8", x.shape) for x in places[len(kinds) :])
        self._tensors = [*(port.tensor for port in ours), *storages, *runner.weight_tensors]
        self._args, self.result = ffi.values(self._tensors), ffi.Value()
        self.machine = runner.machine()
        self._function = self.machine.function(direct.function)
        places_of_call = addressof(self._args), len(self._args), addressof(self.result)
        self.call = self._function.address, *places_of_call


class CpuRunner:
    def __init__(
        self, entry: Entry, module: ffi.Object, weights: Mapping[str, Weight], pool: Pool
    ) -> None:
        self.entry, self._module, self._pool = entry, module, pool
        unknown = (None,) * len(entry.signature.outputs)
        self.direct = entry.direct or Direct(entry.function, unknown, (), (), (), True)
        self._weights = [weights[digest] for digest in self.direct.weights]
        self._files = {weight.file for weight in self._weights if weight.file}
        self.weight_tensors = [ffi.tensor(address_of(w.content), *w.kind) for w in self._weights]
        # This emits any machine code that is still to come, and finds the functions that it calls.
        with suppress(RuntimeError):
            self.machine()
            return
        import_module("tvm")  # It registers some of them, such as that for `Unique`.
        self.machine()

    def machine(self) -> ffi.Object:
        machine: ffi.Object = self._module.function("vm_load_executable")()
        allocator = _POOLED if self.direct.is_pooled else _NAIVE
        machine.function("vm_initialization")(ffi.CPU, 0, allocator)
        return machine

    def _binding(self, workspace: Workspace) -> _Binding:
        if (binding := workspace.bindings.get(self)) is None:
            binding = workspace.bindings[self] = _Binding(self, workspace)
        return binding

    def watch(self, workspace: Workspace, instrument: object) -> None:
        """Call a function of TVM's around each of the virtual machine's calls in `workspace`."""
        self._binding(workspace).machine.function("set_instrument")(ffi.Object.of(instrument))

    def run(
        self, inputs: Sequence[np.ndarray], out: Sequence[Any], workspace: Workspace
    ) -> list[np.ndarray]:
        """The outputs: those of `out`, which overlap nothing, or new ones where it has None.

        The inputs are contiguous and only read. They and `out` may lack some rows at the end.
        """
        for file in self._files:
            file.check_unchanged()
        binding, outputs = self._binding(workspace), list(out)
        for port, x in zip(binding.inputs, inputs, strict=True):
            if x.shape != port.staged.shape:
                port.takes(x)
                # Real rows, since others could hold an index that is out of range.
                port.staged[: len(x)], port.staged[len(x) :] = x, x[-1:]
            elif not port.takes(x):
                port.staged[...] = x
        staged = []
        for i, port in binding.outputs.items():
            if (y := outputs[i]) is None:
                y = outputs[i] = new_output(self.direct.outputs[i])  # type: ignore[arg-type]
            if not port.takes(y):
                staged.append((y, port.staged))
        ffi.check(self._pool.call(addressof(workspace.seats.all), *binding.call))
        result = ffi.taken(binding.result)
        for y, values in staged:
            _fill(y, values)
        if len(binding.outputs) < len(outputs):
            return [
                outputs[i]
                if i in binding.outputs
                else _copied(ffi.viewed(leaf), outputs[i : i + 1])
                for i, leaf in enumerate(ffi.leaves(result))
            ]
        return outputs


def _fill(y: np.ndarray, values: np.ndarray) -> None:
    y[...] = values if y.shape == values.shape else values[: len(y)]


def _copied(values: np.ndarray, out: Sequence[np.ndarray | None]) -> np.ndarray:
    """A sequence among the outputs gives more of them than there are names."""
    if not out or out[0] is None:
        return values.copy()
    _fill(out[0], values)
    return out[0]
