"""A model's inputs and outputs, and the checks of what users pass for them."""

from __future__ import annotations

import operator
import shlex
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import numpy as np

from . import limits
from .errors import Error

_CUDA = 2
"""DLPack's number for such a device."""
_NOT_SHAPES = "input_shapes must map the name of each input to its shape, or be a list of such maps"

InputShapes = Mapping[str, Sequence[int]] | Sequence[Mapping[str, Sequence[int]]]
Share = Callable[[Any], Any]
"""From a caller's array on a GPU to something that has a `shape` and a `dtype`."""


def _as_tensor(value: Any) -> Any:
    """TVM's, ready for the default stream."""
    return import_module("tvm").runtime.from_dlpack(value.__dlpack__(stream=1))


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    """None for a dimension that is left open, or for all of it if the rank is."""

    def __post_init__(self) -> None:
        limits.check_shape(f"input {self.name!r}", self.shape or ())

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def shown_shape(self) -> str:
        return "(...)" if self.shape is None else _shown(self.shape)

    def fixed(self, shape: Sequence[int]) -> Input:
        """This input with `shape`, which must agree with the dimensions that it already has."""
        if shape == self.shape:
            return self
        if self.shape is not None and (
            len(shape) != len(self.shape)
            or any(want not in (None, n) for want, n in zip(self.shape, shape, strict=True))
        ):
            raise Error(
                f"input {self.name!r} must have the shape {_shown(self.shape)}, not {_shown(shape)}"
            )
        return replace(self, shape=tuple(shape))

    def guess(self) -> tuple[int, ...]:
        """A plausible shape: one image, of a size that survives being halved many times."""
        sizes = (None, 3, None, None) if self.shape is None else self.shape
        return tuple((256 if axis else 1) if n is None else n for axis, n in enumerate(sizes))


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]

    def __post_init__(self) -> None:
        for name, count in Counter(port.name for port in self.inputs).items():
            if count > 1:
                raise Error(f"{count} inputs have the same name, {name!r}")

    @cached_property
    def is_fixed(self) -> bool:
        return all(port.is_fixed for port in self.inputs)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of a signature that is fixed."""
        return tuple(port.guess() for port in self.inputs)

    @property
    def shown_shapes(self) -> str:
        return " and ".join(f"{port.name!r} {port.shown_shape}" for port in self.inputs)

    @property
    def batched(self) -> tuple[str, ...]:
        """The inputs whose first axis is open."""
        return tuple(port.name for port in self.inputs if port.shape and port.shape[0] is None)

    @staticmethod
    def covering(signatures: Sequence[Signature]) -> Signature:
        """One whose dimensions are open wherever these differ."""

        def merged(first: Input, *rest: Input) -> Input:
            shapes = {port.guess() for port in (first, *rest)}
            if len(set(map(len, shapes))) > 1:
                return replace(first, shape=None)
            axes = map(set, zip(*shapes, strict=True))
            return replace(first, shape=tuple(min(n) if len(n) == 1 else None for n in axes))

        inputs = map(merged, *(each.inputs for each in signatures))
        return replace(signatures[0], inputs=tuple(inputs))

    def with_all(self, shapes: Sequence[Sequence[int]]) -> Signature:
        return self.with_shapes({p.name: n for p, n in zip(self.inputs, shapes, strict=True)})

    def with_rows(self, rows: int) -> Signature:
        """With that size for the first axis of each input that is `batched`."""
        inputs = (
            replace(p, shape=(rows, *p.shape[1:])) if p.shape and p.shape[0] is None else p
            for p in self.inputs
        )
        return replace(self, inputs=tuple(inputs))

    def check_names(self, names: Iterable[str]) -> None:
        known = [port.name for port in self.inputs]
        for name in names:
            if name not in known:
                raise Error(f"the model has no input {name!r}; its inputs are {known}")

    def with_shapes(self, shapes: Mapping[str, Sequence[int]]) -> Signature:
        if not isinstance(shapes, Mapping):
            raise Error(_NOT_SHAPES)
        self.check_names(shapes)
        inputs = (
            port.fixed(_sizes(port, shapes[port.name])) if port.name in shapes else port
            for port in self.inputs
        )
        return replace(self, inputs=tuple(inputs))

    def with_each(self, shapes: InputShapes | None) -> list[Signature]:
        """One for each distinct set of shapes, in their order. Several must all be fixed."""
        if shapes is None or isinstance(shapes, Mapping):
            return [self.with_shapes({} if shapes is None else shapes)]
        if not isinstance(shapes, list | tuple) or not shapes:
            raise Error(_NOT_SHAPES)
        if len(shapes) > limits.SHAPES:
            raise Error(f"{len(shapes)} sets of shapes are over the limit of {limits.SHAPES}")
        signatures = list(dict.fromkeys(map(self.with_shapes, shapes)))
        for signature in signatures if len(signatures) > 1 else ():
            signature.require_fixed()
        return signatures

    def require_numbers(self) -> None:
        for port in self.inputs:
            if port.dtype == "object":
                raise Error(f"input {port.name!r} is not a tensor of numbers")

    def require_fixed(self, reason: str = "") -> None:
        if open_ports := [port for port in self.inputs if not port.is_fixed]:
            shapes = {port.name: port.guess() for port in open_ports}
            values = (f"{name}={','.join(map(str, shape))}" for name, shape in shapes.items())
            flags = (f"--input-shape {shlex.quote(value)}" for value in values)
            raise Error(
                f"input {open_ports[0].name!r} has open dimensions{reason and f', and {reason}'}; "
                f"fix them, for example with input_shapes={shapes} or {' '.join(flags)}"
            )

    def arrays(self, given: Mapping[str, Any], share: Share = _as_tensor) -> list[Any]:
        """The checked inputs of one call, in the model's order: numpy's, or else from `share`."""
        if not isinstance(given, Mapping):
            names = [port.name for port in self.inputs]
            raise Error(f"inputs must be a dict from name to array; the model's are {names}")
        self.check_names(given)
        return [_array(port, given, share) for port in self.inputs]

    def forms(self, given: Any) -> tuple[list[Any], Hashable]:
        """The inputs as they are, and a key that is equal only if they would pass the same checks
        and need no copy. It takes few steps: after a model has run, each one misses the cache."""
        if type(given) is not dict or len(given) != len(self.inputs):
            return [], None
        arrays = [*map(given.get, self._names)]
        return arrays, (*map(_form, arrays),)

    @cached_property
    def _names(self) -> list[str]:
        return [port.name for port in self.inputs]


@cache
def numpy_dtype(name: str) -> np.dtype:
    """numpy knows such names as bfloat16 only once `ml_dtypes`, which TVM requires, is imported."""
    if name not in np.sctypeDict:
        import_module("ml_dtypes")
    return np.dtype(name)


def _form(x: Any) -> object:
    return (x.dtype, x.shape, x.flags.c_contiguous) if type(x) is np.ndarray else None


def _shown(shape: Sequence[int | None]) -> str:
    return f"({', '.join('?' if n is None else str(n) for n in shape)})"


def _sizes(port: Input, shape: Any) -> tuple[int, ...]:
    problem = Error(f"the shape of {port.name!r} must be whole numbers above 0, not {shape!r}")
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise problem from None
    if sizes != port.shape and any(n < 1 for n in sizes):
        raise problem
    return sizes


def _array(port: Input, given: Mapping[str, Any], share: Share) -> Any:
    if port.name not in given:
        shape = "" if port.shape is None else f" of the shape {_shown(port.shape)}"
        raise Error(f"input {port.name!r} is missing; it must be {port.dtype}{shape}")
    value = given[port.name]
    try:
        shares = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        if on_gpu := shares and value.__dlpack_device__()[0] == _CUDA:
            array = share(value)
        else:
            array = np.from_dlpack(value) if shares else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"input {port.name!r} cannot be read as an array: {error}") from error
    if (dtype := str(array.dtype) if on_gpu else array.dtype.name) != port.dtype:
        raise Error(f"input {port.name!r} must be {port.dtype}, not {dtype}")
    port.fixed(tuple(array.shape))
    return array if on_gpu else np.asarray(array, port.dtype, order="C")
