"""Operators that take and give bytes, against numpy and against ONNX Runtime's own kernels."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

import tvm_passes
from tests.quantized.support import QuantizedNet, conv_of, is_tie
from tests.reference import windows
from tvm_passes.compare.peers import onnx_session
from tvm_passes.onnx.operator_form import CONTRIB, OF_ONNX_RUNTIME, STANDARD


class OperatorNet(QuantizedNet):
    def triple(self, x):
        return x.tensor, *self.parameters(x)

    def operator(self, kind, real, inputs, **attributes):
        """`inputs` takes the output's scale and zero point, and gives all the inputs."""
        e = self.encoding(real) if "Softmax" not in kind else self.probabilities()
        domain = {} if kind in STANDARD else {"domain": CONTRIB}
        y = self.op(kind, *inputs(self.parameters(e)), **domain, **attributes)
        values = (np.rint(real / e.scale) + e.zero).clip(0, 255).astype(np.uint8)
        self.expect(y, values, is_tie(real, e.scale))

    def probabilities(self):
        return replace(self.encoding(np.ones(1)), scale=np.float32(1 / 256))

    def built(self):
        model = super().built()
        model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
        return model


def every_operator(opset):
    """The weights are small enough for ONNX Runtime not to saturate."""
    net = OperatorNet(opset=opset)
    a, b = net.activations(1, 8, 6, 6), net.activations(1, 8, 6, 6, scale=0.03)
    first, second = net.triple(a), net.triple(b)

    def unary(kind, real, **attributes):
        net.operator(kind, real, lambda out: (*first, *out), **attributes)

    def binary(kind, real, x, w, bias=(), **attributes):
        given = *net.triple(x), *net.triple(w)
        order = (lambda out: (*given, *bias, *out)) if kind == "QGemm" else None
        net.operator(kind, real, order or (lambda out: (*given, *out, *bias)), **attributes)

    w = net.filters(net.drawn((8, 4, 3, 3), np.int8) // 2)
    bias, window = net.bias(a, w, 8), {"group": 2, "pads": [1, 0, 1, 0]}
    real = conv_of(a.real, w.real, **window) + bias.real.reshape(-1, 1, 1)
    binary("QLinearConv", real, a, w, [bias.tensor], **window)
    w = net.filters(net.drawn((6, 9), np.int8) // 2, axis=1)
    binary("QLinearMatMul", a.real @ w.real, a, w)
    x, w = net.activations(3, 20), net.filters(net.drawn((9, 20), np.int8) // 2)
    bias = net.bias(x, w, 9)
    binary("QGemm", 0.5 * (x.real @ w.real.T + bias.real), x, w, [bias.tensor], transB=1, alpha=0.5)
    y = net.op("QGemm", *net.triple(x), *net.triple(w), domain=CONTRIB, transB=1)
    net.expect(y, x.real @ w.real.T)
    binary("QLinearAdd", a.real + b.real, a, b)
    gate = net.activations(1, 8, 1, 1)
    binary("QLinearMul", a.real * gate.real, a, gate)
    unary("QLinearSigmoid", 1 / (1 + np.exp(-a.real)))
    unary("QLinearLeakyRelu", np.where(a.real < 0, 0.2 * a.real, a.real), alpha=0.2)
    unary("QLinearGlobalAveragePool", a.real.mean((2, 3), keepdims=True), channels_last=0)
    pool = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    unary("QLinearAveragePool", windows.average_pool(a.real, **pool), **pool)
    powers = np.exp(x.real)
    real = powers / powers.sum(1, keepdims=True)
    net.operator("QLinearSoftmax", real, lambda out: (*net.triple(x), *out), axis=1, opset=opset)
    real = np.concatenate([a.real, b.real], 1)
    net.operator("QLinearConcat", real, lambda out: (*out, *first, *second), axis=1)
    mask = net.rng.random((1, 8, 6, 6)) < 0.5
    real = np.where(mask, a.real, b.real)
    net.operator("QLinearWhere", real, lambda out: (net.fed(mask), *first, *second, *out))
    net.expect(net.op("DequantizeLinear", *first, domain=CONTRIB), a.real)
    return net


@pytest.mark.parametrize("opset", [11, 17])
def test_every_operator(opset):
    net = every_operator(opset)
    assert {node.op_type for node in net.nodes} >= {*STANDARD, *OF_ONNX_RUNTIME}
    net.check()
    theirs = onnx_session(net.built().SerializeToString(), 1, optimised=False).run(None, net.feeds)
    for got, (want, _) in zip(theirs, net.expected, strict=True):
        np.testing.assert_allclose(
            got.astype(float), want, atol=1 if want.dtype == np.uint8 else 1e-4
        )


def spoiled(kind, position, values):
    """A model whose node "layer" has these values for one of its inputs."""
    net = OperatorNet()
    x, w = net.activations(1, 4, 3, 3), net.filters(net.drawn((6, 4, 1, 1), np.int8))
    inputs, attributes = {
        "QuantizeLinear": ([net.dequantize(x), *net.parameters(x)], {}),
        "DequantizeLinear": ([*net.triple(w)], {"axis": 0}),
        "QLinearConv": ([*net.triple(x), *net.triple(w), *net.parameters(x)], {}),
        "QLinearAdd": ([*net.triple(x), *net.triple(x), *net.parameters(x)], {"domain": CONTRIB}),
        "ConvInteger": ([x.tensor, w.tensor, net.parameters(x)[1], net.parameters(w)[1]], {}),
    }[kind]
    inputs[position] = None if values is None else net.constant(values, values.dtype)
    y = net.op(kind, *inputs, name="layer", **attributes)
    net.outputs.append(net.op("Conv", net.dequantize(x), y) if kind == "DequantizeLinear" else y)
    return net.built()


@pytest.mark.parametrize(
    ("kind", "position", "values", "cause"),
    [
        ("QuantizeLinear", 1, np.float32(0), "scale of 0,"),
        ("QuantizeLinear", 1, np.float32(np.nan), "scale of nan"),
        ("QuantizeLinear", 2, np.uint8([1, 2, 3, 4]), "zero point of"),
        ("QuantizeLinear", 2, np.float32(0), "zero.point"),
        ("DequantizeLinear", 1, np.float32([1, 1, -2, 1, 1, 1]), "scale of -2"),
        ("DequantizeLinear", 2, np.zeros(5, np.int8), "zero point of"),
        ("DequantizeLinear", 2, np.zeros(6, np.uint8), "zero point of type uint8"),
        ("QLinearConv", 4, np.float32([np.inf] * 6), "scale of inf"),
        ("QLinearConv", 6, np.float32(-1), "scale of -1"),
        ("QLinearConv", 2, np.int8(0), "zero point of type int8"),
        ("QLinearConv", 5, np.zeros(2, np.int8), "zero point of"),
        ("QLinearAdd", 4, np.float32(0), "scale of 0,"),
        ("QLinearAdd", 6, None, "input 6 is missing"),
        ("ConvInteger", 3, np.zeros(4, np.int8), "zero point of shape"),
        ("ConvInteger", 2, np.int8(0), "zero_point has inconsistent type"),
    ],
)
def test_a_bad_scale_or_zero_point_is_refused_by_the_nodes_name(kind, position, values, cause):
    with pytest.raises(tvm_passes.Error, match=f"{kind} 'layer'.*{cause}"):
        tvm_passes.compile(spoiled(kind, position, values))
