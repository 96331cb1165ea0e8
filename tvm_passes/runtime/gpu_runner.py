"""Calling the code for one set of shapes on a GPU.

An entry that is `direct` only launches kernels. It is queued on the caller's stream, in memory that
is kept for that stream, and nothing waits for it. Any other has steps for the host, such as a check
or a size that depends on the data. TVM takes those on the default stream, so all of it runs there.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from .._tvm.runtime import view_of
from ..deploy import driver, gpu
from ..deploy.manifest import Entry, Manifest
from ..errors import Error
from ..sizes import itemsize, size_in_bytes
from .gpu_arrays import DeviceArray, Results, is_aligned
from .memory import Workspace

_STREAMS_KEPT = 4
"""For each GPU and set of shapes, those with an arena of their own. More take turns."""


class _Machine:
    """TVM's virtual machine, with the weights, on one GPU. One thread at a time queues work."""

    def __init__(self, module: tvm.runtime.Module, manifest: Manifest, number: int) -> None:
        gpu.check(manifest.gpu, number)
        self.device, self.lock = tvm.cuda(number), threading.Lock()
        allocator = "naive" if all(entry.direct for entry in manifest.entries) else "pooled"
        with driver.current(number):
            self.machine = relax.VirtualMachine(module, self.device, allocator)
            driver.synchronize(0)  # The weights are copied on that stream, and read on any.
        self.arenas: dict[str, list[_Arena]] = defaultdict(list)
        """By the entry's function. The one that was used last is last."""


class GpuModule:
    """Its shapes share a virtual machine, since each machine has its own copy of the weights."""

    def __init__(self, module: tvm.runtime.Module, manifest: Manifest) -> None:
        self.module, self.manifest, self.first = module, manifest, gpu.first(manifest.gpu)
        self._machines: dict[int, _Machine] = {}
        self._lock = threading.Lock()

    def machine(self, number: int) -> _Machine:
        with self._lock:
            if number not in self._machines:
                self._machines[number] = _Machine(self.module, self.manifest, number)
            return self._machines[number]


class _Arena:
    """The memory in which one stream's calls of an entry work, one after the other."""

    def __init__(self, entry: Entry, module: GpuModule, machine: _Machine, stream: int) -> None:
        self.stream, self.done = stream, driver.Event()
        self._entry, self._module, self._device = entry, module.module, machine.device
        direct = entry.direct
        self._function = machine.machine[direct.function if direct else entry.function]
        self._storages = [*map(self._bytes, direct.storages if direct else ())]
        kinds = {i: direct.outputs[i] for i in direct.given} if direct else {}
        self._given = {i: kind for i, kind in kinds.items() if kind}
        self._staged: dict[int, tvm.runtime.Tensor] = {}
        self._gathers: dict[int, Any] = {}
        self._results = defaultdict[int, Results](partial(Results, self._device))
        self._graph: tuple[driver.Graph, list[Any]] | None = None
        """With the outputs that it writes."""

    def _bytes(self, size: int) -> tvm.runtime.Tensor:
        return tvm.runtime.empty([size], "uint8", self._device)

    def run(self, inputs: Sequence[Any], as_graph: bool) -> list[Any]:
        with tvm_ffi.use_raw_stream(self._device, self.stream):
            tensors = [self._input(i, x, as_graph) for i, x in enumerate(inputs)]
            if as_graph:
                return [self._copied(i, y) for i, y in enumerate(self._replay(tensors))]
            own = {i: self._new(i, *kind) for i, kind in self._given.items()}
            memory = [view_of(y, "uint8") for y in own.values()]
            outputs = _flattened(self._function(*tensors, *memory, *self._storages))
            return [own[i] if i in own else self._copied(i, y) for i, y in enumerate(outputs)]

    def _replay(self, tensors: Sequence[tvm.runtime.Tensor]) -> list[Any]:
        """A graph has fixed addresses, so the inputs are copied in and the outputs out."""
        if self._graph:
            self._graph[0].launch(self.stream)
            return self._graph[1]
        memory = [self._bytes(size_in_bytes(shape, t)) for t, shape in self._given.values()]
        call = partial(self._function, *tensors, *memory, *self._storages)

        def queue(stream: int) -> None:
            with tvm_ffi.use_raw_stream(self._device, stream):
                call()

        # The first call also loads the kernels, which is best not done during a capture.
        outputs = [*_flattened(call())]
        self._graph = driver.Graph(queue), outputs
        return outputs

    def _input(self, i: int, x: Any, is_always_staged: bool) -> tvm.runtime.Tensor:
        """Where the kernels can read it: contiguous and aligned."""
        is_array = isinstance(x, np.ndarray)
        if not (is_array or is_always_staged) and x.tensor.is_contiguous() and is_aligned(x.tensor):
            return x.tensor
        port = self._entry.signature.inputs[i]
        if i not in self._staged:
            self._staged[i] = tvm.runtime.empty(x.shape, port.dtype, self._device)
        staged = self._staged[i]
        if is_array:
            staged.copyfrom(x)  # On the default stream, which has waited for the last call.
        elif x.tensor.is_contiguous():
            self._copy(staged, x.tensor)
        elif not self._entry.gathers:
            raise Error(f"input {port.name!r} is not contiguous: for that, compile the model again")
        else:
            if i not in self._gathers:
                self._gathers[i] = self._module.get_function(self._entry.gathers[i], True)
            words = view_of(staged, f"uint{8 * itemsize(port.dtype)}", x.shape)
            self._gathers[i](words, x.tensor.data_ptr(), *x.tensor.strides)
        return staged

    def _new(self, i: int, dtype: str, shape: tuple[int, ...]) -> tvm.runtime.Tensor:
        return self._results[i].new(dtype, shape, self.stream)

    def _copied(self, i: int, y: Any) -> tvm.runtime.Tensor:
        if isinstance(y, tvm.runtime.ShapeTuple):
            y = tvm.runtime.tensor(np.array(y, np.int64), self._device)
        self._copy(result := self._new(i, str(y.dtype), y.shape), y)
        return result

    def _copy(self, to: tvm.runtime.Tensor, source: tvm.runtime.Tensor) -> None:
        size = size_in_bytes(to.shape, to.dtype)
        driver.copy(to.data_ptr(), source.data_ptr(), size, self.stream)


