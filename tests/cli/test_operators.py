"""What `explain` says of the operators: which are refused, and which get the fallback."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.cases.folding import Layers


@pytest.fixture
def explained(cli):
    def run(model, flags=""):
        onnx.save(model, "m.onnx")
        code, out, err = cli(f"explain m.onnx --json {flags}")
        assert (code, err) == (0, "")
        return json.loads(out)

    return run


def listed(records):
    return [(record["name"], record["op_type"]) for record in records]


def test_equal_fusions_keep_their_own_names_and_views_are_not_listed(explained):
    g = Layers()
    x = g.input(2, 32)
    for _ in range(2):
        x = g.dense(g.op("Cos", g.op("Sin", x)), 32)
    shift = g.op("Sin", g.constant(np.ones(32)), name="constant")
    y = g.dense(g.reshape(g.op("Add", x, shift), 4, 16), 8)
    said = explained(g.model(y))
    assert listed(said["fallbacks"]) == [
        *(("sin1", "Sin"), ("cos1", "Cos"), ("sin2", "Sin"), ("cos2", "Cos"))
    ]
    assert (said["refused"], said["undetermined"]) == ([], [])


@pytest.mark.parametrize(("target", "copies"), [("x86-64-v3", False), ("cuda", True)])
def test_a_concat_is_listed_only_where_it_copies(explained, target, copies):
    g = Layers()
    x = g.input(1, 3, 8, 8)
    y = g.point(g.concat(g.point(x, 16), g.point(x, 16)))
    said = explained(g.model(y), f"--target {target}")
    assert listed(said["fallbacks"]) == [("concat1", "Concat")] * copies


def test_an_operator_in_several_steps_goes_by_its_own_name_even_if_that_is_shared(explained):
    g = Layers()
    y = g.op("CumSum", g.input(3, 5), g.constant(1, np.int64), reverse=1, exclusive=1)
    model = g.model(g.op("Sin", g.op("MeanVarianceNormalization", g.op("Tan", y), axes=[0])))
    model.graph.node[-1].name = "cumsum1"
    found = listed(explained(model)["fallbacks"])
    assert set(found) == {
        *(("cumsum1", "CumSum"), ("tan1", "Tan"), ("cumsum1", "Sin")),
        ("meanvariancenormalization1", "MeanVarianceNormalization"),
    }


def test_every_refusal_is_listed_and_the_operators_between_them_are_examined(explained, cli):
    g = Layers()
    x = g.bn(g.point(g.image()))
    y = g.op("Sin", g.op("Pad", x, g.constant([0] * 8, np.int64), mode="odd"))
    y = g.op("Pad", y, g.constant([0] * 8, np.int64), mode="odder")
    y = g.op("Mystery", g.op("Relu", y, nonsense=1), domain="vendor", name="[red]\x1b[2J")
    model = g.model(g.op("Mystery", g.op("Cos", y), domain="vendor"))
    said = explained(model)
    reasons = {(r["name"], r["op_type"]): r["reason"] for r in said["refused"]}
    assert reasons.keys() == {
        *(("pad1", "Pad"), ("pad2", "Pad"), ("relu1", "Relu")),
        *(("[red]\x1b[2J", "vendor.Mystery"), ("mystery1", "vendor.Mystery")),
    }
    assert reasons["pad2", "Pad"] == "has the unknown mode 'odder'"
    assert "nonsense" in reasons["relu1", "Relu"]
    assert listed(said["fallbacks"]) == [("sin1", "Sin")]
    assert said["undetermined"][0].startswith("'cos1' could not be examined")
    code, out, _ = cli("explain m.onnx")
    text = " ".join(out.split())
    assert code == 0
    assert text.index("1 of 1 folded") < text.index("[red]\\x1b[2J vendor.Mystery cannot be")
    assert "Operators refused: 5. With the fallback: 1. note: 'cos1'" in text


def test_a_refusal_in_a_branch_names_the_node_in_it(explained):
    g = Layers()
    x, flag = g.input(4), g.input(dtype=bool)
    out = [helper.make_empty_tensor_value_info("y")]
    branches = {
        f"{key}_branch": helper.make_graph([helper.make_node(op, [x.name], "y", key)], key, [], out)
        for key, op in (("then", "Sin"), ("else", "RandomNormalLike"))
    }
    said = explained(g.model(g.op("If", flag, **branches)))
    assert listed(said["refused"]) == [("else", "RandomNormalLike")]


def test_open_shapes_are_said_to_limit_the_lists(explained):
    g = Layers()
    x = g.input("n", 3, "w", name="x")
    model = g.model(g.op("Sin", x), g.op("Mystery", x, domain="vendor"))
    said = explained(model)
    assert (listed(said["refused"]), said["fallbacks"]) == ([("mystery1", "vendor.Mystery")], None)
    assert "input 'x' has open dimensions" in said["undetermined"][0]
    said = explained(model, "--input-shape 2,3,4")
    assert (listed(said["fallbacks"]), said["undetermined"]) == ([("sin1", "Sin")], [])


def test_an_open_batch_is_taken_as_one(explained):
    g = Layers()
    said = explained(g.model(g.op("Sin", g.input("n", 3, name="x"))))
    assert listed(said["fallbacks"]) == [("sin1", "Sin")]
    assert "examined for x=1,3;" in said["undetermined"][0]


def test_a_fault_of_the_whole_model_is_a_refusal(explained):
    g = Layers(opset=999)
    said = explained(g.model(g.op("Sin", g.input(3))))
    assert (listed(said["refused"]), said["fallbacks"]) == ([("", "")], None)
    assert "opset 999" in said["refused"][0]["reason"]


def test_an_unknown_target_is_bad_input(cli):
    code, out, err = cli("explain model.onnx --json --target nowhere")
    assert (code, out, "'nowhere' is neither a file" in err) == (2, "", True)
