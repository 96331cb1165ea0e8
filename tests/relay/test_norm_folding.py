"""Folding the scale and shift of Relay's own layer and group norms."""

from unittest import mock

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.relay.frontend import onnx as frontend

import tvm_passes
from tests import reference
from tests.cases.norm_folding import CASES, COMPILED
from tests.reference import interpreter
from tests.relay.support import build, calls, const, imported, module_of, normal, random, run
from tests.support import assert_close, inputs_for


def matmul(inputs, *_):
    x, w = inputs
    y = relay.nn.dense(relay.reshape(x, [-1, 4]), relay.transpose(w))
    return relay.reshape(y, frontend.infer_shape(x))


def strided_slice(inputs, *_):
    start, end, axes, steps = (given.data.numpy().tolist() for given in inputs[1:])
    return relay.strided_slice(inputs[0], start, end, steps, axes)


WHOLE = {
    "MatMul": matmul,
    "Slice": strided_slice,
    "LayerNormalization": lambda inputs, *_: relay.nn.layer_norm(*inputs),
    "GroupNormalization": lambda inputs, *_: relay.nn.group_norm(*inputs, 2),
}
"""Relay's importer is slow for the first two, spells out the third and lacks the last."""


def check(module, model):
    inputs, (library, report) = inputs_for(model), build(module, opt_level=2)
    for got, want in zip(run(library, **inputs), reference.evaluate(model, inputs), strict=True):
        assert_close(got, want)
    return report


@pytest.mark.parametrize("name", [name for name in COMPILED if "rms" not in name])
def test_cases(name):
    case, converters = CASES[name](), frontend._get_convert_map(17) | WHOLE
    with mock.patch.object(frontend, "_get_convert_map", return_value=converters):
        before = imported(case.model)[0]
    module = (fold := tvm_passes.FoldBatchNorm())(before)
    (record,) = (record for record in fold.report.scale_shifts if record.name == "norm")
    is_folded = isinstance(fate := case.fates["norm"], tuple)
    assert record.into == fate if is_folded else fate in record.reason
    assert ("center=False, scale=False" in module.astext(show_meta_data=False)) == is_folded
    assert tvm.ir.structural_equal(fold(module), module)
    if not tvm.ir.structural_equal(module, relay.transform.InferType()(before)):
        check(module, case.model)


def test_as_the_importer_spells_it():
    model = CASES["rank_2"]().model
    (record,) = check(imported(model)[0], model).scale_shifts
    assert (record.name, record.into) == ("norm", ("matmul1",))


@pytest.mark.parametrize("flag", ["scale", "center"])
def test_a_parameter_that_is_turned_off_is_not_folded(flag):
    x, w, parts = normal(3, 4), normal(5, 4), {"scale": random(4), "center": normal(4)}

    def network(x):
        y = relay.nn.layer_norm(x, *map(const, parts.values()), **{flag: False})
        return relay.nn.dense(y, const(w))

    module = tvm_passes.FoldBatchNorm()(module_of(network, x=x))
    assert calls(module, "nn.bias_add") == (flag == "scale")
    used = parts | {flag: np.full(4, float(flag == "scale"))}
    want = interpreter.layer_norm(x.astype(float), *used.values()) @ w.T
    assert_close(*run(build(module, opt_level=2)[0], x=x), want)
