"""Folding the scale and shift of layer, RMS and group norms, on ONNX and through `compile`."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import tvm_passes
from tests import reference, support
from tests.cases.folding import check_report
from tests.cases.norm_folding import CASES, Norms
from tests.onnx.test_batch_norm import actions, folded
from tests.support import TOLERANCE, assert_close, calls, inputs_for
from tvm_passes.compare.net import Tensor
from tvm_passes.fold.plan import Options
from tvm_passes.onnx.program import OnnxProgram
from tvm_passes.quantization.prepare import prepared


@pytest.mark.parametrize("name", CASES)
def test_cases(name):
    case = CASES[name]()
    inputs, (result, report) = inputs_for(case.model), folded(case.model)
    check_report(report, case.fates, "kept")
    onnx.shape_inference.infer_shapes(result, check_type=True, strict_mode=True)
    tolerance = TOLERANCE[inputs["input1"].dtype.name]
    results = (reference.evaluate(model, inputs) for model in (result, case.model))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, tolerance)
    assert folded(result)[0] == result
    if "folded" not in actions(report):
        assert result.graph.node == case.model.graph.node
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in result.graph.initializer}
    if isinstance(case.fates.get("norm"), tuple):
        (norm,) = (node for node in result.graph.node if node.name == "norm")
        parts = [np.unique(arrays[part]).tolist() for part in norm.input[1:]]
        assert parts in ([[1]], [[1], [0]])


@pytest.mark.parametrize(
    ("name", "multiplies", "adds"),
    # A layer norm squares and scales, and adds its epsilon. The layer gains a bias from a shift.
    [("float16", 2, 2), ("rms", 2, 1), ("groups", 0, 1), ("read_and_returned", 3, 2)],
)
def test_what_is_folded_is_not_computed(name, multiplies, adds):
    case = CASES[name]()
    program = OnnxProgram(case.model)
    module, _ = program.folded(program.signature, Options())
    assert (calls(module, "multiply"), calls(module, "add")) == (multiplies, adds)
    check_report(support.check(case.model).report, case.fates, "kept")


@pytest.mark.parametrize("fill", [1, 2])
def test_a_gamma_of_the_wrong_length_is_refused(fill):
    g = Norms()
    model = g.model(g.matmul(g.norm(g.tokens(), gamma=np.full(3, fill), shift=False)))
    with pytest.raises(tvm_passes.Error, match="LayerNormalization 'norm'"):
        tvm_passes.compile(model)


def test_open_sizes_and_statistics_that_are_read():
    g = Norms()
    y = g.norm(g.input("batch", 4, 4))
    g.nodes[-1].output.extend(["mean", "inverse"])
    model = g.model(g.dense(g.gather(y, 1, -1), 3), Tensor("mean"))
    result, report = folded(model)
    assert actions(report) == ["folded"]
    inputs = {"input1": g.rng.normal(size=(5, 4, 4)).astype(np.float32)}
    got, mean = onnxruntime.InferenceSession(result.SerializeToString()).run(None, inputs)
    del model.graph.output[1]
    assert_close(got, *reference.evaluate(model, inputs))
    assert_close(mean, inputs["input1"].mean(-1, np.float64, keepdims=True))


def test_a_norm_that_nothing_reads():
    g = Norms()
    g.norm(x := g.tokens())
    check_report(folded(g.model(g.relu(x)))[1], {"norm": "nothing reads"}, "kept")


def test_quantizing_starts_from_the_norm_as_it_is():
    model = CASES["gemm"]().model
    start = prepared(model, "keep")
    gamma = start.constant(start.model.graph[0].inputs[1])
    np.testing.assert_array_equal(gamma, numpy_helper.to_array(model.graph.initializer[0]))
