"""A target's GPU, and which of this machine's can run its code."""

from __future__ import annotations

import tvm
from tvm.target import Target

from ..errors import Error
from ..kernels.cuda.gpu import capability
from . import driver


def architecture(target: Target) -> str:
    """Such as "sm_90". Empty for a CPU."""
    return str(target.attrs["arch"]) if target.kind.name == "cuda" else ""


def runs_on(arch: str, here: int) -> bool:
    """A later GPU compiles the library's PTX, but not that of an architecture with a suffix: "a" is
    for just that one, and "f" for the later ones of its major version."""
    if arch.endswith("a"):
        return here == capability(arch)
    return here >= capability(arch) and not (
        arch.endswith("f") and here // 10 > capability(arch) // 10
    )


def check(arch: str, number: int) -> None:
    if not runs_on(arch, here := driver.gpus()[number].capability):
        raise Error(
            f"the model is for {arch}, which GPU {number}, an sm_{here}, cannot run: compile it on "
            f"this machine, or name sm_{here} in a profile"
        )


def first(arch: str) -> int:
    """The number of the first GPU that can run code for `arch`."""
    if not driver.gpus() or not tvm.cuda().exist:
        raise Error(
            f"the model is for a CUDA GPU ({arch}), and this machine has no CUDA device, or lacks "
            "NVIDIA's driver or the CUDA runtime that TVM was built with"
        )
    able = (i for i, each in enumerate(driver.gpus()) if runs_on(arch, each.capability))
    check(arch, number := next(able, 0))
    return number
