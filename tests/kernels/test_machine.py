import re

import pytest
import tvm

from tvm_passes.deploy.profile import resolve
from tvm_passes.kernels import cpu
from tvm_passes.kernels.array import Array
from tvm_passes.kernels.conv import Conv
from tvm_passes.kernels.formula import Formula, Step
from tvm_passes.kernels.machine import Machine
from tvm_passes.kernels.source import Source
from tvm_passes.kernels.window import Window


@pytest.mark.parametrize(("profile", "register"), [("x86-64-v3", "ymm"), ("x86-64-v4", "zmm")])
@pytest.mark.parametrize("stride", [1, 2], ids=["winograd", "direct"])
def test_the_inner_loop_fills_the_registers_and_spills_none(profile, register, stride):
    target = resolve(profile)
    machine = Machine.of(target)
    x = Array((1, 128, 28 * stride, 28 * stride), "float32", machine.lanes("float32"))
    window = Window((3, 3), (stride, stride), (1, 1), (1, 1), (1, 1), (28, 28))
    no_epilogue = Formula((), (Step("result", "float32"),))
    kernel = cpu.kernel(Conv(Source.of(x), 128, 1, window, no_epilogue), machine)
    assembly = tvm.tirx.build(kernel.func.with_attr("global_symbol", "k"), target).inspect_source(
        "asm"
    )

    straight_runs = re.split(r"\n\.LBB\w+:|\n\tj\w+\t", assembly)
    inner = max(
        (run for run in straight_runs if "vbroadcastss" in run), key=lambda run: run.count("vfmadd")
    )
    sums = set(re.findall(rf"vfmadd\w+\t.*%({register}\d+)$", inner, re.MULTILINE))
    assert len(sums) >= 10
    assert not re.search(rf"vmov\w+\t%{register}\d+, .*\(%r[sb]p\)", inner)


def test_a_target_with_no_cpu_named_gets_sse():
    assert Machine.of(tvm.target.Target("llvm")) == Machine(16, 16)


def test_the_target_may_give_the_cores():
    assert Machine.of(tvm.target.Target({"kind": "llvm", "num-cores": 48})).cores == 48
