"""The passes, on what only Relay can spell."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_passes
from tests.reference import windows
from tests.relay.support import (
    FOR_STOCK_KERNELS,
    HOST,
    batch_norm,
    calls,
    const,
    constants,
    laid_out,
    module_of,
    random,
    run,
)
from tests.support import assert_close
from tvm_passes.relay.graph import to_numpy, to_relay


def stock_run(module, **inputs):
    with tvm.transform.PassContext(opt_level=1, config=FOR_STOCK_KERNELS):
        return run(relay.build(module, HOST), **inputs)[0]


def folded(module, **options):
    fold = tvm_passes.FoldBatchNorm(**options)
    module = fold(module)
    assert [record.action for record in fold.report.batch_norms] == ["folded"]
    assert calls(module, "nn.batch_norm") == 0
    return module


@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize(
    ("data", "kernel"),
    [
        ("NCW", "OIW"),
        ("NWC", "WIO"),
        ("NCHW", "OIHW"),
        ("NHWC", "HWIO"),
        ("NCDHW", "OIDHW"),
        ("NDHWC", "DHWIO"),
    ],
)
def test_convs_in_each_layout(data, kernel, forward):
    plane, axis = data[1:].replace("C", ""), data.index("C")
    x, w, bias = random(2, 4, *[4] * len(plane)), random(4, 4, *[2] * len(plane)), random(4)

    def conv(x):
        op = getattr(relay.nn, f"conv{len(plane)}d")
        weights = const(laid_out(w, "OI" + plane, kernel))
        y = op(x, weights, data_layout=data, kernel_layout=kernel, kernel_size=w.shape[2:])
        return relay.nn.bias_add(y, const(bias), axis)

    stored = laid_out(x, "NC" + plane, data)
    variable = relay.var("x", shape=stored.shape)
    y, norm = batch_norm(variable if forward else conv(variable), 4, axis)
    module = folded(tvm.IRModule.from_expr(conv(y) if forward else y))
    assert calls(module, "nn.bias_add") == 1
    want = windows.conv(norm(x), w, bias) if forward else norm(windows.conv(x, w, bias))
    assert_close(stock_run(module, x=stored), laid_out(want, "NC" + plane, data))


@pytest.mark.parametrize(("rank", "groups"), [(1, 1), (2, 1), (2, 2), (3, 1)])
def test_transposed_convs(rank, groups):
    x, w = random(1, 4, *[3] * rank), random(4, 4 // groups, *[2] * rank)
    op = getattr(relay.nn, f"conv{rank}d_transpose")
    sizes = {"groups": groups, "channels": 4, "kernel_size": [2] * rank}
    y = op(relay.var("x", shape=x.shape), const(w), [2] * rank, **sizes)
    y, norm = batch_norm(y, 4)
    want = norm(windows.conv_transpose(x, w, strides=[2] * rank, group=groups))
    assert_close(stock_run(folded(tvm.IRModule.from_expr(y)), x=x), want)


@pytest.mark.parametrize(
    ("data", "kernel", "shape"),
    [("NCHW", "OIHW", (6, 1)), ("NCHW", "OIHW", (3, 2)), ("NHWC", "HWOI", (3, 2))],
)
def test_each_spelling_of_a_depthwise_multiplier(data, kernel, shape):
    x, w = random(1, 3, 5, 5), random(6, 1, 2, 2)
    stored, weights = laid_out(x, "NCHW", data), laid_out(w.reshape(*shape, 2, 2), "OIHW", kernel)
    sizes = {"channels": 6, "kernel_size": (2, 2)} if shape == (3, 2) else {}
    options = {"groups": 3, "data_layout": data, "kernel_layout": kernel} | sizes
    y = relay.nn.conv2d(relay.var("x", shape=stored.shape), const(weights), **options)
    y, norm = batch_norm(y, 6, data.index("C"))
    want = laid_out(norm(windows.conv(x, w, group=3)), "NCHW", data)
    assert_close(stock_run(folded(tvm.IRModule.from_expr(y)), x=stored), want)


@pytest.mark.parametrize("options", [{}, {"scale": False}, {"center": False}])
def test_dense_with_weights_as_params(options):
    x, w = random(2, 5), random(3, 5)
    y = relay.nn.dense(relay.var("x", shape=x.shape), relay.var("w", shape=w.shape))
    y, norm = batch_norm(y, 3, -1, **options)
    module, fold = tvm.IRModule.from_expr(y), tvm_passes.FoldBatchNorm()
    fold(module)
    assert "not constant" in fold.report.batch_norms[0].reason
    module = folded(module, params={"w": tvm.nd.array(w)})
    assert [var.name_hint for var in module["main"].params] == ["x"]
    assert_close(stock_run(module, x=x), norm(x.astype(float) @ w.T))
    with pytest.raises(tvm_passes.Error, match=r"'w' a float32\(5, 3\)"):
        tvm_passes.FoldBatchNorm({"w": w.T})(tvm.IRModule.from_expr(y))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_weights_keep_their_dtype(dtype):
    w = random(3, 5, dtype=dtype)
    x = relay.var("x", shape=(2, 5), dtype=w.dtype.name)
    y, norm = batch_norm(relay.nn.dense(x, to_relay(w)), 3, dtype=dtype)
    bias_add = folded(tvm.IRModule.from_expr(y))["main"].body
    shift = norm(np.zeros((1, 3)))
    want = (norm(w.T.astype(float)) - shift).T
    assert_close(to_numpy(bias_add.args[0].args[1].data), want, ml_dtypes.finfo(dtype).eps * 2)
    assert bias_add.checked_type.dtype == w.dtype.name


def test_in_a_sequential_through_lets_and_branches():
    x, w = random(2, 3), random(3, 3)
    variable, shared = relay.var("x", shape=x.shape), relay.var("shared")
    one, norm = batch_norm(relay.nn.dense(shared, const(w)), 3)
    other, _ = batch_norm(relay.nn.relu(shared), 3)
    body = relay.If(relay.var("first", shape=(), dtype="bool"), one, other)
    module = tvm.IRModule.from_expr(relay.Let(shared, -variable, body))
    fold, lower = tvm_passes.FoldBatchNorm(), tvm_passes.LowerBatchNorm()
    module = tvm.transform.Sequential([fold, relay.transform.InferType(), lower])(module)
    assert [record.action for record in fold.report.batch_norms] == ["folded", "kept"]
    assert [record.action for record in lower.report.batch_norms] == ["lowered"]
    assert (calls(module, "nn.batch_norm"), calls(module, "multiply")) == (0, 1)
    main = relay.create_executor("vm", module, target=HOST).evaluate()
    for first, want in (True, -x @ w.T), (False, 0 * x):
        assert_close(main(x=x, first=np.array(first)).numpy(), norm(want.astype(float)))


def test_statistics_that_arrive_at_run_time():
    inputs = {"x": random(2, 3, 4)} | {k: random(3) + i for i, k in enumerate("gbmv")}
    module = module_of(lambda **a: relay.nn.batch_norm(*a.values())[0], **inputs)
    module = tvm_passes.LowerBatchNorm()(module)
    x, g, b, m, v = (a.astype(float).reshape(-1, 1) if a.ndim == 1 else a for a in inputs.values())
    assert calls(module, "nn.batch_norm") == 0
    assert_close(stock_run(module, **inputs), (x - m) / np.sqrt(v + 1e-5) * g + b)


def test_folded_parameters_are_gone():
    y, _ = batch_norm(relay.nn.dense(relay.var("x", shape=(2, 5)), const(random(3, 5))), 3)
    assert [a.shape for a in constants(folded(tvm.IRModule.from_expr(y)))] == [(3, 5), (3,)]


@pytest.mark.parametrize(
    ("variance", "axis", "cause"),
    [([1, -1, 1], 1, "negative"), ([1, 1], 1, "variance"), ([1, 1, 1], 5, "axis")],
)
def test_bad_input_names_the_layer(variance, axis, cause):
    parts = [const(random(3))] * 3 + [const(np.array(variance, "float32"))]
    y = relay.nn.batch_norm(relay.var("x", shape=(2, 3)), *parts, axis)[0]
    with pytest.raises(tvm_passes.Error, match=f"batch_norm_0.*{cause}"):
        tvm_passes.FoldBatchNorm()(tvm.IRModule.from_expr(y))
