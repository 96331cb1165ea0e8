"""The checks of `run(out=)`: the caller's arrays, in which to leave the outputs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from ..deploy.manifest import Type
from ..errors import Error
from ..signature import numpy_dtype


def writable(out: Any, names: Sequence[str]) -> list[np.ndarray]:
    """As numpy's arrays, over the same memory."""
    if not isinstance(out, list | tuple) or len(out) != len(names):
        raise Error(f"out must be a list with an array for each output, of {list(names)}")
    arrays = [*map(_array, out, names)]
    for (one, first), (other, second) in combinations(zip(arrays, names, strict=True), 2):
        if np.shares_memory(one, other):
            raise Error(f"the arrays in out for {first!r} and {second!r} overlap")
    return arrays


def _array(given: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(given) if isinstance(given, np.ndarray) else np.from_dlpack(given)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"out for {name!r} must be an array in the CPU's memory: {error}") from error
    if not array.flags.writeable:
        raise Error(f"the array in out for {name!r} is read-only")
    if any(
        n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True) if array.size
    ):
        raise Error(f"the array in out for {name!r} is broadcast, so its elements overlap")
    return array


def check_fit(
    arrays: Sequence[np.ndarray], kinds: Sequence[Type | None], names: Sequence[str]
) -> None:
    for array, kind, name in zip(arrays, kinds, names, strict=True):
        if kind and (array.dtype != numpy_dtype(kind[0]) or array.shape != kind[1]):
            raise Error(
                f"out for {name!r} must be {kind[0]} of the shape {kind[1]}, not {array.dtype} of "
                f"the shape {array.shape}"
            )
