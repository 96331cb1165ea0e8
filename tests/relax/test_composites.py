"""Relax's own norms and attention get the kernels that their ONNX spellings do."""

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_passes
from tests.reference import interpreter
from tests.support import assert_close, const, function_of, layers, run_main

nn, RNG = relax.op.nn, np.random.default_rng(0)


def noise(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def run(build, **arrays):
    module, target = function_of(build, **arrays), tvm_passes.target("host")
    executable = tvm.compile(module, target, relax_pipeline="tvm_passes")
    return run_main(executable, *arrays.values()), layers(executable)


@pytest.mark.parametrize("has_scale", [False, True])
def test_layer_norm(has_scale):
    x, scale, shift = noise(2, 5, 3, 7), noise(3, 7), noise(3, 7)
    options = {"axes": [-2, -1], "epsilon": 0.1, "scale": has_scale}
    y, names = run(lambda x, s: nn.layer_norm(x, s, const(shift), **options), x=x, s=scale)
    centred = x - x.mean((2, 3), np.float64, keepdims=True)
    want = centred / np.sqrt(centred.var((2, 3), keepdims=True) + 0.1)
    assert_close(y, want * (scale if has_scale else 1) + shift)
    assert names == ["instance_norm"]


def test_rms_norm():
    x, scale = noise(2, 9, 5), noise(9)
    y, names = run(lambda x: nn.rms_norm(x, const(scale), axes=[1], epsilon=0.1), x=x)
    square = np.square(x, dtype=np.float64).mean(1, keepdims=True)
    assert_close(y, x / np.sqrt(square + 0.1) * scale[:, None])
    assert names == ["rms_norm"]


@pytest.mark.parametrize(("mask", "diagonal"), [(None, 7), ("TopLeft", 0), ("BottomRight", 2)])
def test_attention(mask, diagonal):
    arrays = {"q": noise(2, 5, 3, 8), "k": noise(2, 7, 3, 8), "v": noise(2, 7, 3, 4)}
    bias = noise(2, 3, 5, 7)
    y, names = run(lambda q, k, v: nn.attention(q, k, v, const(bias), causal_mask=mask), **arrays)
    by_head = (x.astype(np.float64).swapaxes(1, 2) for x in arrays.values())
    want = interpreter.attention(*by_head, np.where(np.tri(5, 7, diagonal), bias, -np.inf))
    assert_close(y, want.swapaxes(1, 2))
    assert names == ["attention"]
