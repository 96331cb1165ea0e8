"""`explain` and `fold`."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tvm_passes
from tests import reference
from tests.cases.folding import Layers
from tests.support import assert_close, inputs_for


@pytest.fixture
def mixed(cli):
    g = Layers()
    y = g.bn(g.point(g.image()), "[b]dead", variance=[0, 1, 1, 1])
    y = g.frozen(g.conv(g.bn(g.relu(y), "stays"), 4, 3))
    onnx.save(model := g.model(y), "mixed.onnx")
    return model


def test_explain_prints_a_table_and_the_warnings(cli, mixed):
    code, out, err = cli("explain mixed.onnx")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert (code, err) == (0, "")
    assert {"[b]dead folded into conv1", "mul1 folded into conv2"} <= set(rows)
    assert any(row.startswith("stays lowered back: relu 'relu1' cannot") for row in rows)
    assert "zero variance in 1 of 4 channels" in out
    assert "per-tensor quantization will suffer" in out


@pytest.mark.parametrize("policy", ["keep", "repair"])
def test_explain_says_what_compile_does(cli, mixed, policy):
    out = cli(f"explain mixed.onnx --json --zero-variance {policy}")[1]
    report = tvm_passes.compile(mixed, zero_variance=policy).report.to_dict()
    assert report.items() <= json.loads(out).items()


def test_explain_needs_no_operator_of_tvm_and_no_shapes(cli):
    g = Layers()
    x = g.op("Mystery", g.input("n", 4, "h", "w"), domain="vendor")
    onnx.save(g.model(g.op("LSTM", g.bn(g.point(x)))), "odd.onnx")
    code, out, _ = cli("explain odd.onnx --json")
    assert (code, json.loads(out)["batch_norms"][0]["into"]) == (0, ["conv1"])


def test_fold_writes_plain_onnx(cli, mixed):
    code, out, _ = cli("fold mixed.onnx -o out.onnx")
    assert (code, "1 of 2 folded" in out) == (0, True)
    assert [n.name for n in onnx.load("out.onnx").graph.node] == [
        "conv1",
        "relu1",
        "stays",
        "conv2",
    ]
    (got,) = onnxruntime.InferenceSession("out.onnx").run(None, inputs := inputs_for(mixed))
    assert_close(got, reference.evaluate(mixed, inputs)[0])


@pytest.mark.parametrize(("flag", "batch"), [("", "n"), ("--input-shape 2,3,8,8", 2)])
def test_fold_keeps_open_dimensions_unless_they_are_given(cli, flag, batch):
    assert cli(f"fold model.onnx -o out.onnx {flag}")[0] == 0
    size = onnx.load("out.onnx").graph.input[0].type.tensor_type.shape.dim[0]
    assert (size.dim_param or size.dim_value) == batch


def test_fold_leaves_quantized_weights_and_plain_functions_alone(cli):
    g = Layers()
    w = g.op("DequantizeLinear", g.constant(np.ones((4, 4, 1, 1)), np.int8), g.constant(0.5))
    model = g.model(g.op("Mine", g.bn(g.op("Conv", g.image(), w)), domain="local"))
    body, opsets = [helper.make_node("Relu", ["x"], ["y"])], list(model.opset_import)
    model.functions.append(helper.make_function("local", "Mine", ["x"], ["y"], body, opsets))
    model.opset_import.append(helper.make_opsetid("local", 1))
    onnx.save(model, "quantized.onnx")
    assert "0 of 1 folded" in cli("fold quantized.onnx -o out.onnx")[1]
    (record,) = json.loads(cli("explain quantized.onnx --json")[1])["batch_norms"]
    assert (record["into"], "quantiz" in record["reason"]) == ([], True)
    result = onnx.load("out.onnx")
    assert (list(result.graph.node), len(result.functions)) == (list(model.graph.node), 1)


def test_fold_keeps_external_data_that_is_inside_a_function(cli):
    g, shift = Layers(), onnx.numpy_helper.from_array(np.full((4, 1, 1), 7, np.float32))
    model = g.model(g.op("Shift", g.image(), domain="local"))
    body = [helper.make_node("Constant", [], "c", value=shift), helper.make_node("Add", "xc", "y")]
    model.functions.append(
        helper.make_function("local", "Shift", "x", "y", body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    onnx.save(
        model, "in.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True
    )
    assert cli("fold in.onnx -o elsewhere/out.onnx")[0] == 0
    (x,) = (inputs := inputs_for(model)).values()
    assert_close(onnxruntime.InferenceSession("elsewhere/out.onnx").run(None, inputs)[0], x + 7.0)


@pytest.mark.parametrize("command", ["explain bad.onnx", "fold bad.onnx -o out.onnx"])
def test_bad_statistics_leave_the_output_as_it_was(cli, command):
    g = Layers()
    onnx.save(g.model(g.bn(g.image(), variance=-1)), "bad.onnx")
    Path("out.onnx").write_text("earlier")
    message = "tvm-passes: error: BatchNorm 'bn' has a negative variance in channel 0\n"
    assert cli(command) == (2, "", message)
    assert Path("out.onnx").read_text() == "earlier"
