"""What the passes need of a target's back end."""

from __future__ import annotations

from dataclasses import dataclass

from tvm.target import Target

from .._tvm import PrimFunc
from . import cpu, cuda
from .cpu import Spec
from .cpu.machine import Machine
from .cpu.tasks import parallel_loops
from .kernel import Kernel
from .specs.array import Array, Shape, working_dtype
from .specs.fused import Pair
from .te import cuda as cuda_generic
from .te import llvm as cpu_generic
from .tir.recurrent import Recurrent, recurrence

KINDS = ("llvm", "cuda")


@dataclass(frozen=True)
class Cpu:
    machine: Machine

    def kernel(self, spec: Spec) -> Kernel:
        return cpu.kernel(spec, self.machine)

    def joint_kernel(self, spec: Pair) -> Kernel | None:
        return cpu.joint_kernel(spec, self.machine)

    def recurrence(self, spec: Recurrent) -> PrimFunc:
        return recurrence(spec)

    def fallback(self, func: PrimFunc) -> PrimFunc:
        """Schedule any other function."""
        return cpu_generic.schedule(func, self.machine)

    def loops(self, func: PrimFunc) -> PrimFunc:
        """Give one TE compute a plain schedule, and lower its blocks."""
        return parallel_loops(func)

    def block(self, dtype: str) -> int:
        """The channels of a block."""
        return self.machine.lanes(working_dtype(dtype))

    def channels_last(self, shape: Shape, dtype: str) -> Array:
        """Read in the widest vectors that its channels fill."""
        return Array(
            shape, dtype, min(self.block(dtype), 1 << shape[1].bit_length() - 1), last=True
        )


@dataclass(frozen=True)
class Cuda:
    gpu: cuda.Gpu

    def kernel(self, spec: Spec) -> Kernel:
        return cuda.kernel(spec, self.gpu)

    def joint_kernel(self, spec: Pair) -> None:
        return None

    def recurrence(self, spec: Recurrent) -> PrimFunc:
        return recurrence(spec, self.gpu)

    def fallback(self, func: PrimFunc) -> PrimFunc:
        return cuda_generic.schedule(func, self.gpu)

    loops = fallback

    def block(self, dtype: str) -> int:
        return 1

    def channels_last(self, shape: Shape, dtype: str) -> Array:
        return Array(shape, dtype, last=True)


Backend = Cpu | Cuda


def of(target: Target) -> Backend:
    """For a target of one of the `KINDS`."""
    return Cuda(cuda.Gpu.of(target)) if target.kind.name == "cuda" else Cpu(Machine.of(target))
