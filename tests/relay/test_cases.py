"""The shared folding and kernel cases, through Relay's own ONNX importer."""

from collections import Counter

import pytest
import tvm

import tvm_passes
from tests import reference
from tests.cases import folding
from tests.cases import kernels as kernel_cases
from tests.cases.random_graphs import random_graph
from tests.relay.support import FOR_STOCK_KERNELS, build, calls, imported, kernels, run
from tests.support import assert_close, inputs_for, onnx_report


def check_results(library, model, inputs):
    for got, want in zip(run(library, **inputs), reference.evaluate(model, inputs), strict=True):
        assert_close(got, want)


def check_pass(model, inputs):
    before, fold = imported(model)[0], tvm_passes.FoldBatchNorm()
    module, report = fold(before), fold.report
    assert report == onnx_report(model, lower=False)
    assert calls(module, "nn.batch_norm") == sum(not r.into for r in report.batch_norms)
    changed = any(r.into for r in (*report.batch_norms, *report.scale_shifts))
    assert changed != tvm.ir.structural_equal(module, tvm.relay.transform.InferType()(before))
    assert tvm.ir.structural_equal(fold(module), module)
    check_results(build(module, opt_level=2, config=FOR_STOCK_KERNELS)[0], model, inputs)
    return report


@pytest.mark.parametrize("name", folding.CASES)
def test_folding(name):
    case = folding.CASES[name]()
    report = check_pass(case.model, inputs_for(case.model, std=case.std))
    folding.check_report(report, case.fates, "kept")


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_in_a_build(seed):
    model = random_graph(seed, "float32")
    library, report = build(*imported(model), config=FOR_STOCK_KERNELS)
    # Relay's calls have no order but that of the data.
    want = onnx_report(model)
    for field in "batch_norms", "scale_shifts", "warnings":
        assert Counter(getattr(report, field)) == Counter(getattr(want, field))
    check_results(library, model, inputs_for(model))


@pytest.mark.parametrize(
    ("name", "convolutions"),
    [(name, True) for name in kernel_cases.CASES]
    + [(name, False) for name in kernel_cases.CASES if "convs" in name],
)
def test_kernels(name, convolutions):
    case = kernel_cases.CASES[name]()
    library, _ = build(*imported(case.model), convolutions=convolutions)
    ours = "tvm_passes_relayout", "tvm_passes_conv", "tvm_passes_winograd"
    around = ours if convolutions else ("layout", "nn_c")
    names = [name for name in kernels(library) if not name.startswith(around)]
    assert names == [f"tvm_passes_{case.kernel}"]
    check_results(library, case.model, inputs_for(case.model, case.mean))
