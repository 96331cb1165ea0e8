"""The size of a tensor in bytes, and the integer arithmetic of tiles."""

import math
import re
from collections.abc import Iterable
from functools import cache
from typing import Any


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_most: int) -> int:
    return 1 << max(at_most, 1).bit_length() - 1


@cache
def itemsize(dtype: str) -> int:
    """For a dtype as TVM spells it, which numpy may not know: "bfloat16", "float32x8"."""
    found = re.fullmatch(r"(?:bool|u?int|b?float)(\d*)\w*?(?:x(\d+))?", dtype)
    assert found, dtype
    return ceil_div(int(found[1] or 8) * int(found[2] or 1), 8)


def size_in_bytes(shape: Iterable[Any], dtype: object) -> int:
    return math.prod(map(int, shape)) * itemsize(str(dtype))
