"""The kernels for tokens, in bundles for boards."""

import numpy as np
import pytest

from tests.cases.tokens import Tokens
from tests.deploy.support import bundle_of, check
from tests.support import check as check_here
from tests.support import kernels


def hybrid():
    g = Tokens(opset=18)
    x = g.shuffled(g.conv(g.input(1, 3, 3, 4), 36, 1), 1, 3, 36, 3, 4)
    x = g.upsample(g.pointwise(x, 36, 40), 1.5, mode="linear")
    x = g.transpose(g.reshape(x, 1, 40, 24), 0, 2, 1)
    q, k, v = g.heads(g.layer_norm(x, 40), 1, 24, 2, 20)
    y = g.attend(
        g.op("Where", g.constant(np.tri(24), bool), g.scores(q, k), g.constant(-np.inf)), v
    )
    y = g.gelu(g.op("Add", x, g.merged(y, 1, 24, 40)))
    return g.model(g.op("Softmax", g.op("MatMul", y, g.transpose(x, 0, 2, 1)), axis=1))


def test_the_model_has_them_all():
    ours = {"shuffle", "resample", "layer_norm", "dense", "attention", "matmul", "softmax"}
    assert ours <= set(kernels(check_here(hybrid())))


@pytest.mark.parametrize("profile", ["raspberry-pi-3", "armv7", "riscv64"])
def test_each_architecture_is_right(profile):
    check(bundle_of(model := hybrid(), profile, threads=3), model, profile)


def test_in_float16():
    bundle = bundle_of(model := hybrid(), "raspberry-pi-5", precision="float16")
    check(bundle, model, "raspberry-pi-5", tolerance=1e-2)
