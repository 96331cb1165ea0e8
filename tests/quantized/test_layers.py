"""Single quantized layers, against integer numpy."""

import math
import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from tests.deploy.support import bundle_of, run
from tests.quantized.support import QuantizedNet, calls
from tvm_passes.kernels.backends import Backend
from tvm_passes.kernels.cpu import instructions
from tvm_passes.kernels.cpu.machine import Machine

ROUNDS = int(os.environ.get("QUANTIZED_ROUNDS", "1"))


def twins(table, lanes, *names):
    rows = (r for r in table if r.name in names and r.lanes == lanes)
    return tuple(replace(row, intrinsic="") for row in rows)


MACHINES = {
    "host": None,
    "vnni": Machine(64, 32, 2, instructions=twins(instructions.X86, 16, "vpdpbusd", "vpdpwssd")),
    "i8mm": Machine(
        *(16, 32, 16, 8 << 10, "vectors"),
        instructions=twins(instructions.AARCH64, 4, "smlal", "sdot", "smmla"),
    ),
    "no-rows": Machine(16, 16, 1),
}


def any_weights(net, shape, axis=0):
    """Symmetric or not, by channel or not, and either random or as small as trained ones."""
    rng = net.rng
    dtype, axis = rng.choice(["int8", "int8", "uint8"]), axis if rng.random() < 0.7 else None
    if dtype == "uint8":
        zero = net.drawn(() if axis is None else shape[axis], dtype)
        return net.filters(net.drawn(shape, dtype), axis, zero)
    values = rng.normal(0, rng.choice([25, 200]), shape).clip(-128, 127)
    return net.filters(values.astype(dtype), axis)


