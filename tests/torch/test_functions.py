"""Functions that the exporter alone gets wrong, and that random programs seldom show it for."""

import numpy as np
import pytest
import torch
from torch import nn

import tvm_passes
from tests.support import assert_close


def export(function, x):
    class Program(nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Program(), (x,))


def run(function, x):
    return tvm_passes.compile(export(function, x)).run({"x": x})


BYTES = torch.tensor([[3, 200, 0], [255, 17, 17]], dtype=torch.uint8)
EXACT = {
    "the-input-itself": (lambda x: (x, *x.sum().min(0), x.squeeze(0)), BYTES),
    "a-scalar-itself": (lambda x: x.min(0, keepdim=True), torch.tensor(2.0)),
    "bytes": (lambda x: (-x, x.relu(), x @ x.T, x**3, x.any(1), nn.functional.linear(x, x)), BYTES),
    "flags": (lambda x: (x + x.flip(0), *x.max(1), x.sort().values), BYTES > 17),
    "float16-and-a-number": (
        lambda x: (x == 0.1, x < 0.1, x.abs()),
        torch.tensor([0.1, -1]).half(),
    ),
    "windows-of-whole-numbers": (
        lambda x: (
            nn.functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            nn.functional.avg_pool2d(x, 3, 2, 1, True),
            nn.functional.avg_pool2d(x, 2, 1, 1, False, False, 3),
            nn.functional.avg_pool1d(x[0], 3, 1, 1, False, False),
            nn.functional.conv2d(x, x[:, :2, :2, :3] % 5, x[:, 0, 0, 0], 2, 1, 2, 2),
        ),
        torch.from_numpy(np.random.default_rng(0).integers(-(2**55), 2**55, (2, 4, 6, 7))),
    ),
    "a-power-that-wraps": (lambda x: (x[0] ** x[1],), torch.tensor([[3, -7, -1], [70, 999, -3]])),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_results(name):
    function, x = EXACT[name]
    for got, want in zip(run(function, x), function(x), strict=True):
        np.testing.assert_array_equal(got, want.numpy(), strict=True)


@pytest.mark.parametrize("name", ["log1p", "expm1"])
def test_small_arguments_keep_their_digits(name):
    x = torch.tensor([1e-30, -3e-10, 1e-7, 2e-4, -0.5])
    (got,) = run(getattr(torch, name), x)
    np.testing.assert_allclose(got, getattr(np, name)(x.double().numpy()), rtol=1e-6)


def test_float16_reductions_stay_float16_and_do_not_overflow():
    def norms(x):
        centred = x - x.amax(1, keepdim=True)
        return centred / (centred * centred).sum(1, keepdim=True).sqrt() + x / x.var().sqrt()

    x = torch.from_numpy(np.random.default_rng(0).normal(0, 400, (8, 30))).half()
    (got,) = run(norms, x)
    assert got.dtype == np.float16
    assert_close(got, norms(x.double()).numpy())


def test_a_program_with_a_mask_compiles_twice():
    program = export(lambda x: x[x > 0], x := torch.tensor([[1.0, -2, 3], [0, 5, -6]]))
    for _ in range(2):
        assert tvm_passes.compile(program).run({"x": x})[0].tolist() == [1, 3, 5]


def test_an_embedding_refuses_what_pytorch_refuses():
    layer = nn.Embedding(4, 2)
    model = tvm_passes.compile(torch.export.export(layer, (torch.tensor([0]),)))
    assert model.run({"input": [3]})[0].tolist() == layer.weight[3:].tolist()
    for index in -1, 4:
        with pytest.raises(tvm_passes.Error, match="needs its indices"):
            model.run({"input": [index]})
