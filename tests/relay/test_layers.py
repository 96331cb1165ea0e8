"""Our convolutions and dense layers on Relay, and those that stay Relay's own."""

from unittest import mock

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relay
from tvm.runtime.vm import VirtualMachine

import tvm_passes
from tests import strategies
from tests.reference import interpreter, windows
from tests.relay.support import (
    FOR_STOCK_KERNELS,
    HOST,
    build,
    const,
    conv,
    kernels,
    laid_out,
    module_of,
    normal,
    run,
    stored,
)
from tests.support import assert_close, pretending

fewer = settings(max_examples=settings().max_examples // 2)
explicit_windows = strategies.windows(pads_inside_kernel=True).filter(lambda w: "pads" in w[2])


def ours(library):
    """The kernels that do more than change the layout, if they are all ours."""
    names = [
        name
        for name in kernels(library)
        if name not in ("__nop", "tvm_passes_relayout", "transpose")
    ]
    assert all(name.startswith("tvm_passes_") for name in names), names
    return [name.removeprefix("tvm_passes_") for name in names]


@fewer
@given(
    window=explicit_windows,
    layouts=st.sampled_from([("NC{}", "OI{}"), ("N{}C", "{}IO"), ("N{}C", "O{}I")]),
    groups=st.sampled_from([1, 1, 2, 20]),
    depth=strategies.channels,
    width=strategies.channels,
    dtype=strategies.dtypes,
    machine=strategies.machines,
    is_constant=st.sampled_from([True, True, False]),
)
def test_any_convolution(window, layouts, groups, depth, width, dtype, machine, is_constant):
    (plane, kernel, a), rank = window, len(window[0])
    data, order = (each.format("DHW"[-rank:]) for each in layouts)
    depth, width = (1, 1 + width % 2) if groups == 20 else (depth, width)
    x = normal(2, groups * depth, *plane, dtype=dtype)
    w, bias = (
        normal(groups * width, depth, *kernel, dtype=dtype),
        normal(groups * width, dtype=dtype),
    )
    inputs = {"x": stored(x, data), "w": laid_out(w, "OI" + "DHW"[-rank:], order)}

    def layer(x, w):
        geometry = a["strides"], a["pads"], a["dilations"], groups, len(bias), kernel
        y = getattr(relay.nn, f"conv{rank}d")(x, w, *geometry, data, order)
        return relay.nn.relu(relay.nn.bias_add(y, const(bias), data.index("C")))

    module = module_of(layer, **inputs)
    with pretending(machine):
        library, report = build(module, {"w": inputs.pop("w")} if is_constant else None)
    assert report.warnings == ()
    assert not is_constant or len(ours(library)) == 1
    want = windows.conv(x.astype(float), w.astype(float), bias, group=groups, **a).clip(0)
    assert_close(run(library, **inputs)[0], stored(want, data))


@fewer
@given(
    window=explicit_windows,
    is_last=st.booleans(),
    groups=st.sampled_from([1, 1, 2]),
    depth=st.sampled_from([1, 3, 16]),
    width=st.sampled_from([1, 5, 16]),
    more=st.integers(0, 2),
    machine=strategies.machines,
)
def test_any_transposed_convolution(window, is_last, groups, depth, width, more, machine):
    (plane, kernel, a), letters = window, "DHW"[-len(window[0]) :]
    data, order = (f"N{letters}C", f"{letters}OI") if is_last else (f"NC{letters}", f"IO{letters}")
    x, w = normal(2, groups * depth, *plane), normal(groups * depth, width, *kernel)
    more = [more % stride for stride in a["strides"]]

    def layer(x):
        op = getattr(relay.nn, f"conv{len(plane)}d_transpose")
        geometry = a["strides"], a["pads"], a["dilations"], groups, groups * width, kernel
        return op(x, const(laid_out(w, f"IO{letters}", order)), *geometry, data, order, "", more)

    with pretending(machine):
        library, _ = build(module_of(layer, x=stored(x, data)))
    assert len(ours(library)) == 1
    want = windows.conv_transpose(x.astype(float), w, group=groups, output_padding=more, **a)
    assert_close(run(library, x=stored(x, data))[0], stored(want, data))


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ((1, 37), lambda x, w: relay.nn.dense(x, w)),
        ((2, 5, 37), lambda x, w: relay.nn.dense(x, w)),
        ((9, 37), lambda x, w: relay.nn.matmul(x, w, transpose_b=True)),
        ((9, 37), lambda x, w: relay.nn.matmul(x, relay.transpose(w))),
    ],
)
@pytest.mark.parametrize("is_constant", [True, False])
def test_dense_layers(shape, layer, is_constant):
    inputs, bias = {"x": normal(*shape), "w": normal(21, 37)}, normal(21)
    want = np.tanh(inputs["x"].astype(float) @ inputs["w"].T + bias)
    module = module_of(lambda x, w: relay.tanh(layer(x, w) + const(bias)), **inputs)
    library, _ = build(module, {"w": inputs.pop("w")} if is_constant else None)
    # Tokens are computed in blocks, as on Relax, and so are copied at the end.
    copies = ["tvm_passes_relayout"] * (is_constant and len(shape) > 2)
    assert kernels(library)[not is_constant :] == ["tvm_passes_dense", *copies]
    assert_close(run(library, **inputs)[0], want)


