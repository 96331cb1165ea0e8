"""Attention, products, norms and views: the right values, from the same kernels as on Relax."""

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relay
from tvm.relay.backend import Executor
from tvm.runtime.executor import AotModule
from tvm.runtime.vm import VirtualMachine

import tvm_passes
from tests import reference, strategies
from tests.cases.tokens import CASES
from tests.relay.random_tokens import random_chain
from tests.relay.support import FOR_STOCK_KERNELS, HOST, build, imported, run
from tests.relay.tensors import TORCH, Model, names
from tests.support import assert_close, inputs_for, pretending


def layers(kernels):
    return " ".join(name for name in kernels if name != "relayout")


@pytest.fixture(autouse=True)
def _the_same_tiles_on_any_cpu():
    with pretending("avx2"):
        yield


@pytest.mark.parametrize(
    "name",
    [
        "vit_block",
        "a_layer_norm_over_channels_that_is_spelled_out",
    ],
)
def test_through_the_onnx_frontend(name):
    """Only some of the cases, since that frontend builds a dozen kernels for each MatMul."""
    case = CASES[name]()
    (library, _), inputs = build(*imported(case.model)), inputs_for(case.model)
    assert layers(names(library)).split() == case.kernels
    assert_close(*run(library, **inputs), *reference.evaluate(case.model, inputs))


def test_a_block_as_the_pytorch_frontend_spells_it():
    g = Model()
    x = g.input(2, 11, 16)
    heads = g.linear(g.layer_norm(x), 48).reshape(2, 11, 3, 2, 8).transpose(2, 0, 3, 1, 4)
    q, k, v = (heads.take(0, i) for i in range(3))
    causal = (q @ k.swapped() / 8**0.5).where(g.given(np.tri(11, dtype=bool)), -np.inf)
    arguments = [q.expr, k.expr, v.expr, None, 0.0, True]
    y = TORCH.scaled_dot_product_attention(arguments, [g.dtype] * 3)
    y = x.then(y, (causal.softmax() @ v).value).transpose(0, 2, 1, 3).reshape(2, 11, 16)
    y = x + g.linear(y, 16).gelu()
    assert g.check(y) == ["layer_norm", "dense", "attention", "dense", "relayout"]


def _zeroed_if_nan(weights, _):
    return relay.isnan(weights.expr)


def _zeroed_if_all_masked(_, scores):
    is_seen = relay.logical_not(relay.equal(scores.expr, relay.const(-np.inf)))
    seen = relay.max(relay.cast(is_seen, "int64"), -1, keepdims=True)
    return relay.equal(seen, relay.const(0, "int64"))


@pytest.mark.parametrize("test", [None, _zeroed_if_nan, _zeroed_if_all_masked])
def test_a_bias_and_a_mask_that_hides_all_from_one_query(test):
    """That query's result is NaN, unless the model makes its weights 0."""
    g, mask = Model(), np.tri(5, 9, -1, dtype=bool)
    q, k, v = g.input(2, 5, 8), g.input(2, 9, 8), g.input(2, 9, 4)
    scores = q.batch_matmul(k, False, True) + g.constant(2, 5, 9)
    weights = (scores := scores.where(g.given(mask), -np.inf)).softmax()
    assert np.isnan(weights.value).any(-1).tolist() == [[True] + [False] * 4] * 2
    if test:
        zeroed = relay.where(test(weights, scores), relay.const(0.0), weights.expr)
        weights = weights.then(zeroed, np.nan_to_num(weights.value))
    assert layers(g.check(weights.batch_matmul(v, False, False))) == "attention"


def test_weights_that_are_an_output_too_keep_their_softmax():
    g = Model()
    weights = (g.input(2, 5, 8) @ g.input(2, 8, 9)).softmax()
    assert layers(g.check(weights @ g.input(2, 9, 4), weights)) == "matmul softmax matmul"


