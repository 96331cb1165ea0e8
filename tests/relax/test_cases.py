"""The shared folding cases, through FoldBatchNorm on Relax and through `compile`."""

from unittest import mock

import pytest
import tvm_ffi
from tvm import relax

import tvm_passes
from tests import reference
from tests.cases.folding import CASES, check_report
from tests.cases.random_graphs import random_graph
from tests.support import assert_close, calls, check, inputs_for, onnx_report
from tvm_passes.onnx import importer
from tvm_passes.onnx.converters import tvm_converters
from tvm_passes.onnx.read import read, signature_of


def imported(model):
    """Not folded, not widened and with TVM's own resize, as in someone else's build."""
    loaded = read(model)
    with (
        mock.patch.dict(importer.CONVERTERS) as converters,
        mock.patch.object(tvm_converters, "ALLOWED", (*tvm_converters.ALLOWED, "Resize")),
        mock.patch.object(importer, "widen_float16", return_value=lambda module: module),
    ):
        del converters["Resize"]
        return importer.to_relax(loaded, signature_of(loaded))


def check_pass(model, inputs):
    before, fold = imported(model), tvm_passes.FoldBatchNorm()
    module = fold(before)
    report, records = fold.report, (*fold.report.batch_norms, *fold.report.scale_shifts)
    assert relax.analysis.check_well_formed(module)
    assert calls(module, "nn.batch_norm") == sum(not r.into for r in report.batch_norms)
    assert any(r.into for r in records) != tvm_ffi.structural_equal(module, before)
    assert tvm_ffi.structural_equal(fold(module), module)
    outputs = tvm_passes.compile(module).run(inputs)
    for got, want in zip(outputs, reference.evaluate(model, inputs), strict=True):
        assert_close(got, want)
    return report


@pytest.mark.parametrize("name", CASES)
def test_the_pass(name):
    case = CASES[name]()
    report = check_pass(case.model, inputs_for(case.model, std=case.std))
    check_report(report, case.fates, "kept")
    assert report == onnx_report(case.model, lower=False)


@pytest.mark.parametrize("name", [*CASES][::3])
def test_compile(name):
    case = CASES[name]()
    report = check(case.model, inputs_for(case.model, std=case.std)).report
    check_report(report, case.fates, "lowered")
    assert report == onnx_report(case.model)


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(seed):
    model = random_graph(seed, "float32")
    assert check_pass(model, inputs_for(model)) == onnx_report(model, lower=False)
