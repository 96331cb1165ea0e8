"""A kernel that makes a call fail, with a message."""

from __future__ import annotations

from .._tvm import PrimFunc, sealed, tir
from .cuda.builder import bound
from .tir.statements import store, tensor, when

REPORT = "TVMFFIErrorSetRaisedFromCStr"
"""The function of TVM's runtime that takes the message."""
MESSAGE = "tvm_passes.guard"
"""The attribute of such a kernel that holds its message."""


def guard(dtype: str, message: str, on_gpu: bool = False) -> PrimFunc:
    """Fails if its input is above 0. It returns a zero, which whatever must wait for it can add.

    On a GPU the check is the host's, so there the input is a number and not a tensor.
    """
    faults = tir.Var("faults", "int64") if on_gpu else tensor("faults", "int32")
    zero = tensor("zero", dtype)
    # An assertion would be dropped along with the checks of the kernels' arguments.
    report = tir.call_extern("void", REPORT, "ValueError", message)
    steps = tir.Evaluate(report), tir.Evaluate(tir.tvm_throw_last_error())
    fail = when((faults if on_gpu else faults[()]) > 0, *steps)
    clear = store(zero, (), tir.const(0, dtype))
    body = tir.stmt_seq(fail, bound("threadIdx.x", 1)[1](clear) if on_gpu else clear)
    return sealed(tir.PrimFunc([faults, zero], body)).with_attr(MESSAGE, message)
