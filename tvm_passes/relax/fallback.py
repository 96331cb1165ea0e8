"""Schedule every TIR function that is not one of our kernels."""

from __future__ import annotations

import tvm

from ..kernels.cpu.generic import schedule
from ..kernels.machine import Machine


def schedule_rest(machine: Machine) -> tvm.transform.Pass:
    def transform(func: tvm.tirx.PrimFunc, *_: object) -> tvm.tirx.PrimFunc:
        return func if func.attrs.get("tirx.is_scheduled") else schedule(func, machine)

    return tvm.tirx.transform.prim_func_pass(transform, opt_level=0, name="tvm_passes.ScheduleRest")