@pytest.mark.parametrize(("layout", "opt_level"), [("NCHW", 3), ("NHWC", 3), ("NCHW", 0)])
def test_a_residual_block_is_three_kernels_and_stays_blocked(layout, opt_level):
    x = normal(1, 32, 20, 20)
    weights = normal(32, 32, 3, 3) / 17, normal(32, 1, 3, 3), normal(32, 32, 1, 1) / 6

    def block(x):
        first = relay.nn.relu(conv(x, weights[0], layout))
        y = relay.clip(conv(first, weights[1], layout, groups=32), 0, 6)
        return relay.nn.relu(conv(y, weights[2], layout) + first)

    with pretending("avx2"):
        library, _ = build(module_of(block, x=stored(x, layout)), opt_level=opt_level)
    assert ours(library) == ["winograd", "depthwise", "conv"]
    assert "tvm_passes_relayout" not in kernels(library)[1:-1]
    first = windows.conv(x.astype(float), weights[0], pads=[1] * 4).clip(0)
    y = windows.conv(first, weights[1], group=32, pads=[1] * 4).clip(0, 6)
    want = (windows.conv(y, weights[2]) + first).clip(0)
    assert_close(run(library, x=stored(x, layout))[0], stored(want, layout))


def test_a_depthwise_multiplier_along_the_input_channels():
    x, w = normal(1, 3, 5, 5), normal(6, 1, 2, 2)
    options = {"channels": 6, "kernel_size": (2, 2), "data_layout": "NHWC", "kernel_layout": "HWOI"}
    weights = const(laid_out(w.reshape(3, 2, 2, 2), "OIHW", "HWOI"))
    module = module_of(
        lambda x: relay.nn.conv2d(x, weights, groups=3, **options), x=stored(x, "NHWC")
    )
    library, _ = build(module)
    assert ours(library) == ["depthwise"]
    want = windows.conv(x.astype(float), w, group=3)
    assert_close(run(library, x=stored(x, "NHWC"))[0], stored(want, "NHWC"))


def test_tensorflows_spelling_of_a_dilation_is_one_kernel():
    x, w = normal(1, 4, 8, 8), normal(5, 4, 3, 3)

    def layer(x):
        y = conv(relay.nn.space_to_batch_nd(x, [2, 2], [[2, 2], [2, 2]]), w, "NHWC", pad=0)
        return relay.nn.batch_to_space_nd(y, [2, 2], [[0, 0], [0, 0]])

    library, _ = build(module_of(layer, x=stored(x, "NHWC")))
    assert ours(library) == ["conv"]
    want = windows.conv(x.astype(float), w, pads=[2] * 4, dilations=[2, 2])
    assert_close(run(library, x=stored(x, "NHWC"))[0], stored(want, "NHWC"))


X, W = normal(1, 4, 6, 6), normal(4, 4, 3, 3)
SIZES = {"channels": 4, "kernel_size": (3, 3)}
WANT = windows.conv(X.astype(float), W, pads=[1] * 4)


def test_convolutions_can_be_turned_off():
    library, report = build(module_of(lambda x: conv(x, W), x=X), convolutions=False)
    assert "nn_contrib_conv2d_NCHWc" in kernels(library)
    assert report.warnings == ()
    assert_close(run(library, x=X)[0], WANT)


def in_int8(x):
    y = relay.nn.conv2d(
        relay.cast(x, "int8"), const((3 * W).astype("int8")), out_dtype="int32", **SIZES
    )
    return relay.cast(y, "float32")


