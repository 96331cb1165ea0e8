"""FoldBatchNorm and LowerBatchNorm in someone else's build: stock TVM compiles what they leave."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.op import nn

from tests.reference import interpreter, windows
from tests.support import assert_close, calls, const, function_of, run_main
from tvm_passes import Error, FoldBatchNorm, LowerBatchNorm


@pytest.fixture
def random():
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: rng.uniform(0.5, 1.5, shape).astype(dtype)


def batch_norm(x, vectors, axis=1, **options):
    vectors = [const(v) if isinstance(v, np.ndarray) else v for v in vectors]
    return nn.batch_norm(x, *vectors, axis, training=False, **options)[0]


def normalized(x, vectors, axis=1):
    x, *vectors = (np.asarray(v, np.float64) for v in (x, *vectors))
    return np.moveaxis(interpreter.batch_norm(np.moveaxis(x, axis, 1), *vectors), 1, axis)


def run(module, *arrays):
    return run_main(tvm.compile(module, "llvm"), *arrays)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("biased", [False, True])
def test_folds_into_a_grouped_dilated_conv(random, rank, biased):
    x, w, stats = random(2, 4, *[6] * rank), random(6, 2, *[2] * rank), random(4, 6)
    bias = random(6) * biased

    def build(x):
        y = getattr(nn, f"conv{rank}d")(x, const(w), dilation=2, groups=2)
        return batch_norm(
            y + relax.op.reshape(const(bias), [6, *[1] * rank]) if biased else y, stats
        )

    fold = FoldBatchNorm()
    module = fold(function_of(build, x=x))
    assert [record.action for record in fold.report.batch_norms] == ["folded"]
    assert [calls(module, op) for op in ("nn.batch_norm", "multiply", "add")] == [0, 0, 1]
    y = windows.conv(x.astype(float), w, bias, dilations=[2] * rank, group=2)
    assert_close(run(module, x), normalized(y, stats))


@pytest.mark.parametrize(("axis", "action"), [(-1, "folded"), (1, "kept")])
def test_channels_last_folds_only_on_its_own_axis(random, axis, action):
    x, w, stats = random(1, 4, 4, 4), random(1, 1, 4, 4), random(4, 4)
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    fold = FoldBatchNorm()
    module = fold(
        function_of(lambda x: batch_norm(nn.conv2d(x, const(w), **layouts), stats, axis % 4), x=x)
    )
    assert fold.report.batch_norms[0].action == action
    assert_close(run(module, x), normalized(x.astype(float) @ w[0, 0], stats, axis))


def test_an_add_that_is_not_per_channel_is_no_bias(random):
    x, w, row, stats = random(1, 4, 4, 4), random(4, 4, 1, 1), random(4), random(4, 4)
    fold = FoldBatchNorm()
    module = fold(
        function_of(lambda x: batch_norm(nn.conv2d(x, const(w)) + const(row), stats), x=x)
    )
    assert fold.report.batch_norms[0].action == "kept"
    assert_close(run(module, x), normalized(windows.conv(x.astype(float), w) + row, stats))


def test_a_float32_bias_after_float16_weights_stays_float32(random):
    x, w = np.ones((1, 1, 4), np.float16), np.ones((2, 1, 1), np.float16)
    stats = [np.ones(2, np.float32), random(2), random(2), np.full(2, 1 - 1e-5, np.float32)]
    module = function_of(
        lambda x: batch_norm(nn.conv1d(x, const(w), out_dtype="float32"), stats), x=x
    )
    module = FoldBatchNorm()(module)
    assert calls(module, "nn.batch_norm") == 0
    assert_close(run(module, x), normalized(np.ones((1, 2, 4)), stats))


def test_with_nothing_to_fold_the_module_is_as_it_was(random):
    module = function_of(lambda x: batch_norm(nn.relu(x), random(4, 3)), x=random(2, 3))
    fold = FoldBatchNorm()
    assert tvm_ffi.structural_equal(fold(module), module)
    assert "relu" in fold.report.batch_norms[0].reason


@pytest.mark.parametrize("form", ["by-name", "detached"])
def test_params_are_bound(random, form):
    x, w, stats = random(1, 2, 5), random(3, 2, 1), random(4, 3)
    module = function_of(lambda x, w: batch_norm(nn.conv1d(x, w), stats), x=x, w=w)
    fold = FoldBatchNorm({"w": w} if form == "by-name" else {"main": [tvm.runtime.tensor(w)]})
    module = fold(module)
    assert calls(module, "nn.batch_norm") == 0
    assert_close(run(module, x), normalized(windows.conv(x.astype(float), w), stats))


@pytest.mark.parametrize(
    ("params", "message"),
    [({"v": np.ones(1)}, "'v', which is no parameter"), ({"x": np.ones(7)}, "gives 'x' a float64")],
)
def test_bad_params(random, params, message):
    with pytest.raises(Error, match=message):
        FoldBatchNorm(params)(function_of(lambda x: nn.relu(x), x=random(2)))


@pytest.mark.parametrize(("shape", "axis"), [((5,), 0), ((2, 5), 1), ((2, 3, 5, 2, 2), 2)], ids=str)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_lowering_at_any_rank_and_axis(random, shape, axis, dtype):
    x, stats = random(*shape, dtype=dtype), random(4, 5, dtype=dtype)
    module = LowerBatchNorm()(
        function_of(lambda x: batch_norm(x, stats, axis, epsilon=float(np.float32(1e-5))), x=x)
    )
    assert [calls(module, op) for op in ("nn.batch_norm", "multiply", "add")] == [0, 1, 1]
    assert_close(run(module, x), normalized(x[None], stats, axis + 1)[0])


def test_a_missing_gamma_and_beta_count_as_one_and_zero(random):
    x, (gamma, beta, mean, variance) = random(2, 3), random(4, 3)
    want = normalized(x, [np.ones(3), np.zeros(3), mean, variance])

    def build(x, m=mean):
        return batch_norm(x, [gamma, beta, m, variance], scale=False, center=False)

    assert_close(run(LowerBatchNorm()(function_of(build, x=x)), x), want)
    assert_close(run(LowerBatchNorm()(function_of(build, x=x, m=mean)), x, mean), want)


def test_both_passes_in_a_sequential_with_a_symbolic_batch(random):
    x, w, first, second = random(3, 2, 5), random(4, 2, 1), random(4, 4), random(4, 4)
    ty = relax.TensorType([tvm.tirx.Var("n", "int64"), 2, 5], "float32")
    module = function_of(
        lambda x: batch_norm(nn.relu(batch_norm(nn.conv1d(x, const(w)), first)), second), x=ty
    )
    passes = [FoldBatchNorm(), LowerBatchNorm()]
    module = tvm.transform.Sequential(passes)(module)
    actions = [[record.action for record in p.report.batch_norms] for p in passes]
    assert actions == [["folded", "kept"], ["lowered"]]
    y = normalized(windows.conv(x.astype(float), w), first)
    assert_close(run(module, x), normalized(np.maximum(y, 0), second))


def test_an_unknown_policy():
    with pytest.raises(Error, match="'keep' or 'repair'"):
        FoldBatchNorm(zero_variance="fix")