def add_any_convolution(net):
    rng = net.rng
    rank, transposed = rng.choice([1, 2, 2, 2, 3]), bool(rng.random() < 0.2)
    groups, depth, channels = (
        (1, rng.choice([1, 3, 7, 16, 21, 72]), rng.choice([1, 3, 8, 20, 33, 48])),
        (1, rng.choice([16, 24, 40]), rng.choice([16, 36])),
        (rng.choice([2, 3]), rng.choice([2, 6, 8, 16]), rng.choice([2, 8, 16])),
        (rng.choice([5, 24]), 1, rng.choice([1, 1, 2])),
    )[rng.integers(4)]
    kernel = rng.choice([1, 2, 3, 3, 3, 3, 5], 1 if rng.random() < 0.7 else rank).repeat(rank)[
        -rank:
    ]
    strides, dilations = (rng.choice([1, 1, 1, 2], 1).repeat(rank) for _ in range(2))
    pads = rng.integers(0, (kernel + 1) // 2, (2, rank)).ravel()
    spatial = (kernel - 1) * dilations + rng.integers(1, {1: 60, 2: 12, 3: 4}[rank], rank)
    dtype, to = rng.choice(["int8", "uint8"], 2)
    x = net.activations(*map(int, (rng.choice([1, 1, 2]), groups * depth, *spatial)), dtype=dtype)
    window = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    if transposed:
        w = any_weights(net, (groups * depth, channels, *kernel), 1 if groups == 1 else None)
    else:
        w = any_weights(net, (groups * channels, depth, *kernel))
    if transposed or rng.random() < 0.5:
        net.expect_quantized(*net.layer(x, w, transposed, group=int(groups), **window), to)
    else:
        net.integer_conv(x, w, group=int(groups), **window)


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("name", MACHINES)
def test_any_convolution(name, seed):
    net = QuantizedNet(100 * seed + list(MACHINES).index(name))
    for _ in range(12 if name == "host" else 5):
        add_any_convolution(net)
    found = calls(net.check(MACHINES[name]))
    assert {call.number_type for call in found if call.operations} == {"int8"}


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_any_dense_layer(seed):
    net = QuantizedNet(seed)
    for *rows, depth, columns in (1, 64, 50), (2, 5, 33, 40), (7, 6, 3), (19, 1), (13, 130, 17):
        x = net.activations(*rows, depth, dtype=net.rng.choice(["int8", "uint8"]))
        w = any_weights(net, (depth, columns), axis=1)
        if len(rows) != 1 or columns == 17:
            net.integer_matmul(x, w)
            continue
        bias = net.bias(x, w, columns)
        y = net.op("Gemm", *map(net.dequantize, (x, w, bias)))
        net.expect_quantized(y, x.real @ w.real + bias.real)
    assert (
        sum(call.kernel == "dense" and call.number_type == "int8" for call in calls(net.check()))
        >= 5
    )


def test_winograds_sums_are_exact_up_to_the_bits_that_each_patch_leaves():
    """F(4x4) loses 6 bits, F(4x2) 4 and F(2x2) 2, and each is used only where the sums allow."""
    net, machine = QuantizedNet(), replace(MACHINES["vnni"], vector_bytes=32)
    machine = replace(machine, instructions=twins(instructions.X86, 8, "vpmaddwd"))
    for depth in 112, 448, 1792:
        x, w = (
            net.activations(1, depth, 8, 8, zero=0, values=255),
            net.drawn((16, depth, 3, 3), "int8"),
        )
        x.values[:, :, 4:] = net.rng.choice([0, 255], (depth, 4, 8))
        w[0], w[1] = -128, 127
        net.integer_conv(x, net.filters(w), pads=[1] * 4)
    plans = [call.plan for call in calls(net.check(machine)) if call.kernel == "winograd"]
    assert [sorted(t.side for t in plan["transforms"]) for plan in plans] == [
        [4, 4],
        [2, 4],
        [2, 2],
    ]


def test_a_bias_that_cancels_a_large_sum_loses_no_bit():
    net = QuantizedNet()
    x, w = (
        net.activations(1, 1024, 3, 4, zero=0, values=255),
        np.full((8, 1024, 3, 3), 127, np.int8),
    )
    x.values[0, 0] = net.drawn((3, 4), np.uint8) % 2
    w[:, 0] = net.drawn((8, 3, 3), np.int8) // 8
    bias = net.bias(x, w := net.filters(w), 8)
    bias = replace(bias, values=np.full(8, -255 * 127 * 1023 * 9, np.int32))
    bias = replace(bias, tensor=net.constant(bias.values, np.int32))
    y = net.op("Conv", *map(net.dequantize, (x, w, bias)))
    sums = np.einsum(
        "chwij,ocij->ohw",
        np.lib.stride_tricks.sliding_window_view(x.centred[0], (3, 3), (1, 2)),
        w.centred,
    )
    net.expect_quantized(y, ((sums + bias.values[0]) * bias.scale.reshape(-1, 1, 1))[None])
    net.check()


def test_the_huge_bias_of_a_dead_channel_does_not_wrap():
    net = QuantizedNet()
    x, w = net.activations(1, 8, 4, 4, zero=0), net.filters(np.full((8, 1, 3, 3), 127, np.int8))
    values = np.int32([2**31 - 1, -(2**31), *range(6)])
    bias = replace(net.bias(x, w, 8), tensor=net.constant(values, np.int32), values=values)
    y = net.op("Conv", *map(net.dequantize, (x, w, bias)), group=8)
    real = np.lib.stride_tricks.sliding_window_view(x.real, (3, 3), (2, 3)).sum((-1, -2))
    net.expect(y, real * (127 * w.scale).reshape(-1, 1, 1) + bias.real.reshape(-1, 1, 1))
    net.check()


def test_exact_ties_go_to_even_whatever_the_zero_point():
    net = QuantizedNet()
    for zero in 0, 7, 128:
        x = net.activations(1, 16, 4, 4, zero=100, scale=0.5)
        like = replace(x, scale=np.float32(1), zero=np.uint8(zero))
        q = net.quantize(net.dequantize(x), x.real, like=like)
        net.expect(q.tensor, q.values)
        values = np.float32([[0.5, 1.5, -0.5, 2.5, 1e30, -1e30, np.inf, -np.inf, 0.50000006]])
        q = net.quantize(net.fed(values), values.astype(np.float64), like=like)
        net.expect(q.tensor, q.values)
    net.check()


def test_a_step_far_larger_than_the_outputs_keeps_zero_and_saturates():
    net = QuantizedNet()
    x = net.activations(1, 256, zero=77, scale=1e4)
    x.values[0] = np.arange(256)
    q = net.quantize(net.dequantize(x), x.real, like=replace(x, scale=np.float32(1e-3)))
    net.expect(q.tensor, q.values)
    net.check()


def test_steps_on_each_side_of_what_16_bits_hold_are_exact():
    """`vpmaddubsw` is left unflipped, and two steps share a sum, only up to weights of 128."""
    net = QuantizedNet()
    x, w = net.activations(1, 512, 3, 4, zero=0, values=255), np.zeros((16, 128, 4), np.int8)
    x.values[:, :, 0] = net.drawn((512, 4), np.uint8)
    pairs = [(32, 32), (32, 32), (32, 32), (33, 32), (64, 64), (64, 65), (127, -128), (1, -1)]
    w[5, :8, :2], w[9, 8:16, 2:] = pairs, -np.array(pairs).clip(-127)
    w[12, 16:18] = -128
    net.integer_conv(x, net.filters(w.reshape(16, 512, 1, 1)))
    net.assert_right(run(bundle_of(net.built(), "x86-64-v3"), net.feeds, "x86-64-v3"))


def test_a_table_gives_what_the_operators_would_for_every_byte():
    net = QuantizedNet()
    activations = {
        "Tanh": np.tanh,
        "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "Erf": np.vectorize(math.erf),
    }
    for (kind, function), dtype in zip(activations.items(), ("int8", "uint8", "int8"), strict=True):
        x = net.activations(1, 16, 4, 4, dtype=dtype, scale=0.031)
        x.values.flat = np.arange(256)
        gate = net.quantize(net.op(kind, net.dequantize(x)), function(x.real))
        y = net.op("Mul", net.dequantize(x), net.dequantize(gate))
        net.expect_quantized(y, x.real * gate.real, dtype)
    with mock.patch.object(Backend, "kernel", autospec=True, side_effect=Backend.kernel) as asked:
        net.check()
    formulas = [call.args[1].source.formula for call in asked.call_args_list]
    assert [[step.op for step in each.steps].count("lookup") for each in formulas] == [1, 1, 1]
