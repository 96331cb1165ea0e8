"""How much RAM a bundle needs, and `--max-ram`."""

import re
import subprocess
from dataclasses import replace

import pytest

import tvm_passes
from tests.deploy.support import bundle_of, check, write
from tvm_passes.compare.net import Net
from tvm_passes.kernels.cpu.conv.winograd_plan import plan_for
from tvm_passes.kernels.cpu.machine import Machine
from tvm_passes.kernels.specs import Array, Conv, Formula, NumberTypes, Source, Window

TARGET = tvm_passes.target("x86-64-v3")
PEAK = r"""
#include <stdio.h>
#include <stdlib.h>
__attribute__((destructor)) static void print_peak(void)
{
    char line[200];
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        fputs(line, stdout);
}
"""


def two_sizes():
    """The last three layers gain less for each byte than the first."""
    net = Net()
    x = net.op(
        "MaxPool", net.conv(net.input(1, 128, 32, 32), 128, 3), kernel_shape=[2, 2], strides=[2, 2]
    )
    return net.model(net.conv(net.conv(net.conv(x, 256, 3), 256, 3), 256, 3))


MODEL = two_sizes()


def within(budget):
    return bundle_of(MODEL, TARGET, threads=2, max_ram=budget)


def measured_peak(bundle, folder):
    write(bundle, folder, TARGET)
    (folder / "peak.c").write_text(PEAK)
    command = "gcc", "model_example.c", "peak.c", "libmodel.a", "-pthread", "-lm"
    subprocess.run(command, cwd=folder, check=True)
    printed = subprocess.check_output([folder / "a.out", "-n", "2"], text=True)
    return int(re.search(r"VmHWM:\s*(\d+) kB", printed)[1]) << 10


def test_a_budget_is_kept_by_giving_up_as_little_as_it_takes(tmp_path):
    full = within(None)
    grown = full.memory.weights.transformed_bytes
    assert grown > 15e6
    assert measured_peak(full, tmp_path) < full.memory.peak_bytes
    smaller = within(budget := full.memory.peak_bytes - 1)
    assert 0 < smaller.memory.weights.transformed_bytes < grown
    assert measured_peak(smaller, tmp_path) < smaller.memory.peak_bytes <= budget


def test_too_small_a_budget_names_the_least_that_does(tmp_path):
    with pytest.raises(tvm_passes.Error, match="does not fit in 5 MB") as raised:
        within(5_000_000)
    least = round(float(re.search(r"--max-ram ([\d.]+)M", str(raised.value))[1]) * 1e6)
    bundle = within(least)
    assert least - 100_000 < bundle.memory.peak_bytes
    assert least - 2e6 < measured_peak(bundle, tmp_path) <= least
    check(bundle, MODEL, TARGET)


def test_on_a_board_only_the_layers_that_gain_much_for_each_byte_grow():
    def plan(channels, side, machine):
        x, ones = Array((1, channels, side, side), "float32", 4), [(1, 1)] * 4
        numbers = Formula.keeping("float32"), NumberTypes.exact("float32", 9 * channels)
        window = Window((3, 3), *ones, (side, side))
        return plan_for(Conv(Source.of(x), channels, 1, window, *numbers), machine)

    board = Machine.of(tvm_passes.target("raspberry-pi-4"))
    assert plan(64, 56, board).growth == 4 * 64 * 64 * (36 - 9)
    frugal, fastest = (plan(256, 14, m) for m in (board, replace(board, cycles_per_byte=0)))
    assert frugal.growth == 0 < fastest.growth
    assert frugal.cycles > fastest.cycles
