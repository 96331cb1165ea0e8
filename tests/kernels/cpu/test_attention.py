"""Attention as one kernel: masks, long sequences, and the memory that it needs."""

import numpy as np
import pytest

from tests.cases.tokens import Tokens
from tests.deploy.support import bundle_of
from tests.support import check, inputs_for, layers


def zero_if_nan(g, scores, weights, flags):
    return g.op("Where", g.op("IsNaN", weights), g.constant(0), weights)


def zero_if_all_masked(g, scores, weights, flags):
    test = g.op("Equal", g.reduce("Max", scores, -1), g.constant(-np.inf))
    return g.op("Where", test, g.constant(0), weights)


def zero_if_flagged(g, scores, weights, flags):
    return g.op("Where", flags, g.constant(0), weights)


def left_as_it_is(g, scores, weights, flags):
    return weights


@pytest.mark.parametrize("way", [zero_if_nan, zero_if_all_masked, zero_if_flagged, left_as_it_is])
def test_each_kind_of_row_gives_what_the_model_says(way):
    """Some keys are in a second block, and one row has no others."""
    g, keys = Tokens(), 600
    q, k, v = (g.input(1, 2, n, 8) for n in (11, keys, keys))
    scores = g.op("Add", g.scores(q, k), g.input(11, keys, name="mask"))
    flags = g.input(11, 1, name="flags", dtype=bool)
    model = g.model(g.op("MatMul", way(g, scores, g.op("Softmax", scores, axis=-1), flags), v))
    inputs = inputs_for(model) | {"flags": np.isin(range(11), [0, 5, 6])[:, None]}
    mask = inputs["mask"]
    mask[0] = mask[1] = mask[2, :-3] = mask[3, 3:] = -np.inf
    mask[4, 7] = mask[5, 7] = np.nan
    mask[8] = np.finfo(np.float32).min
    assert layers(check(model, inputs, "avx2")) == ["attention"]


def test_the_attention_operator_with_a_mask_that_arrives_at_run_time():
    g = Tokens(opset=23)
    y = g.op(
        "Attention", *(g.input(2, 2, 9, 8) for _ in "qkv"), g.input(9, 9, name="m", dtype=bool)
    )
    inputs = inputs_for(model := g.model(y)) | {"m": np.tri(9, k=-1, dtype=bool)}
    names = layers(check(model, inputs))
    assert "attention" in names
    assert not {"matmul", "softmax"} & set(names)


def test_scores_that_grow_along_the_sequence_do_not_overflow(machine):
    g = Tokens()
    model = g.model(
        g.attend(g.scores(g.input(1, 1, 21, 4), g.input(1, 1, 1500, 4)), g.input(1, 1, 1500, 5))
    )
    inputs = inputs_for(model)
    inputs["input2"] *= np.linspace(0, 30, 1500, dtype=np.float32)[:, None]
    assert layers(check(model, inputs, machine, tolerance=3e-5)) == ["attention"]


def test_weights_that_are_also_an_output_are_stored():
    g = Tokens()
    q, k, v = (g.input(1, 2, 9, 8) for _ in "qkv")
    weights = g.op("Softmax", g.scores(q, k), axis=-1)
    compiled = check(g.model(g.op("MatMul", weights, v), weights))
    assert layers(compiled) == ["matmul", "softmax", "matmul"]


def test_memory_grows_with_the_sequence_and_not_with_its_square():
    def arena_bytes(tokens):
        g = Tokens()
        q, k, v = g.heads(g.input(1, tokens, 128), 1, tokens, 2, 64)
        model = g.model(g.merged(g.attend(g.scores(q, k), v), 1, tokens, 128))
        return bundle_of(model, threads=2).memory.arena_bytes

    assert arena_bytes(10_000) <= 10 * arena_bytes(1000) < 10_000**2
