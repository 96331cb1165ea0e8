"""Folding on ONNX itself. The reference evaluates the model before and after."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests import reference
from tests.cases.folding import CASES, Layers, check_report
from tests.cases.random_graphs import random_graph
from tests.support import TOLERANCE, assert_close, inputs_for
from tvm_passes import Error
from tvm_passes.fold.plan import Options
from tvm_passes.onnx.batch_norm import rewrite_batch_norms
from tvm_passes.onnx.read import read, signature_of
from tvm_passes.onnx.value_info import ValueInfo


def folded(proto, **options):
    model = read(proto)
    value_info = ValueInfo(model, signature_of(model))
    report = rewrite_batch_norms(model, value_info, Options(**{"lower": False} | options))
    return ir.to_proto(model), report


def check(model, inputs=None, tolerance=None, **options):
    """The result is valid, equal, and has nothing left to fold."""
    model = onnx.shape_inference.infer_shapes(model)
    inputs = inputs_for(model) if inputs is None else inputs
    result, report = folded(model, **options)
    onnx.checker.check_model(result, full_check=True)
    assert list(result.graph.output) == list(model.graph.output)
    tolerance = tolerance or TOLERANCE[next(iter(inputs.values())).dtype.name]
    for got, want in zip(*(reference.evaluate(m, inputs) for m in (result, model)), strict=True):
        assert_close(got, want, tolerance)
    assert folded(result, **options)[0] == result
    return result, report


def operators(model):
    return [node.op_type for node in model.graph.node]


def actions(report):
    return [record.action for record in (*report.batch_norms, *report.scale_shifts)]


@pytest.mark.parametrize("name", CASES)
def test_cases(name):
    case = CASES[name]()
    result, report = check(case.model, inputs_for(case.model, std=case.std))
    check_report(report, case.fates, "kept")
    left = [node.name for node in result.graph.node if node.op_type == "BatchNormalization"]
    assert left == [record.name for record in report.batch_norms if record.action == "kept"]
    read_names = {name for node in result.graph.node for name in node.input}
    assert {tensor.name for tensor in result.graph.initializer} <= read_names
    if "folded" not in actions(report):
        assert list(result.graph.node) == list(case.model.graph.node)


@pytest.mark.parametrize("lower", [False, True])
def test_random_graphs(lower):
    fates = [a for seed in range(300) for a in actions(check(random_graph(seed), lower=lower)[1])]
    assert 0.3 < fates.count("folded") / len(fates) < 0.9


def test_names_and_metadata_survive():
    g = Layers(opset=13)
    x = g.op("Mystery", g.input("batch", 4, "rows", 6), domain="vendor", mode="x")
    model = g.model(g.op("Mystery", g.bn(g.point(g.bn(x), bias=True), "next"), domain="vendor"))
    model.opset_import.append(helper.make_opsetid("vendor", 3))
    model.doc_string, model.producer_name, model.graph.node[2].doc_string = "doc", "me", "the conv"
    helper.set_model_props(model, {"labels": "cat,dog"})
    result, report = folded(model)
    assert actions(report) == ["folded", "folded"]
    first, conv, last = result.graph.node
    assert (first, last) == (model.graph.node[0], model.graph.node[-1])
    assert (conv.name, conv.doc_string) == ("conv1", "the conv")
    assert list(conv.input) == [first.output[0], *model.graph.node[2].input[1:]]
    for field in "opset_import", "doc_string", "producer_name", "metadata_props", "ir_version":
        assert getattr(result, field) == getattr(model, field)
    assert list(result.graph.input) == list(model.graph.input)


def test_an_old_model_lists_its_weights_as_inputs():
    g = Layers(opset=8)
    model = g.model(g.bn(g.point(g.image())))
    inputs, model.ir_version = inputs_for(model), 3
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    result, _ = check(model, inputs)
    assert [value.name for value in result.graph.input] == ["input1", "weight1", "conv1.bias"]


def test_weights_from_a_constant_subgraph_leave_with_it():
    g = Layers()
    w = g.op("Mul", g.transpose(g.weights(4, 4, 1, 1), 1, 0, 2, 3), g.constant(2))
    result, _ = check(g.model(g.bn(g.op("Conv", g.image(), w))))
    assert (operators(result), len(result.graph.initializer)) == (["Conv"], 2)


def test_gemm_with_every_attribute():
    g = Layers()
    attributes = {"alpha": 0.5, "beta": -2.0, "transA": 1, "transB": 1}
    x = g.op("Mul", g.input(3, 3), g.weights(3, 1))
    y = g.op("Gemm", x, g.weights(3, 3), g.weights(3, 1), **attributes)
    assert operators(check(g.model(g.bn(y)))[0]) == ["Gemm"]


@pytest.mark.parametrize(("size", "action"), [(6, "folded"), (7, "kept"), ("h", "kept")])
def test_same_padding_may_come_to_none(size, action):
    g = Layers()
    x = g.bn(g.input(1, 4, size))
    model = g.model(g.op("Conv", x, g.weights(4, 4, 2), strides=[2], auto_pad="SAME_UPPER"))
    x = np.ones((1, 4, 6 if size == 6 else 7), np.float32)
    assert actions(check(model, {"input1": x})[1]) == [action]


def test_wrap_padding_is_exact():
    g = Layers()
    model = g.model(g.conv(g.pad(g.bn(g.image()), 1, "wrap"), 4, 3, pad=0))
    assert operators(check(model)[0]) == ["Pad", "Conv"]


@pytest.mark.parametrize("target", ["minus-one", "from-shape"])
def test_a_flatten_with_an_open_batch(target):
    g = Layers()
    x = g.bn(g.input("n", 4, 2, 2))
    sizes = g.constant([-1, 16], np.int64)
    if target == "from-shape":
        batch = g.op("Gather", g.op("Shape", x), g.constant([0], np.int64))
        sizes = g.op("Concat", batch, g.constant([-1], np.int64), axis=0)
    model = g.model(g.dense(g.op("Reshape", x, sizes, channels=16), 3))
    x = g.rng.normal(size=(3, 4, 2, 2)).astype(np.float32)
    assert actions(check(model, {"input1": x})[1]) == ["folded"]


def test_open_sizes_that_may_mix_channels():
    g = Layers()
    x = g.point(g.input("?", 4, "?"))
    model = g.model(g.bn(g.op("Reshape", x, g.constant([-1, 4, 3], np.int64))))
    _, report = check(model, {"input1": g.rng.normal(size=(1, 4, 6)).astype(np.float32)})
    assert "may mix channels" in report.batch_norms[0].reason


@pytest.mark.parametrize(
    ("scales", "attributes", "reason"),
    [
        ([1, 1.2, 1, 1], {}, "mixes axis 1"),
        ([1, 1, 2, 2], {"coordinate_transformation_mode": "tf_crop_and_resize"}, "extrapolate"),
    ],
)
def test_resizes_that_do_not_let_it_through(scales, attributes, reason):
    g = Layers()
    roi = g.constant([0, 0, -1, -1, 1, 1, 2, 2])
    y = g.op("Resize", g.point(g.image()), roi, g.constant(scales), mode="linear", **attributes)
    assert reason in folded(g.model(g.bn(y)))[1].batch_norms[0].reason


def _branch(g, build):
    start = len(g.nodes)
    result = helper.make_tensor_value_info(build().name, TensorProto.FLOAT, [2, 4, 6, 6])
    g.nodes, nodes = g.nodes[:start], g.nodes[start:]
    return helper.make_graph(nodes, "branch", [], [result])


@pytest.mark.parametrize("flag", [False, True])
def test_branches_read_the_graph_around_them(flag):
    g = Layers()
    x, condition = g.image(), g.input(dtype=bool)
    private, shared = g.point(x), g.point(x)
    then = _branch(g, lambda: g.bn(private))
    other = _branch(g, lambda: g.op("Add", g.bn(shared, "stays"), g.bn(g.point(shared), "inner")))
    model = g.model(g.op("If", condition, then_branch=then, else_branch=other))
    inputs = inputs_for(model) | {"input2": np.array(flag)}
    result, report = check(model, inputs)
    assert {r.name: r.into for r in report.batch_norms} == {
        "bn": ("conv1",),
        "stays": (),
        "inner": ("conv3",),
    }
    (got,) = onnxruntime.InferenceSession(result.SerializeToString()).run(None, inputs)
    assert_close(got, reference.evaluate(model, inputs)[0])


def test_bfloat16_stays_bfloat16():
    g = Layers(dtype=ml_dtypes.bfloat16, opset=22)
    model = g.model(g.bn(g.point(g.image())))
    result, _ = check(model, tolerance=2**-7)
    assert [t.data_type for t in result.graph.initializer] == [TensorProto.BFLOAT16] * 2


def test_repair_of_a_batch_norm_that_is_kept():
    g = Layers()
    result, _ = folded(g.model(g.bn(g.image(), variance=[0, 1, 1e-12, 4])), zero_variance="repair")
    assert numpy_helper.to_array(result.graph.initializer[3]).tolist() == [2.5, 1, 2.5, 4]


def test_a_batch_norm_that_nothing_reads():
    g = Layers()
    g.bn(y := g.point(g.image()), "unread")
    _, report = check(g.model(g.bn(y)))
    assert [(r.reason, r.into) for r in report.batch_norms] == [
        ("nothing reads its result", ()),
        ("", ("conv1",)),
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: g.op("BatchNormalization", g.image(), *[g.weights(3)] * 4, name="bn"), "4 ch"),
        (lambda g: g.op("BatchNormalization", g.input(4), *[g.weights(4)] * 4, name="bn"), "axis"),
        (lambda g: g.bn(g.image(), epsilon=-1e-3), "epsilon -0.001"),
        (lambda g: g.bn(g.image(), variance=-1), "negative variance"),
        (lambda g: g.bn(g.image(), variance=[1, 0, 1, 1], epsilon=0.0), "both zero in channel 1"),
        (lambda g: g.bn(g.image(), variance=np.nan), "variance that is NaN"),
        (lambda g: g.bn(g.image(), mean=np.inf), "mean that is NaN or infinite"),
    ],
)
def test_bad_parameters_name_the_layer(build, message):
    g = Layers()
    with pytest.raises(Error, match=f"BatchNorm 'bn' .*{message}"):
        folded(g.model(build(g)))