def test_batch_matmul_with_each_pair_of_transposes_and_a_shared_operand():
    g = Model()
    y = g.input(3, 5, 7).batch_matmul(g.input(3, 7, 9), False, False)
    y = y.batch_matmul(g.constant(3, 5, 4), True, False)
    y = y.batch_matmul(g.input(1, 6, 4), False, True)
    y = g.input(1, 6, 10).batch_matmul(y, True, True)
    assert g.check(y) == ["matmul"] * 4 + ["relayout"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_norms_and_softmaxes_along_any_axis(dtype):
    g = Model(dtype=dtype)
    x = g.input(2, 5, 13)
    length = (x * x).reduced("sum", 2).apply("sqrt").apply("maximum", 2**-10)
    kernels = g.check(g.layer_norm(x), g.layer_norm(x, 1), x.softmax(1), x / length)
    assert layers(kernels) == "layer_norm layer_norm softmax l2_norm"


@pytest.mark.parametrize("kind", ["unbiased", "about another mean"])
def test_another_variance_makes_no_layer_norm(kind):
    x = (g := Model()).input(3, 16)
    centre = x.reduced("mean" if kind == "unbiased" else "max", 1)
    variance = relay.variance(x.expr, 1, True, unbiased=kind == "unbiased", with_mean=centre.expr)
    squares = ((x.value - centre.value) ** 2).sum(1, keepdims=True)
    variance = x.then(variance, squares / (15 if kind == "unbiased" else 16))
    assert "layer_norm" not in g.check((x - x.reduced("mean", 1)) / variance.apply("sqrt"))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_convnext_block_copies_only_its_output(layout):
    g, is_first = Model(), layout == "NCHW"
    x = g.conv(g.input(*(1, 3, 4, 5) if is_first else (1, 4, 5, 3)), layout, 16)
    y = g.conv(x, layout, 16, 3, groups=16)
    y = g.layer_norm(y.transpose(0, 2, 3, 1) if is_first else y)
    linear = g.linear if is_first else g.dense
    y = linear(linear(y, 24).gelu(), 16) * g.constant(16)
    y = g.conv(x + (y.transpose(0, 3, 1, 2) if is_first else y), layout, 8)
    assert " ".join(g.check(y)) == "conv depthwise layer_norm dense dense conv relayout"


def test_a_channels_last_layer_is_ours_though_relay_reads_a_view_of_it():
    g = Model()
    y = (
        g.conv(g.input(1, 4, 5, 3), "NHWC", 16)
        .rolled(1, 1)
        .resized("NHWC", (4, 8), "align_corners")
    )
    kernels = g.check(y.transpose(3, 1, 2, 0).apply("sin"))
    assert [name for name in kernels if "relay" not in name] == ["conv", "resample", "resample"]


@pytest.mark.parametrize("executor", ["aot", "vm"])
def test_the_other_executors(executor, tmp_path):
    g = Model()
    x = g.dense(g.layer_norm(g.input(1, 9, 8)), 8)
    y = (x @ x.swapped()).softmax() @ x
    module, inputs = g.module(y), g.arrays()
    with tvm_passes.relay.PassContext(opt_level=3):
        if executor == "vm":
            built = relay.vm.compile(module, HOST)
        else:
            built = relay.build(module, HOST, executor=Executor("aot"))
    if executor == "vm":
        called, got = built.primitive_ops, VirtualMachine(built, tvm.cpu()).run(**inputs)
    else:
        built.export_library(path := str(tmp_path / "model.so"))
        running = AotModule(tvm.runtime.load_module(path)["default"](tvm.cpu()))
        running.set_input(**inputs)
        running.run()
        called, got = [*built.function_metadata.keys()], running.get_output(0)
    for kernel in "layer_norm", "dense", "attention":
        assert sum(f"tvm_passes_{kernel}" in name for name in called) == 1
    assert_close(got.numpy(), y.value)


def test_products_and_rows_stay_relays_with_its_convolutions():
    g = Model()
    y = (g.input(2, 4, 8) @ g.input(2, 8, 4)).softmax()
    assert all(name.startswith("relay.") for name in g.check(y, convolutions=False))


@settings(max_examples=settings().max_examples // 6)
@given(st.integers(0, 2**32), strategies.machines)
def test_random_chains(seed, machine):
    g, outputs = random_chain(seed, length=6)
    with pretending(machine):
        kernels = g.check(*outputs, tolerance=1e-4, config=FOR_STOCK_KERNELS)
    assert not any("held" in name for name in kernels)
