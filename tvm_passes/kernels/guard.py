"""A kernel that makes a call fail, with a message."""

from __future__ import annotations

from contextlib import nullcontext

from .._tvm import PrimFunc, sealed, tir
from .cuda.builder import GpuBuilder
from .cuda.gpu import Gpu
from .specs import Array

REPORT = "TVMFFIErrorSetRaisedFromCStr"
"""The function of TVM's runtime that takes the message."""
MESSAGE = "tvm_passes.guard"
"""The attribute of such a kernel that holds its message."""


def guard(dtype: str, message: str, on_gpu: bool = False) -> PrimFunc:
    """Fails if its input is above 0. It returns a zero, which whatever must wait for it can add.

    On a GPU the check is the host's, so there the input is a number and not a tensor.
    """
    code = GpuBuilder(Gpu())
    if on_gpu:
        faults = code.scalar_argument("int64", "faults")
    else:
        faults = code.argument(Array((), "int32"), "faults")()
    zero = code.argument(Array((), dtype), "zero")
    # An assertion would be dropped along with the checks of the kernels' arguments.
    with code.when(faults > 0):
        code.emit(tir.Evaluate(tir.call_extern("void", REPORT, "ValueError", message)))
        code.emit(tir.Evaluate(tir.tvm_throw_last_error()))
    with code.launch(1, 1) if on_gpu else nullcontext():
        code.store(zero, (), tir.const(0, dtype))
    return sealed(code.function()).with_attr(MESSAGE, message)
