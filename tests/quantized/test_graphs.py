"""Quantized layers together: what is fused, what is stored, and how exporters spell them."""

from dataclasses import replace

import numpy as np
import pytest
from tvm import relax

import tvm_passes
from tests.deploy.support import bundle_of, run
from tests.quantized.support import Bytes, QuantizedNet, calls, conv_of
from tests.reference import windows
from tests.support import TARGET, const, function_of, layers
from tvm_passes.fold.plan import Options
from tvm_passes.kernels.cpu.machine import Machine
from tvm_passes.program import read_program
from tvm_passes.relax.pipeline import Pipeline

PADS = {"pads": [1] * 4}
ON_A_CPU = TARGET == "host"


def conv(net, x, channels, size=1, group=1, **window):
    w = net.filters(net.drawn((channels, x.values.shape[1] // group, size, size), np.int8))
    return net.layer(x, w, group=group, pads=[size // 2] * 4, **window)


def relu(net, y, real):
    return net.op("Relu", y), np.maximum(real, 0)


def added(net, a, b):
    return net.op("Add", net.dequantize(a), net.dequantize(b)), a.real + b.real


def stored_dtypes(net):
    """Of what the kernels write."""
    program, target = read_program(net.built()), tvm_passes.target("host")
    with target:
        module = Pipeline(Options(), True)(program.folded(program.signature, Options())[0])
    values = (b.value for block in module["main"].body.blocks for b in block.bindings)
    return {str(x.ty.dtype) for x in values if "alloc_tensor" in str(getattr(x, "op", ""))}


def residual_blocks(net, dtype=np.uint8, images=1, side=10):
    x = net.quantize(*relu(net, *conv(net, net.activations(images, 3, side, side), 16, 3)), dtype)
    pool = {"kernel_shape": [3, 3], "strides": [2, 2], **PADS}
    pooled = net.op("MaxPool", net.dequantize(x), **pool)
    x = net.quantize(pooled, windows.max_pool(x.real, **pool), like=x)
    y = net.quantize(*conv(net, x, 16, 3), dtype)
    x = net.quantize(*relu(net, *added(net, x, y)), dtype)
    a, b = (net.quantize(*conv(net, x, 24, size, strides=[2, 2]), dtype) for size in (3, 1))
    return net.quantize(*relu(net, *added(net, a, b)), dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_residual_blocks_store_only_bytes(dtype):
    net = QuantizedNet()
    x = residual_blocks(net, dtype)
    mean = net.op("GlobalAveragePool", net.dequantize(x))
    net.expect_quantized(mean, x.real.mean((2, 3), keepdims=True), dtype)
    compiled = net.check()
    if ON_A_CPU:
        assert len(layers(compiled)) == 6
        assert stored_dtypes(net) <= {"uint8", "int8"}


def test_a_large_batch_is_cut_only_at_bytes():
    net = QuantizedNet(3)
    x = residual_blocks(net, images=3)
    net.expect(x.tensor, x.values)
    compiled = net.check(replace(Machine.of(tvm_passes.target("host")), l2_bytes=1 << 10))
    assert len(layers(compiled)) > len([call for call in calls(compiled) if call.operations]) == 4
    assert not any("conv2d" in name for name in layers(compiled))


def test_an_inverted_residual_with_a_hard_swish():
    net = QuantizedNet(1)
    x = net.activations(1, 8, 12, 12)
    y, real = conv(net, x, 48)
    wide = net.quantize(net.op("Clip", y, net.constant(-1), net.constant(6)), real.clip(-1, 6))
    wide = net.quantize(*conv(net, wide, 48, 3, group=48))
    real = wide.real * (wide.real / 6 + 0.5).clip(0, 1)
    wide = net.quantize(
        net.op("Mul", y := net.dequantize(wide), net.op("HardSigmoid", y, alpha=1 / 6)), real
    )
    net.expect_quantized(*added(net, x, net.quantize(*conv(net, wide, 8))))
    compiled = net.check()
    assert not ON_A_CPU or layers(compiled) == ["conv_depthwise", "conv"]


def test_a_dense_block_with_a_batch_norm_between_quantized_tensors():
    net = QuantizedNet(2)
    x = net.quantize(*conv(net, net.activations(1, 8, 8, 8), 16))
    y = net.quantize(*conv(net, x, 16, 3))
    both = net.op("Concat", net.dequantize(x), net.dequantize(y), axis=1)
    x = net.quantize(both, np.concatenate([x.real, y.real], 1))
    scale = net.filters(net.drawn(32, np.int8), axis=None)
    shift, mean, variance = np.float32(net.rng.uniform(0.5, 1.5, (3, 32, 1, 1)))
    vectors = (net.constant(each.ravel()) for each in (shift, mean, variance))
    y = net.op("BatchNormalization", net.dequantize(x), net.dequantize(scale), *vectors)
    real = (x.real - mean) / np.sqrt(variance + 1e-5) * scale.real.reshape(-1, 1, 1) + shift
    x = net.quantize(*conv(net, net.quantize(*relu(net, y, real)), 8))
    pool = {"kernel_shape": [2, 2], "strides": [2, 2]}
    net.expect_quantized(
        net.op("AveragePool", net.dequantize(x), **pool), windows.average_pool(x.real, **pool)
    )
    compiled = net.check()
    (record,) = compiled.report.to_dict()["batch_norms"]
    assert (record["into"], "dequantizelinear" in record["reason"]) == ([], True)
    if ON_A_CPU:
        assert len(layers(compiled)) == 5
        assert stored_dtypes(net) == {"uint8"}


def test_pads_slices_and_upsampling_move_bytes():
    net = QuantizedNet()
    x = net.quantize(*conv(net, net.activations(1, 8, 5, 5), 32))
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    y = replace(net.dequantize(x), channels=32, rank=4)
    y = net.pad(net.upsample(net.split(y, 2)[1], 2, **nearest), 1, "constant")
    real = np.pad(x.real[:, 16:].repeat(2, 2).repeat(2, 3), [(0, 0), (0, 0), (1, 1), (1, 1)])
    w = net.filters(net.drawn((8, 16, 3, 3), np.int8))
    net.expect_quantized(net.op("Conv", y, net.dequantize(w)), conv_of(real, w.real))
    compiled = net.check()
    assert not ON_A_CPU or {call.number_type for call in calls(compiled)} == {"int8"}


def test_float_layers_among_quantized_ones_keep_their_kernels():
    net = QuantizedNet()
    x = net.quantize(*conv(net, net.activations(1, 8, 16, 16), 32))
    w = np.float32(net.rng.normal(0, 0.1, (32, 32, 3, 3)))
    y = net.op("Conv", net.dequantize(x), net.constant(w), **PADS)
    net.expect_quantized(y, conv_of(x.real, w.astype(float), **PADS))
    found = [(c.kernel, c.number_type) for c in calls(net.check()) if c.operations]
    assert not ON_A_CPU or found == [("conv", "int8"), ("winograd", "float32")]


def test_channels_last_as_tensorflows_converter_writes_it():
    net = QuantizedNet()
    x = net.activations(1, 6, 6, 8, dtype=np.int8)
    for _ in range(2):
        w = net.filters(net.drawn((8, 3, 3, 8), np.int8))
        given = (net.op("Transpose", net.dequantize(t), perm=[0, 3, 1, 2]) for t in (x, w))
        y = net.op("Transpose", net.op("Conv", *given, **PADS), perm=[0, 2, 3, 1])
        real = conv_of(np.moveaxis(x.real, 3, 1), np.moveaxis(w.real, 3, 1), **PADS)
        x = net.quantize(*relu(net, y, np.moveaxis(real, 1, 3)), np.int8)
    net.expect(x.tensor, x.values)
    compiled = net.check()
    if ON_A_CPU:
        assert [c.number_type for c in calls(compiled) if c.operations] == ["int8"] * 2
        assert layers(compiled) == ["transpose", "conv", "conv"]


def test_casts_and_float_weights_as_pytorchs_exporter_writes_them():
    net = QuantizedNet(opset=13)
    x, w = net.activations(1, 8, 6, 6), net.filters(net.drawn((16, 8, 1, 1), np.int8))
    x = replace(x, tensor=net.op("Cast", x.tensor, to=2))
    trained = net.op("QuantizeLinear", net.constant(w.real), *net.parameters(w), axis=0)
    bias = np.float32(net.rng.normal(size=(16, 1, 1)))
    given = (
        net.dequantize(x),
        net.dequantize(replace(w, tensor=trained)),
        net.constant(bias.ravel()),
    )
    net.expect_quantized(net.op("Conv", *given), conv_of(x.real, w.real) + bias)
    found = [c.number_type for c in calls(net.check()) if c.operations]
    assert found == ["int8" if ON_A_CPU else "float32"]


def test_scales_that_vary_within_a_sum_are_computed_in_floats():
    net = QuantizedNet()
    x, w = net.activations(1, 8, 4, 4), net.filters(net.drawn((8, 8, 1, 1), np.int8), axis=1)
    net.expect(net.op("Conv", *map(net.dequantize, (x, w))), conv_of(x.real, w.real))
    x = replace(x, scale=np.float32(net.rng.uniform(1, 2, 8)), zero=net.drawn(8, np.uint8), axis=1)
    w = replace(w, axis=0)
    net.expect(net.op("Conv", *map(net.dequantize, (x, w))), conv_of(x.real, w.real))
    assert all(c.number_type.startswith("float32") for c in calls(net.check()) if c.operations)


def test_a_zero_point_that_is_known_only_at_run_time():
    net = QuantizedNet()
    values = np.float32(net.rng.integers(-55, 201, (1, 16, 8, 8)))
    values.flat[:2] = -55, 200
    q = net.op("DynamicQuantizeLinear", net.fed(values))
    net.nodes[-1].output.extend(["scale", "zero"])
    w = net.filters(net.drawn((40, 16, 3, 3), np.uint8), axis=None, zero=100)
    y = net.op("ConvInteger", q, w.tensor, replace(q, name="zero"), net.parameters(w)[1], **PADS)
    net.expect(y, conv_of(values.astype(float), w.centred, **PADS).astype(np.int32))
    found = {c.number_type for c in calls(net.check()) if c.operations}
    assert not ON_A_CPU or found == {"int8"}


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_model_with_only_its_weights_quantized_stores_them_as_bytes(dtype):
    net, count = QuantizedNet(), 0
    x = net.fed(real := np.float32(net.rng.normal(size=(1, 64, 16, 16))))
    for shape, stride in ((64, 64, 3, 3), 1), ((96, 64, 3, 3), 2):
        w = net.filters(net.drawn(shape, dtype), zero=0 if dtype == np.int8 else 121)
        x = net.op("Conv", x, net.dequantize(w), strides=[stride] * 2, **PADS)
        real = conv_of(real.astype(float), w.real, strides=[stride] * 2, **PADS)
        count += w.values.size
    w = net.filters(net.drawn((96 * 64, 64), dtype), axis=1, zero=0 if dtype == np.int8 else 130)
    net.expect(
        net.op("MatMul", net.op("Flatten", x), net.dequantize(w)), real.reshape(1, -1) @ w.real
    )
    assert "winograd" in layers(net.check())
    bundle = bundle_of(net.built(), "raspberry-pi-4")
    assert bundle.memory.weights.resident_bytes < 1.1 * (count + w.values.size)
    net.assert_right(run(bundle, net.feeds, "raspberry-pi-4"))


def test_a_relax_module_with_its_own_quantize_and_dequantize():
    net = QuantizedNet()
    x, w = net.activations(1, 8, 5, 5, zero=3), net.filters(net.drawn((8, 8, 3, 3), np.int8))

    def real(values, of: Bytes):
        scale, zero = (relax.const(each, each.dtype.name) for each in (of.scale, of.zero))
        return relax.op.dequantize(values, scale, zero, 0)

    module = function_of(
        lambda q: relax.op.nn.conv2d(real(q, x), real(const(w.values), w)), q=x.values
    )
    compiled = tvm_passes.compile(module, TARGET)
    np.testing.assert_allclose(
        compiled.run({"q": x.values})[0], conv_of(x.real, w.real), 1e-6, 1e-5
    )
    assert not ON_A_CPU or [c.number_type for c in calls(compiled) if c.operations] == ["int8"]


def test_tensors_of_any_rank_are_converted():
    net = QuantizedNet()
    for shape in (), (1,), (7,), (3, 1100), (1, 2, 1, 3, 2):
        x = net.activations(*shape, dtype=np.int8)
        net.expect(net.dequantize(x), x.real)
        values = np.float32(net.rng.normal(size=shape))
        net.expect_quantized(net.fed(np.asarray(values)), np.asarray(values, np.float64))
    net.check()


def test_the_dense_layers_of_tokens_are_int8_between_float_norms():
    net = QuantizedNet()
    x = net.activations(2, 9, 40)
    for columns in 48, 20:
        real = x.real
        real = (real - real.mean(-1, keepdims=True)) / np.sqrt(real.var(-1, keepdims=True) + 1e-5)
        y = net.op("LayerNormalization", net.dequantize(x), net.constant(np.ones(real.shape[-1])))
        x = net.expect_quantized(y, real)
        w = net.filters(net.drawn((real.shape[-1], columns), np.int8), axis=1)
        y = net.op("MatMul", net.dequantize(x), net.dequantize(w))
        x = net.expect_quantized(y, x.real @ w.real)
    names = [(call.kernel, call.number_type) for call in calls(net.check())]
    assert names.count(("dense", "int8")) == 2
    assert [kernel for kernel, _ in names].count("layer_norm") == 2
