"""The planner by itself, on graphs written by hand."""

from dataclasses import replace

import numpy as np
import pytest

from tvm_passes import Error
from tvm_passes.fold.affine import Statistics
from tvm_passes.fold.graph import BatchNorm, Linear, Node
from tvm_passes.fold.plan import plan
from tvm_passes.fold.weights import Weights, output_channels


def statistics(gamma=(4, -6), beta=(1, 1), mean=(1, 2), variance=(4, 9), epsilon=0.0):
    """By default, a scale of (2, -2) and a shift of (-1, 5)."""
    return Statistics(*(np.array(v, float) for v in (gamma, beta, mean, variance)), epsilon)


def layer(kernel=((1, 2), (3, 4)), dtype=np.float32):
    kernel = np.array(kernel, dtype)
    weights = Weights(kernel, np.array([10, 20], dtype), output_channels(kernel.shape, 0, 1))
    return Linear("conv", "conv2d", users=1, axis=1, weights=weights)


def norm(source=0, name="bn", **given):
    return BatchNorm(name, "BatchNorm", 1, source, 1, statistics(**given), training=False)


def decide(*nodes, fold=True, lower=True, zero_variance="keep"):
    return plan(dict(enumerate(nodes)), fold=fold, lower=lower, zero_variance=zero_variance)


def test_a_layer_absorbs_the_scale_and_shift():
    decided = decide(layer(), norm())
    assert decided.weights[0].kernel.tolist() == [[2, 4], [-6, -8]]
    assert decided.weights[0].bias.tolist() == [19, -35]
    assert decided.report.to_dict()["batch_norms"] == [
        {"name": "bn", "action": "folded", "into": ["conv"], "reason": "", "dead_channels": []}
    ]


def test_two_in_a_row_are_rounded_once():
    third, triple = ({"gamma": (g, g), "variance": (1, 1)} for g in (1 / 3, 3))
    kernel = np.random.default_rng(0).uniform(1, 2, (2, 50)).astype(np.float16)
    decided = decide(layer(kernel, np.float16), norm(**third), norm(1, **triple))
    np.testing.assert_array_equal(decided.weights[0].kernel, kernel, strict=True)
    assert decided.removed == {1, 2}


def test_one_that_is_lowered_absorbs_the_next():
    decided = decide(Node("x", "input", 1), norm(name="first"), norm(1, name="second"))
    assert decided.lowered[1].scale.tolist() == [4, 4]
    assert decided.lowered[1].shift.tolist() == [-3, -5]
    assert decided.report.batch_norms[1].into == ("first",)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ((Node("x", "relu", 1), norm()), "follows relu 'x'"),
        ((replace(layer(), users=2), norm()), "another user"),
        ((replace(layer(), axis=3), norm()), "over axis 3"),
        ((replace(layer(), weights=None), norm()), "weights of conv2d 'conv' are not constants"),
        ((layer(), replace(norm(), statistics=None)), "statistics are not constants"),
        ((layer([[1, 4e4], [1, 1]], np.float16), norm()), "not be finite in float16"),
        ((layer(dtype=np.float16), norm(beta=(1e5, 0))), "not be finite in float16"),
        ((layer(dtype=np.float16), norm(gamma=(1, 1e-7))), "channel 1 would underflow"),
    ],
)
@pytest.mark.parametrize(("lower", "action"), [(True, "lowered"), (False, "kept")])
def test_each_refusal_says_why(nodes, reason, lower, action):
    decided = decide(*nodes, lower=lower)
    (record,) = decided.report.batch_norms
    assert (record.action, decided.weights, decided.removed) == (action, {}, set())
    assert reason in record.reason


def test_a_few_tiny_weights_may_flush_to_zero():
    decided = decide(layer([[1, 1e-7], [1, 1]], np.float16), norm(gamma=(0.1, 1)))
    assert decided.weights[0].kernel[0, 1] == 0


def test_training_mode_is_never_touched():
    decided = decide(layer(), replace(norm(), training=True))
    assert (decided.report.batch_norms[0].action, decided.lowered) == ("kept", {})


@pytest.mark.parametrize(("policy", "row"), [("keep", [4, 8]), ("repair", [2, 4])])
def test_dead_channels_are_listed_and_repaired_on_request(policy, row):
    decided = decide(layer(), norm(variance=(0, 3), epsilon=1), zero_variance=policy)
    assert decided.weights[0].kernel[0].tolist() == row
    assert decided.report.batch_norms[0].dead_channels == (0,)
    assert "1 of 2 channels" in decided.report.warnings[0]


def test_with_every_channel_dead_there_is_no_repair():
    decided = decide(layer(), norm(variance=(0, 0), epsilon=1), zero_variance="repair")
    assert decided.weights[0].kernel[0].tolist() == [4, 8]
    assert "no live channel" in decided.report.warnings[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"variance": (1, -1)}, "negative variance in channel 1"),
        ({"variance": (np.nan, 1)}, "variance that is NaN"),
        ({"variance": (0, 1)}, "both zero"),
        ({"mean": (0, np.inf)}, "mean that is NaN or infinite"),
        ({"epsilon": -1.0}, "epsilon -1"),
    ],
)
def test_bad_statistics_name_the_layer(given, message):
    with pytest.raises(Error, match=f"'bn' has .*{message}"):
        decide(layer(), norm(**given))
