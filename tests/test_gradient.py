"""`relax.transform.Gradient` through an instance norm."""

from unittest import mock

import numpy as np
import pytest
import tvm
from tvm import relax

from tests.cases.ops import HOST, differences, normal
from tests.reference import interpreter
from tests.support import assert_close, function_of
from tvm_passes.kernels.backends import Backend

op = relax.op


def spy(name):
    return mock.patch.object(Backend, name, autospec=True, side_effect=getattr(Backend, name))


def differentiated(module, pipeline="tvm_passes"):
    module = relax.transform.Gradient("main")(module)
    executable = tvm.compile(module, HOST, relax_pipeline=pipeline)
    adjoint = relax.VirtualMachine(executable, tvm.cpu())["main_adjoint"]

    def run(*arrays):
        loss, gradients = adjoint(*map(tvm.runtime.tensor, arrays))
        return loss.numpy(), [gradient.numpy() for gradient in gradients]

    return run


@pytest.mark.parametrize(
    ("axis", "affine", "pipeline", "batch"),
    [
        (1, True, "tvm_passes", 2),
        (1, True, "default", 2),
        (3, True, "tvm_passes", 2),
        (1, False, "tvm_passes", 2),
        (1, True, "default", None),
        (1, True, "tvm_passes", None),
    ],
)
def test_against_finite_differences(axis, affine, pipeline, batch):
    x, dy, (scale, bias) = normal(2, 3, 3, 3), normal(2, 3, 3, 3, seed=1), normal(2, 3, seed=2)
    plane = [a for a in (1, 2, 3) if a != axis]
    ty = relax.TensorType((batch or tvm.tirx.Var("n", "int64"), 3, 3, 3), "float32")

    def loss(x, scale, bias, dy):
        y = op.nn.instance_norm(x, scale, bias, axis, plane, center=affine, scale=affine)
        return op.sum(y * dy)

    def reference(x, scale, bias):
        vectors = (scale, bias) if affine else (np.ones(3), np.zeros(3))
        y = interpreter.instance_norm(np.moveaxis(x, axis, 1).astype(float), *vectors)
        return (y * np.moveaxis(dy, axis, 1)).sum()

    module = function_of(loss, x=ty, scale=scale, bias=bias, dy=ty)
    with spy("kernel") as kernel, spy("te_schedule") as schedule:
        _, got = differentiated(module, pipeline)(x, scale, bias, dy)
    specs = {type(call.args[1]).__name__ for call in kernel.call_args_list}
    assert ("InstanceNormGrad" in specs) == (pipeline == "tvm_passes" and batch is not None)
    assert schedule.called == (pipeline == "tvm_passes" and batch is None)
    assert_close(got[0], differences(lambda x: reference(x, scale, bias), x))
    assert_close(got[1], differences(lambda scale: reference(x, scale, bias), scale))
    assert_close(got[2], differences(lambda bias: reference(x, scale, bias), bias))


def test_a_small_model_learns():
    x, truth = normal(4, 2, 16), [normal(3, 2, seed=1), normal(3, seed=2), normal(3, seed=3)]
    want = interpreter.instance_norm(truth[0] @ x, *truth[1:]).astype(np.float32)

    def loss(w, scale, bias, x, want):
        error = op.nn.instance_norm(op.matmul(w, x), scale, bias, 1, [2]) - want
        return op.mean(error * error)

    params = [normal(3, 2, seed=4), np.ones(3, np.float32), np.zeros(3, np.float32)]
    step = differentiated(
        function_of(loss, w=params[0], scale=params[1], bias=params[2], x=x, want=want)
    )
    losses = []
    for _ in range(300):
        value, gradients = step(*params, x, want)
        params = [p - 0.3 * g for p, g in zip(params, gradients, strict=False)]
        losses.append(value)
    assert losses[-1] < 1e-4 * losses[0]
