"""How large a model may be. Each limit is checked before memory is taken for what it counts."""

import math
from collections.abc import Iterable

from .errors import Error

NODES = 100_000
"""With those of branches, and with each call of a function replaced by its body."""
NESTING = 24
"""Branches and function calls inside one another."""
RANK = 32
ELEMENTS = (1 << 31) - 1
"""Of one tensor."""
WINDOW = 1 << 24
"""Each size, stride, dilation and pad of a convolution or a pool."""
SHAPES = 64
"""Sets of input shapes in one model."""
COMPUTED_BYTES = 4 << 30
"""Of all the constants that are worked out at compile time."""


def check_shape(what: str, shape: Iterable[object]) -> None:
    """An open or empty dimension counts as 1."""
    sizes = list(shape)
    if len(sizes) > RANK:
        raise Error(f"{what} has {len(sizes)} dimensions, over the limit of {RANK}")
    numbers = [n for n in sizes if isinstance(n, int)]
    if math.prod(max(n, 1) for n in numbers) > ELEMENTS:
        shown = ", ".join(str(n) if isinstance(n, int) else "?" for n in sizes)
        raise Error(f"{what} has the shape ({shown}), over the limit of {ELEMENTS:,} elements")
