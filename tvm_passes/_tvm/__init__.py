"""All that differs between the two versions of TVM, and every use of its private parts.

This module has one name for each thing that TVM 0.27 (Relax) and 0.19 (Relay) spell differently.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from ..errors import Error
from ..installed import HAS_RELAY

if TYPE_CHECKING or not HAS_RELAY:
    from . import v0_27 as version
else:
    from . import v0_19 as version

tir: Any = version.tir
Expr: TypeAlias = Any
"""A scalar expression, or a Python number that stands for one."""
PrimFunc: TypeAlias = Any
dtype_of = version.dtype_of
buffer, allocating, arguments = version.buffer, version.allocating, version.arguments
NO_ALIAS, llvm_intrinsic = version.NO_ALIAS, version.llvm_intrinsic
Analyzer, barrier, prefetch = version.Analyzer, version.barrier, version.prefetch
sealed, opaque, is_valid_cpu = version.sealed, version.opaque, version.is_valid_cpu


@version.register_error
class TvmPassesError(Error):
    """TVM rebuilds an exception that leaves a pass from the name of its class."""


version.register_error("KeyboardInterrupt", KeyboardInterrupt)


@contextmanager
def keeping_errors() -> Iterator[None]:
    """Around the body of a pass, so that an `Error` is still one when the caller gets it."""
    try:
        yield
    except Error as error:
        raise TvmPassesError(str(error)) from error


def index(value: Expr) -> Expr:
    """`value` as a 64-bit index. TVM narrows indices again wherever 32 bits are enough."""
    return tir.const(value, "int64") if isinstance(value, int) else value
