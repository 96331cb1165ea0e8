"""What a back end makes of a spec."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .packing import Packing
from .specs import Array, FusedLayers, Spec, number_type


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    func: Any
    """A TensorIR function. It has no type here, so that the fusion planner imports no TVM."""
    output: Array
    """The first, if it has several."""
    weights: tuple[Packing, ...] = ()
    """For each of the spec's layers, unless it takes them as they are."""
    plan: Mapping[str, object] = field(default_factory=dict)
    """What the rule chose, for people to read: tiles, tasks, estimated cycles."""


Rules = Mapping[type, Sequence[Callable[[Any, Any], Kernel | None]]]
"""For each kind of spec, the rules to try in order. Only for fused layers may all decline."""


@dataclass(frozen=True)
class KernelCall:
    """One call in a compiled model, for a profile or a dump."""

    function: str
    """Its name in the module. Equal kernels share a function."""
    kernel: str
    layers: tuple[str, ...] = ()
    """The model's names for the operators that it computes."""
    operations: int = 0
    plan: Mapping[str, object] = field(default_factory=dict)
    spec: Spec | FusedLayers | None = None
    weights: str = ""
    """A key of its first layer's, if they are constant."""
    weight_bytes: int = 0
    is_fallback: bool = False
    """Whether it has only the general schedule, for want of a kernel of ours."""

    @property
    def number_type(self) -> str:
        return number_type(self.spec) if self.spec else ""
