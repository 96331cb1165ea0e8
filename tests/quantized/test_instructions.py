"""Each row of the table that sums whole numbers: itself where it can run, and else its twin."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from tests.deploy.support import bundle_of, run
from tests.quantized.support import QuantizedNet
from tvm_passes.deploy import bundle as bundles
from tvm_passes.deploy import cpu, profile
from tvm_passes.kernels.cpu import instructions
from tvm_passes.kernels.cpu.machine import Machine

X86, ARM = 'triple = "x86_64-linux-gnu"\ncpu = ', 'triple = "aarch64-linux-gnu"\ncpu = '
CASES = {
    # A profile, or the text of one, and the rows that a model gets there.
    "x86-64-v3": ["vpmaddubsw", "vpmaddwd"],
    "x86-64-v4": ["vpmaddubsw", "vpmaddwd"],
    X86 + '"alderlake"': ["vpdpbusd", "vpdpwssd"],
    X86 + '"cascadelake"': ["vpdpbusd", "vpdpwssd"],
    "raspberry-pi-4": ["sadalp", "smlal"],
    "raspberry-pi-5": ["sdot", "smlal"],
    ARM + '"cortex-a76"\nfeatures = ["+i8mm"]\nqemu_cpu = "max"': ["smmla", "smlal"],
    "armv7": ["vpadal", "vmlal"],
    "riscv64": ["vwmacc"],
}


def extreme(net, *shape):
    """Channels of all -128, of all 127, of both, and of small weights; the others are random."""
    w = net.drawn(shape, np.int8)
    w[0], w[1], w[2], w[3] = -128, 127, net.rng.choice([-128, 127], shape[1:]), w[3] // 8
    return w


def sparse(net, *shape):
    """As a trained layer's: nearly all small, with here and there two large neighbours."""
    w = net.drawn(shape, np.int8) // 4
    w[::5, 6:8], w[3::7, 16:18] = -128, 127
    return w


def layers():
    net, pads = QuantizedNet(), [1] * 4
    full = net.activations(1, 24, 9, 10, zero=0)
    full.values[:, :, :5] = 255
    net.integer_conv(full, net.filters(extreme(net, 19, 24, 3, 3)), pads=pads, strides=[2, 2])
    # Less their zero point, these weights need nine bits.
    net.integer_conv(full, net.filters(extreme(net, 24, 24, 3, 3).view(np.uint8)), pads=pads)
    image = net.activations(1, 3, 9, 21, dtype=np.int8, zero=-77)
    net.integer_conv(image, net.filters(extreme(net, 16, 3, 5, 5)), pads=[2] * 4, strides=[2, 2])
    deep = net.activations(1, 70, 5, 5, zero=131)
    deep.values[:, :, 0] = 255
    net.expect_quantized(*net.layer(deep, net.filters(sparse(net, 40, 70, 1, 1))), np.int8)
    rows = net.activations(3, 37, zero=9)
    rows.values[0] = 255
    net.integer_matmul(rows, net.filters(extreme(net, 21, 37).T, axis=1))
    return net


def target_of(case, folder):
    if "=" in case:
        (folder / "cpu.toml").write_text(f"format = 1\n{case}\n")
    return folder / "cpu.toml" if "=" in case else case


def test_every_row_has_a_case(tmp_path):
    table = instructions.X86 + instructions.AARCH64 + instructions.ARMV7 + instructions.RISCV
    found = {
        row
        for case, names in CASES.items()
        for row in Machine.of(profile.resolve(target_of(case, tmp_path))).instructions
        if row.name in names
    }
    # RISC-V's rows for longer vectors differ only in their lanes.
    assert found == {
        r for r in table if r.summed == "int32" and (r.name != "vwmacc" or r.lanes == 4)
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: [*case.split('"')[3:4], case][0])
def test_the_rows_are_emitted_and_their_sums_are_exact(case, tmp_path):
    net, target = layers(), profile.resolve(path := target_of(case, tmp_path))
    with mock.patch.object(bundles, "object_code", wraps=bundles.object_code) as emitted:
        bundle = bundle_of(net.built(), path, threads=2)
    assembly = emitted.call_args.args[0].inspect_source("s")
    assert [name for name in CASES[case] if name not in assembly] == []
    if cpu.architecture(target) != "x86_64" or cpu.runs_here(target):
        net.assert_right(run(bundle, net.feeds, path))
    else:
        # qemu has no VNNI or AVX-512.
        machine = Machine.of(target)
        twins = tuple(replace(row, intrinsic="") for row in machine.instructions)
        net.check(replace(machine, instructions=twins))
