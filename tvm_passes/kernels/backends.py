"""What the passes need of a target's back end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tvm import te
from tvm.target import Target

from .._tvm import PrimFunc
from .._tvm.primitives import Primitives
from ..errors import Error
from . import cpu, cuda
from .cpu.machine import Machine
from .cuda.gpu import Gpu
from .kernel import Kernel, KernelCall
from .specs import FLOATS, FusedLayers, Spec, widened
from .te import cuda as cuda_schedules
from .te import llvm as llvm_schedules
from .te import schedules
from .te.llvm import parallel_loops

KINDS = ("llvm", "cuda")
_REPACKING, _REPACKING_IF_SIZE_FIRST = 1.1, 1.5
_CYCLES_PER_BYTE = 0.1
"""For a second copy of a layer's weights or, if size comes first, for any. Winograd's then mostly
stay as their taps, which suit every shape."""

Layouts = Mapping[str, Sequence[str]]
"""For a layer, known by a key of its weights, each layout in which they have been packed."""


def checked_precision(precision: str | None) -> str | None:
    if precision is not None and not (isinstance(precision, str) and precision == "float16"):
        raise Error(
            f"precision can only be 'float16', not {precision!r}: without it, the model keeps its "
            "own types"
        )
    return precision


@dataclass(frozen=True)
class Backend:
    device: Machine | Gpu
    allows_float16: bool = False
    """Whether layers of float32 may have their weights rounded to float16, and multiply in it."""
    layouts: Layouts = field(default_factory=dict, hash=False)
    repacking: float = 1

    @staticmethod
    def of(target: Target, precision: str | None = None) -> Backend:
        """For a target of one of the `KINDS`."""
        device = Gpu.of(target) if target.kind.name == "cuda" else Machine.of(target)
        return Backend(device, precision == "float16")

    @property
    def float16_sums(self) -> str:
        """The dtype in which layers that multiply in float16 sum. Empty if none does."""
        rows = self.device.instructions if self.allows_float16 else ()
        return next((row.summed for row in rows if row.multiplied[0] == "float16"), "")

    def following(self, layouts: Layouts, is_size_first: bool) -> Backend:
        """One that keeps to the layouts of other shapes, so that they all share their weights."""
        if not is_size_first or isinstance(device := self.device, Gpu):
            return replace(self, layouts=layouts, repacking=_REPACKING)
        return replace(
            self, device=_sparing(device), layouts=layouts, repacking=_REPACKING_IF_SIZE_FIRST
        )

    def after(self, calls: Iterable[KernelCall]) -> Backend:
        """For the next shape, given the calls of one."""
        layouts = dict(self.layouts)
        for call in calls:
            if call.weights and (layout := call.plan.get("layout")):
                layouts[call.weights] = (
                    *dict.fromkeys([*layouts.get(call.weights, ()), str(layout)]),
                )
        return replace(self, layouts=layouts)

    def _device_for(self, weights: str) -> Machine | Gpu:
        if weights not in self.layouts or isinstance(self.device, Gpu):
            return self.device
        packed = tuple(self.layouts[weights])
        return replace(_sparing(self.device), packed=packed, repacking=self.repacking)

    def kernel(self, spec: Spec, weights: str = "") -> Kernel:
        """`weights` is the layer's key in `layouts`."""
        kernel = _first_kernel(spec, self._device_for(weights))
        assert kernel
        return kernel

    def fused_kernel(self, spec: FusedLayers, weights: str = "") -> Kernel | None:
        """None where two kernels are as fast."""
        return _first_kernel(spec, self._device_for(weights))

    def fallback(self, func: PrimFunc) -> PrimFunc:
        """Schedule a function that TVM made for an operator that has no kernel."""
        if isinstance(self.device, Gpu):
            return cuda_schedules.schedule(func, self.device)
        return llvm_schedules.schedule(func, self.device)

    def loops(self, func: PrimFunc) -> PrimFunc:
        """Give one TE compute a plain schedule, and lower its blocks."""
        return self.fallback(func) if isinstance(self.device, Gpu) else parallel_loops(func)

    def te_schedule(self, arguments: Sequence[te.Tensor]) -> Primitives:
        """Schedule the TE computes between some inputs and outputs, whatever their shapes."""
        return schedules.schedule(arguments, self.device)

    def block(self, dtype: str) -> int:
        """How many channels the blocked layout keeps side by side."""
        if isinstance(self.device, Gpu):
            return 1
        if self.float16_sums and dtype in ("float16", "float32"):
            return self.device.lanes("float16")
        return self.device.lanes(widened(dtype) if dtype in FLOATS else "int32")


def forget_kernels() -> None:
    """Those of one model take tens of megabytes."""
    _first_kernel.cache_clear()


def _sparing(machine: Machine) -> Machine:
    return replace(machine, cycles_per_byte=max(machine.cycles_per_byte, _CYCLES_PER_BYTE))


@lru_cache(maxsize=2048)
def _first_kernel(spec: Spec | FusedLayers, device: Machine | Gpu) -> Kernel | None:
    for rule in (cuda if isinstance(device, Gpu) else cpu).RULES[type(spec)]:
        if kernel := rule(spec, device):
            name = f"{rule.__module__.partition('kernels.')[2]}.{rule.__name__}"
            return replace(kernel, plan={"rule": name, **kernel.plan})
    return None
