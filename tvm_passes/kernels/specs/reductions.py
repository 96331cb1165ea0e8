"""The specs of kernels that reduce each whole plane: global pools, instance norm, its gradient."""

from dataclasses import dataclass

from .array import Array, Shape
from .formula import Formula
from .source import Source


@dataclass(frozen=True)
class GlobalPool:
    """Arguments: the source's operands, then the epilogue's."""

    source: Source
    kind: str
    """"max", "average" or, on a CPU, "sum"."""
    keepdims: bool
    epilogue: Formula
    axes: tuple[int, ...] = ()
    """If they are others than the spatial ones. The planner then finds a frame where they are."""

    @property
    def name(self) -> str:
        return f"global_{self.kind}_pool"

    @property
    def shape(self) -> Shape:
        return (*self.source.shape[:2], *[1] * (len(self.source.shape) - 2) * self.keepdims)


@dataclass(frozen=True)
class InstanceNorm:
    """Arguments: the source's operands, scale, bias, the epilogue's operands."""

    source: Source
    scale: Array
    bias: Array
    epsilon: float
    epilogue: Formula
    group_size: int = 1
    """Neighbouring channels that share their statistics. Above 1 it is a group norm."""
    stats_dtype: str | None = None
    """If set, the mean and the inverse standard deviation, `[N, C]`, are outputs too."""

    name = "instance_norm"

    @property
    def shape(self) -> Shape:
        return self.source.shape


@dataclass(frozen=True)
class InstanceNormGrad:
    """The fields are the arguments. The outputs are the gradients of x, the scale and the bias."""

    x: Array
    scale: Array
    dy: Array
    mean: Array
    inv_std: Array

    name = "instance_norm_grad"
