"""What a back end makes of a spec."""

from __future__ import annotations

from dataclasses import dataclass

from .._tvm import PrimFunc
from .packing import Packing
from .specs.array import Array

CPU_ONLY = "tvm_passes.cpu_only"
"""An attribute of a kernel that an importer wrote for the CPU: what the user knows it as."""


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    func: PrimFunc
    output: Array
    """The first, if it has several."""
    weights: tuple[Packing, ...] = ()
    """For each of the spec's layers, unless it takes them as they are."""
