"""The dataflow patterns: those that fold and lower, and the table for `MergeComposite`."""

from unittest import mock

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_passes
from tests.relay.support import batch_norm, calls, const, constants, conv, module_of, normal
from tvm_passes.fold.plan import Planner
from tvm_passes.relay.rewrites import LowerToScaleShift

X, W, BIAS = normal(1, 4, 6, 6), normal(4, 4, 3, 3), normal(4)
LAYERS = {
    "conv": lambda x: conv(x, W),
    "conv_transpose": lambda x: relay.nn.conv2d_transpose(x, const(W)),
    "dense": lambda x: relay.nn.dense(relay.nn.batch_flatten(x), const(normal(4, 144))),
}
BIASES = {
    "none": lambda y, _: y,
    "bias_add": lambda y, _: relay.nn.bias_add(y, const(BIAS)),
    "add": lambda y, rank: const(BIAS.reshape(4, *[1] * (rank - 2))) + y,
}


def layer_and_norm(kind, bias):
    rank = 2 if kind == "dense" else 4
    return module_of(lambda x: batch_norm(BIASES[bias](LAYERS[kind](x), rank), 4)[0], x=X)


@pytest.mark.parametrize("bias", BIASES)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_pattern_makes_each_local_fold(kind, bias):
    """Even with the planner's own search switched off."""
    module, fold = layer_and_norm(kind, bias), tvm_passes.FoldBatchNorm()
    with mock.patch.object(Planner, "_fold_the_rest"):
        folded = fold(module)
    assert [record.action for record in fold.report.batch_norms] == ["folded"]
    with mock.patch.object(Planner, "fold_into", return_value=None):
        tvm.ir.assert_structural_equal(folded, fold(module))


def test_a_pattern_lowers():
    module = module_of(lambda x: batch_norm(x, 4)[0], x=X)
    assert calls(tvm_passes.LowerBatchNorm()(module), "nn.batch_norm") == 0
    with mock.patch.object(LowerToScaleShift, "callback", lambda _, pre, post, node_map: post):
        assert calls(tvm_passes.LowerBatchNorm()(module), "nn.batch_norm") == 1


def test_a_layer_that_absorbs_from_both_sides_is_rounded_once():
    w = normal(40, 40, dtype=np.float16)
    y, first = batch_norm(relay.var("x", shape=(1, 40), dtype="float16"), 40, dtype=np.float16)
    y, second = batch_norm(relay.nn.dense(y, const(w)), 40, dtype=np.float16)
    folded = tvm_passes.FoldBatchNorm()(tvm.IRModule.from_expr(y))
    before, after = (norm(np.ones((1, 40))) - norm(np.zeros((1, 40))) for norm in (first, second))
    np.testing.assert_array_equal(constants(folded)[0], (after.T * w * before).astype(np.float16))


def composites(module):
    """Their names in order, and the module."""
    module, found = relay.transform.MergeComposite(tvm_passes.relay.patterns())(module), []
    relay.analysis.post_order_visit(module["main"], found.append)
    ops = (x.op for x in found if isinstance(x, relay.Call) and isinstance(x.op, relay.Function))
    return [op.attrs["Composite"].removeprefix("tvm_passes.") for op in ops], module


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_one_composite_before_folding_and_after(kind):
    module = layer_and_norm(kind, "bias_add")
    module = tvm.IRModule.from_expr(relay.nn.relu(module["main"].body))
    for each, name in (module, f"{kind}_batch_norm"), (tvm_passes.FoldBatchNorm()(module), kind):
        names, merged = composites(each)
        assert names == [name]
        assert isinstance(merged["main"].body.op, relay.Function)


@pytest.mark.parametrize("name", ["conv_add", "add_conv"])
def test_a_residual_goes_to_the_last_convolution_and_none_is_computed_twice(name):
    def block(x):
        shortcut = conv(x, W)
        y = conv(relay.sin(shortcut), W)
        return y + shortcut if name == "conv_add" else shortcut + y

    names, module = composites(module_of(block, x=X))
    assert names == ["conv", name]
    assert calls(module, "nn.conv2d") == 2


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        (lambda x: batch_norm(conv(x, W), 6, axis=2)[0], ["conv", "scale_shift"]),
        (lambda x: relay.nn.relu(x * const(X) + const(X)), ["scale_shift"]),
        (lambda x: relay.nn.conv2d(relay.cast(x, "int8"), const(W.astype("int8"))), []),
        (
            lambda x: relay.nn.max_pool2d(
                relay.tanh(relay.nn.instance_norm(x, *[const(BIAS)] * 2)), 2
            ),
            ["instance_norm", "pool"],
        ),
    ],
)
def test_the_checks_and_the_other_fusions(layers, names):
    assert composites(module_of(layers, x=X))[0] == names


def test_a_batch_norm_that_would_overflow_the_weights_is_not_claimed_with_them():
    def layers(x):
        parts = (const(np.full(4, n, np.float16)) for n in (6e4, 0, 0, 1e-3))
        return relay.nn.batch_norm(conv(x, W.astype(np.float16)), *parts)[0]

    assert composites(module_of(layers, x=X.astype(np.float16)))[0] == ["conv", "scale_shift"]


def test_the_passes_are_in_tvms_registry():
    @tvm.transform.module_pass(opt_level=0, required=["tvm_passes.FoldBatchNorm"])
    def after_folding(module, _):
        return module

    module = tvm.transform.Sequential([after_folding])(layer_and_norm("conv", "none"))
    assert (calls(module, "nn.batch_norm"), calls(module, "multiply")) == (0, 0)
    module = tvm.get_global_func("tvm_passes.LowerBatchNorm")()(layer_and_norm("conv", "none"))
    assert (calls(module, "nn.batch_norm"), calls(module, "multiply")) == (0, 1)