class GpuRunner:
    def __init__(self, entry: Entry, module: GpuModule) -> None:
        self.entry, self._module = entry, module

    def watch(self, workspace: Workspace, instrument: Any) -> None:
        """The workspace's calls then have a machine of their own, and no graph."""
        module = self._module
        machine = workspace.bindings[self] = _Machine(module.module, module.manifest, module.first)
        machine.machine.set_instrument(instrument)

    def run(
        self, inputs: Sequence[Any], out: Sequence[np.ndarray | None], workspace: Workspace
    ) -> list[Any]:
        """On the GPU if an input is. If not, those of `out`, or new arrays where it has None."""
        arrays = [x for x in inputs if isinstance(x, DeviceArray)]
        number, callers = self._number(inputs), arrays[0].stream if arrays else 0
        watched = workspace.bindings.get(self)
        machine, stream = watched or self._module.machine(number), callers * bool(self.entry.direct)
        as_graph = self._module.manifest.cuda_graph and bool(self.entry.direct) and not watched
        strangers = [x for x in arrays if x.stream != callers or not x.is_callers_stream]
        with driver.current(number):
            if callers and driver.is_capturing(callers):
                raise Error(
                    "a call cannot be captured in a CUDA graph: set cuda_graph in a profile"
                )
            for other in {x.stream for x in strangers} - {callers}:
                driver.synchronize(other)
            with machine.lock:
                outputs = self._queued(machine, inputs, callers, stream, as_graph)
            if strangers:  # Nothing else would keep their streams from overwriting them.
                driver.synchronize(stream)
            if arrays:
                return outputs
            targets = (out[i] if i < len(out) else None for i in range(len(outputs)))
            return [*map(_on_host, outputs, targets)]

    def _queued(
        self, machine: _Machine, inputs: Sequence[Any], callers: int, stream: int, as_graph: bool
    ) -> list[Any]:
        arenas = machine.arenas[self.entry.function]
        if not (arena := next((each for each in arenas if each.stream == stream), None)):
            is_full = len(arenas) == _STREAMS_KEPT
            arena = arenas[0] if is_full else _Arena(self.entry, self._module, machine, stream)
        arenas[:] = [*(each for each in arenas if each is not arena), arena]
        if stream:  # Even an equal handle may be that of a new stream.
            arena.done.precede(stream)
        elif callers:
            driver.order(callers, stream)
        arena.stream = stream
        try:
            return arena.run(inputs, as_graph)
        finally:
            arena.done.record(stream)
            for waiting in {0, callers} - {stream}:
                arena.done.precede(waiting)

    def _number(self, inputs: Sequence[Any]) -> int:
        """Of the GPU that the inputs are on."""
        pairs = zip(self.entry.signature.inputs, inputs, strict=True)
        names = {x.number: port.name for port, x in pairs if isinstance(x, DeviceArray)}
        if len(names) > 1:
            where = " and ".join(f"{name!r} is on cuda:{i}" for i, name in names.items())
            raise Error(f"the inputs must be on one GPU, but {where}")
        number = next(iter(names), self._module.first)
        if number and inputs and not self.entry.gathers:
            raise Error(f"this library runs only on cuda:0: for cuda:{number}, compile it again")
        return number


def _on_host(y: tvm.runtime.Tensor, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        return y.numpy()
    out[...] = y.numpy()
    return out


def _flattened(result: Any) -> Iterator[Any]:
    if isinstance(result, tvm.runtime.Tensor | tvm.runtime.ShapeTuple):
        yield result
    else:
        for part in result:
            yield from _flattened(part)
