"""Folding the scale and shift of Relax's own layer, RMS and group norms."""

from unittest import mock

import numpy as np
import pytest
import tvm_ffi
from tvm.relax.op import matmul, nn, permute_dims, reshape

import tvm_passes
from tests.cases.folding import check_report
from tests.cases.norm_folding import CASES, COMPILED
from tests.reference import interpreter
from tests.relax.test_cases import check_pass
from tests.support import assert_close, const, function_of, inputs_for
from tvm_passes.onnx import importer

WHOLE = {
    "LayerNormalization": lambda node: nn.layer_norm(*map(node.input, range(3)), [-1]),
    "RMSNormalization": lambda node: nn.rms_norm(*map(node.input, range(2))),
    "GroupNormalization": lambda node: nn.group_norm(*map(node.input, range(3)), 2, 1, [2, 3]),
}
"""Our own converters spell norms out."""
X, W, GAMMA, BETA = (
    np.random.default_rng(i).normal(size=shape).astype(np.float32)
    for i, shape in enumerate([(4, 4, 4), (16, 3), (4, 4), (4, 4)])
)


@pytest.mark.parametrize("name", COMPILED)
def test_cases(name):
    case = CASES[name]()
    with mock.patch.dict(importer.CONVERTERS, WHOLE):
        check_report(check_pass(case.model, inputs_for(case.model)), case.fates, "kept")


def test_over_two_axes_that_are_apart():
    def build(x):
        y = nn.layer_norm(x, const(GAMMA), const(BETA), [0, 2])
        return matmul(reshape(permute_dims(y, [1, 0, 2]), [4, 16]), const(W))

    compiled = tvm_passes.compile(function_of(build, x=X))
    assert [record.action for record in compiled.report.scale_shifts] == ["folded"]
    y = interpreter.layer_norm(X.astype(float).transpose(1, 0, 2), GAMMA, BETA, axis=1)
    assert_close(compiled.run({"x": X})[0], y.reshape(4, 16) @ W)


@pytest.mark.parametrize("flag", ["scale", "center"])
def test_a_parameter_that_is_turned_off_is_left_to_the_kernel(flag):
    """TVM's kernel applies it all the same, and another's may not."""

    def build(x):
        y = nn.layer_norm(x, const(GAMMA[0]), const(BETA[0]), [2], **{flag: False})
        return matmul(y, const(W[:4]))

    module = function_of(build, x=X)
    assert tvm_ffi.structural_equal(tvm_passes.FoldBatchNorm()(module), module)
