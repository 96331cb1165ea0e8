"""What the passes need of a target's back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from tvm import te
from tvm.target import Target

from .._tvm import PrimFunc
from .._tvm.primitives import Primitives
from . import cpu, cuda
from .cpu.machine import Machine
from .cuda.gpu import Gpu
from .kernel import Kernel
from .specs import FLOATS, FusedLayers, Spec, widened
from .te import cuda as cuda_schedules
from .te import llvm as llvm_schedules
from .te import schedules
from .te.llvm import parallel_loops

KINDS = ("llvm", "cuda")


@dataclass(frozen=True)
class Backend:
    device: Machine | Gpu

    @staticmethod
    def of(target: Target) -> Backend:
        """For a target of one of the `KINDS`."""
        return Backend(Gpu.of(target) if target.kind.name == "cuda" else Machine.of(target))

    def kernel(self, spec: Spec) -> Kernel:
        kernel = _first_kernel(spec, self.device)
        assert kernel
        return kernel

    def fused_kernel(self, spec: FusedLayers) -> Kernel | None:
        """None where two kernels are as fast."""
        return _first_kernel(spec, self.device)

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
        return self.device.lanes(widened(dtype) if dtype in FLOATS else "int32")


@lru_cache(maxsize=2048)
def _first_kernel(spec: Spec | FusedLayers, device: Machine | Gpu) -> Kernel | None:
    for rule in (cuda if isinstance(device, Gpu) else cpu).RULES[type(spec)]:
        if kernel := rule(spec, device):
            name = f"{rule.__module__.partition('kernels.')[2]}.{rule.__name__}"
            return replace(kernel, plan={"rule": name, **kernel.plan})
    return None
