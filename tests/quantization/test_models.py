"""The kinds of layer and of model that `quantize` takes, and what it declines or refuses."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import tvm_passes
from tests.quantized.support import calls
from tvm_passes.quantization import samples as kept

from .support import Spread, quantized, samples, snr


def small():
    net = Spread()
    return net.model(net.classifier(net.relu(net.bn(net.conv(net.image(), 8, 3))), 5))


def test_every_kind_of_layer_compiles_to_an_int8_kernel():
    net = Spread()
    x = net.pool(net.relu(net.bn(net.conv(net.image(3, 12, 12), 16, 3))))
    y = net.op("HardSwish", net.spread(x, net.factors(16)))
    y = net.op("Add", x, net.point(net.relu(net.conv(y, 16, 3, group=16)), 16))
    y = net.conv(net.relu(net.transposed_conv(y, 8, 3, 2)), 8, 3, 2, group=2, dilation=2)
    rows = net.op("Flatten", net.op("GlobalAveragePool", y))
    scaled = net.op("Gemm", rows, net.weights(8, 6), net.weights(1, 6), alpha=0.5, beta=2.0)
    tokens = net.op("MatMul", net.input(2, 5, 6), net.weights(6, 4))
    biased = net.op("Add", net.weights(3), net.op("MatMul", net.relu(tokens), net.weights(4, 3)))
    others = net.conv(net.input(1, 2, 20), 4, 5), net.conv(net.input(1, 2, 4, 4, 4), 4, 3)
    result = quantized(model := net.model(scaled, tokens, biased, *others))
    assert [layer.int8 for layer in result.report] == [True] * 11
    compiled = tvm_passes.compile(result.model)
    assert min(snr(model, result), snr(model, result, run=compiled.run)) > 28
    kernels = [call for call in calls(compiled) if call.kernel != "relayout"]
    for name in "maxpool1", *(layer.name for layer in result.report):
        assert {call.number_type for call in kernels if name in call.layers} == {"int8"}


def test_layers_that_cannot_be_quantized_say_why_and_still_compute():
    net = Spread()
    x, rows = net.point(net.image()), net.input(4, 4)
    outputs = [
        net.deconv(x, 4, group=2),
        net.op("Conv", x, net.input(4, 4, 1, 1)),
        net.op("Gemm", rows, net.weights(4, 4), transA=1),
        net.op("Gemm", rows, net.weights(4, 4), net.weights(4, 4)),
        net.op("MatMul", x, net.weights(4, 6, 2)),
    ]
    before, net.nodes, branches = net.nodes, [], {}
    for name, layer in ("then_branch", net.point), ("else_branch", net.relu):
        y = helper.make_empty_tensor_value_info(layer(x).name)
        branches[name], net.nodes = helper.make_graph(net.nodes, name, [], [y]), []
    net.nodes = before
    model = net.model(*outputs, net.op("If", net.constant(True, bool), **branches))
    result = quantized(model)
    reasons = ["", "grouped", "not constants", "rows with one", "its bias", "rows with", "branch"]
    for layer, reason in zip(result.report, reasons, strict=True):
        assert (reason in layer.reason, layer.int8) == (True, not reason)
    assert result.report[0].multiplies == 2 * 36 * 16
    assert result.report[1].multiplies == 2 * 36 * 4 * 2 * 4
    assert snr(model, result) > 30


def test_a_choice_and_a_softmax_are_judged_by_what_they_read():
    net = Spread()
    x = net.image()
    logits, scores, boxes = net.classifier(x, 5), net.point(x), net.point(x)
    sigmoid = net.op("Sigmoid", net.point(x))
    outputs = (
        net.op("Softmax", logits),
        net.op("ArgMax", net.relu(scores)),
        net.concat(boxes, sigmoid),
    )
    report = quantized(net.model(*outputs)).report
    assert list(report.outputs) == [logits.name, scores.name, boxes.name, sigmoid.name]
    assert report.snr_db == min(report.outputs.values()) > 25


def test_open_dimensions_stay_open_and_samples_may_differ_in_them():
    net = Spread()
    model = net.model(net.classifier(net.relu(net.conv(net.input("n", 3, "h", "w"), 8, 3)), 5))
    rng = np.random.default_rng(0)
    given = [{"input1": rng.standard_normal((1 + i % 3, 3, 4 + i, 5), "f")} for i in range(20)]
    result = quantized(model, given)
    assert result.model.graph.input == model.graph.input
    assert snr(model, result, given) > 30


def test_an_old_opset_is_raised_and_the_names_survive():
    net = Spread(opset=9)
    y = net.op("Clip", net.bn(net.conv(net.image(), 4, 3)), min=0.0, max=6.0)
    model = net.model(net.point(y))
    given = samples(model)
    model.ir_version = 3
    weights = model.graph.initializer
    model.graph.input.extend(helper.make_tensor_value_info(t.name, 1, t.dims) for t in weights)
    result = quantized(model, given)
    assert [x.name for x in (*result.model.graph.input, *result.model.graph.output)] == [
        "input1",
        "conv2:0",
    ]
    assert result.model.opset_import[0].version == 13
    assert snr(model, result, given) > 30


def test_an_upgrade_that_changes_the_results_is_refused(monkeypatch):
    convert = onnx.version_converter.convert_version

    def faulty(model, opset):
        model.graph.node[-1].op_type = "Tanh"
        return convert(model, opset)

    monkeypatch.setattr(onnx.version_converter, "convert_version", faulty)
    net = Spread(opset=11)
    with pytest.raises(tvm_passes.Error, match="changes when the model goes from opset 11 to 13"):
        quantized(net.model(net.relu(net.point(net.image()))))


def test_the_same_input_gives_the_same_bytes_on_any_threads_and_the_model_is_left_alone():
    model = small()
    before, given = model.SerializeToString(), samples(model)
    first, second = (tvm_passes.quantize(model, iter(given), threads=n) for n in (1, 2))
    assert first.model.SerializeToString() == second.model.SerializeToString()
    assert first.report == second.report
    assert model.SerializeToString() == before


def test_the_report_is_measured_on_samples_that_set_no_range():
    model = small()
    given = samples(model, 2)
    given[0]["input1"] *= 50
    reports = [quantized(model, each).report for each in (given, given[::-1], given[:1])]
    assert [(r.calibrated_on, r.held_out) for r in reports] == [(1, 1), (1, 1), (1, 0)]
    assert min(report.snr_db for report in reports[:2]) < 10 < 30 < reports[2].snr_db
    assert "too few" in reports[0].warnings[-1]
    assert "none could be held out" in reports[2].warnings[-1]


def test_memory_does_not_grow_with_the_samples(monkeypatch):
    monkeypatch.setattr(kept, "MOST_KEPT", 60)
    net = Spread()
    model = net.model(net.classifier(net.image(4, 64, 64), 3))
    peaks, rng = [], np.random.default_rng(0)
    for count in 20, 20, 300:  # The first also imports.
        tracemalloc.start()
        given = ({"input1": rng.standard_normal((2, 4, 64, 64), "f")} for _ in range(count))
        report = tvm_passes.quantize(model, given, threads=1).report
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (report.samples, report.calibrated_on, report.held_out) == (300, 48, 12)
    assert peaks[2] < peaks[1] + 8 * 2 * 4 * 64 * 64 * 4


GOOD = {"input1": np.zeros((2, 4, 6, 6), np.float32)}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "no samples"),
        (GOOD, "iterable of dicts, not a dict"),
        (None, "iterable of dicts, not a NoneType"),
        ([GOOD["input1"]], "sample 0: inputs must be a dict"),
        ([GOOD, {"x": GOOD["input1"]}], "sample 1: the model has no input 'x'"),
        ([{"input1": np.zeros((2, 4, 6, 6))}], "must be float32, not float64"),
        ([{"input1": GOOD["input1"][0]}], r"must have the shape \(2, 4, 6, 6\), not \(4, 6, 6\)"),
        ([GOOD, GOOD, {"input1": GOOD["input1"] + np.nan}], "sample 2: input 'input1' holds NaN"),
        ([{"input1": GOOD["input1"] - np.inf}], "holds an infinity"),
        ([{"input1": GOOD["input1"] + 3e38}], "on sample 0 the model's tensor .* is not finite"),
    ],
)
def test_bad_samples(given, message):
    with pytest.raises(tvm_passes.Error, match=message):
        tvm_passes.quantize(small(), given)


def test_bad_models_and_settings():
    net, half = Spread(), Spread(dtype=np.float16)
    for model, options, message in (
        (quantized(small()).model, {}, "already quantized: it has QuantizeLinear"),
        (net.model(net.relu(net.image())), {}, "no convolution or dense layer"),
        (half.model(half.point(half.image())), {}, "Conv 'conv1' .* computes in float16"),
        (small(), {"min_snr": float("nan")}, "from 0 to 100 dB, not nan"),
        (small(), {"threads": 0}, "threads must be"),
    ):
        with pytest.raises(tvm_passes.Error, match=message):
            tvm_passes.quantize(model, [GOOD], **options)
