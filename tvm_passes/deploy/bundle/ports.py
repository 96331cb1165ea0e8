"""A bundle's inputs and outputs, which lie in the caller's memory."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Port:
    """An input or an output."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    open_axes: tuple[int, ...] = ()
    """Those whose size depends on the data. `shape` and `size` are then the capacity."""

    @property
    def shown_shape(self) -> str:
        sizes = ("?" if axis in self.open_axes else str(n) for axis, n in enumerate(self.shape))
        return f"[{', '.join(sizes)}]"


@dataclass(frozen=True)
class Ports:
    """For one set of input shapes."""

    inputs: list[Port]
    outputs: list[Port]

    @property
    def all(self) -> list[Port]:
        return [*self.inputs, *self.outputs]
