"""Each row of the table that sums floats, through the microkernel of a dense layer and a conv."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_passes
from tests.deploy.support import run
from tests.reference import windows
from tests.support import const, function_of
from tvm_passes.deploy import cpu, profile
from tvm_passes.fold.plan import Options
from tvm_passes.kernels.backends import Backend
from tvm_passes.kernels.cpu import instructions
from tvm_passes.kernels.cpu.machine import Machine
from tvm_passes.kernels.specs import Array, Conv, Dense, Formula, NumberTypes, Source, Window
from tvm_passes.program import read_program
from tvm_passes.relax.lower.target_workarounds import work_around_faults
from tvm_passes.request import Request

X86, ARM, RISCV = "x86_64-linux-gnu", "aarch64-linux-gnu", "riscv64-linux-gnu"
CASES = [
    # The row's name, feature and lanes, and a CPU that has it.
    ("vfmadd", "fma", 8, X86, "x86-64-v3"),
    ("vfmadd", "avx512f", 16, X86, "x86-64-v4"),
    ("fmla", "neon", 4, ARM, "cortex-a72"),
    ("fmla", "fullfp16", 8, ARM, "cortex-a76"),
    ("vfmacc", "zve32f", 4, RISCV, "sifive-p670"),
    ("vfmacc", "zve32f", 8, RISCV, "spacemit-x60"),
    ("vfmacc", "zve32f", 16, RISCV, "sifive-x280"),
]
ROWS = {
    (r.name, r.feature, r.lanes): r
    for r in instructions.X86 + instructions.AARCH64 + instructions.RISCV
    if r.summed != "int32"
}
EACH = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1]}-{case[2]}")


def target_of(case, folder):
    (path := folder / "cpu.toml").write_text(
        f'format = 1\ntriple = "{case[3]}"\ncpu = "{case[4]}"\n'
    )
    return path, profile.resolve(path)


def drawn(dtype, *shape):
    """Small whole numbers, whose sums are exact."""
    return np.random.default_rng(sum(shape)).integers(-2, 3, shape).astype(dtype)


def layers(row, machine, depth=24, columns=37):
    """A kernel, its input and weights as it takes them, and the output's values, for each layer."""
    types, keep = (
        NumberTypes(row.multiplied, row.summed, row.multiplied[1]),
        Formula.keeping(row.summed),
    )
    x, w = drawn(types.input, 7, depth), drawn(types.stored_weights, depth, columns)
    kernel = Backend(machine).kernel(
        Dense(Source.of(Array(x.shape, types.input)), columns, keep, types)
    )
    yield kernel, x, kernel.weights[0].apply(w), x.astype(float) @ w

    x, w = drawn(types.input, 1, depth, 6, 7), drawn(types.stored_weights, columns, depth, 3, 3)
    array, window = Array(x.shape, types.input, 8), Window((3, 3), *[(1, 1)] * 4, (6, 7))
    kernel = Backend(machine).kernel(
        Conv(Source.of(array), columns, 1, window, keep, types, direct_sums=True)
    )
    want = windows.conv(x.astype(float), w.astype(float), pads=[1] * 4)
    yield kernel, array.pack(x), kernel.weights[0].apply(w), want


def module_of(kernel, x, w):
    def call(x):
        builder, output = relax.BlockBuilder.current(), kernel.output
        ty = relax.TensorType(output.stored_shape, output.dtype)
        return relax.call_tir(builder.add_func(kernel.func, "kernel"), [x, const(w)], ty)

    return function_of(call, x=x)


def assert_exact(got, kernel, want):
    if kernel.output.block > 1:
        got = np.moveaxis(got, -1, 2).reshape(1, -1, *want.shape[2:])[:, : want.shape[1]]
    np.testing.assert_array_equal(got, want)


def test_every_row_has_a_case():
    assert {case[:3] for case in CASES} == ROWS.keys()


@EACH
def test_the_tiling_is_exact_in_plain_code_on_any_cpu(case, tmp_path):
    machine, row = Machine.of(target_of(case, tmp_path)[1]), ROWS[case[:3]]
    twin = replace(machine, instructions=(replace(row, intrinsic=""),))
    for kernel, x, w, want in layers(row, twin):
        assert_exact(tvm_passes.compile(module_of(kernel, x, w)).run({"x": x})[0], kernel, want)


@EACH
def test_the_instruction_is_emitted_and_is_exact_where_it_can_run(case, tmp_path):
    (path, target), row = target_of(case, tmp_path), ROWS[case[:3]]
    for kernel, x, w, want in layers(row, Machine.of(target)):
        assert kernel.plan["tile"].instruction == row
        module = work_around_faults(target)(
            tvm.IRModule({"k": kernel.func.with_attr("global_symbol", "k")})
        )
        assert row.name in tvm.tirx.build(module, target).inspect_source("asm")
        # qemu has no AVX-512, and not these RISC-V CPUs' other extensions.
        if case[3] == ARM or cpu.runs_here(target):
            program = read_program(module_of(kernel, x, w))
            bundle, _ = Request(program, [program.signature], target, Options()).bundle("model", 2)
            assert_exact(run(bundle, {"x": x}, path)[0], kernel, want)


def test_a_cpu_has_only_the_rows_of_its_features():
    names = {
        name: {row.name for row in Machine.of(profile.resolve(name)).instructions}
        for name in ("raspberry-pi-4", "raspberry-pi-5", "armv7")
    }
    assert names == {
        "raspberry-pi-4": {"fmla", "smlal", "sadalp"},
        "raspberry-pi-5": {"fmla", "smlal", "sadalp", "sdot"},
        "armv7": {"vmlal", "vpadal"},
    }