def quantized(x):
    zero, one = relay.const(0), relay.const(1.0)
    weights = const((3 * W).astype("int8"))
    return relay.qnn.conv2d(relay.cast(x, "int8"), weights, zero, zero, one, one, (3, 3), 4)


def in_blocks(x):
    x, w = relay.layout_transform(x, "NCHW", "NCHW4c"), const(W.reshape(1, 1, 3, 3, 4, 4))
    options = {"data_layout": "NCHW4c", "kernel_layout": "OIHW4i4o"}
    return relay.nn.conv2d(x, w, **SIZES, **options)


DECLINED = {
    "no kernel for int32 with int8": in_int8,
    "quantized": quantized,
    "NCHW4c with OIHW4i4o": in_blocks,
    "float32 with float64": lambda x: relay.nn.conv2d(x, const(W), out_dtype="float64", **SIZES),
    "weights are not constants": lambda x: relay.nn.conv2d_transpose(
        x, relay.transpose(x, (1, 0, 2, 3))
    ),
    "OIW weights disagrees": lambda x: relay.nn.conv1d_transpose(
        relay.reshape(x, (1, 4, 36)), const(W[..., 0]), kernel_layout="OIW"
    ),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_layer_that_we_cannot_take_is_built_as_stock_would(reason):
    # For a CPU with VNNI, stock's int8 kernel calls an intrinsic in a way that this LLVM aborts on.
    module, target = module_of(DECLINED[reason], x=X), tvm_passes.target("x86-64-v3")
    library, report = build(module, target=target, config=FOR_STOCK_KERNELS)
    with tvm.transform.PassContext(opt_level=3, config=FOR_STOCK_KERNELS):
        stock = relay.build(module, target)
    (warning,) = report.warnings
    assert reason in warning
    assert kernels(library) == kernels(stock)
    np.testing.assert_array_equal(run(library, x=X)[0], run(stock, x=X)[0])


def test_layers_in_branches_read_a_tensor_from_outside_them():
    def layers(x, choice):
        shared = relay.nn.relu(conv(x, W))
        return relay.If(choice, conv(shared, W) + shared, relay.nn.max_pool2d(shared, 3, padding=1))

    with tvm_passes.relay.PassContext(opt_level=3):
        executable = relay.vm.compile(module_of(layers, x=X, choice=np.array(True)), HOST)
    assert all("tvm_passes" in name for name in executable.primitive_ops)
    shared, pads = WANT.clip(0), [1] * 4
    branches = (
        windows.max_pool(shared, [3, 3], pads=pads),
        windows.conv(shared, W, pads=pads) + shared,
    )
    for choice, want in zip((False, True), branches, strict=True):
        assert_close(VirtualMachine(executable, tvm.cpu()).run(X, np.array(choice)).numpy(), want)


def test_a_group_norm_is_a_kernel():
    gamma = normal(4)
    module = module_of(
        lambda x: relay.nn.group_norm(conv(x, W), const(gamma), const(gamma), 2), x=X
    )
    library, _ = build(module)
    assert ours(library) == ["conv", "instance_norm"]
    groups = interpreter.instance_norm(WANT.reshape(1, 2, -1), np.ones(2), np.zeros(2))
    assert_close(run(library, x=X)[0], (groups.reshape(WANT.shape) + 1) * gamma[:, None, None])


def test_a_symbolic_batch_is_left_to_relay():
    module = tvm.IRModule.from_expr(conv(relay.var("x", shape=(relay.Any(), 4, 6, 6)), W))
    with tvm_passes.relay.PassContext(opt_level=3, config=FOR_STOCK_KERNELS) as context:
        main = relay.create_executor("vm", module, target=HOST).evaluate()
    assert "(1, the first being 'conv2d_0') are left to TVM: a shape is symbolic" in "".join(
        context.report.warnings
    )
    assert_close(main(X).numpy(), WANT)


@pytest.mark.parametrize(
    "broken", ["relay.batch_norm.Planner", "relay.claim.layers.held", "relay.claim.passes.plan"]
)
def test_a_fault_of_ours_is_a_warning_and_the_build_is_right(broken):
    fault = mock.patch(f"tvm_passes.{broken}", side_effect=IndexError("on purpose"))
    with fault, pytest.warns(UserWarning, match="on purpose"):
        library, report = build(module_of(lambda x: conv(x, W), x=X))
    assert [warning for warning in report.warnings if warning.endswith(": on purpose")]
    assert_close(run(library, x=X)[0], WANT)
