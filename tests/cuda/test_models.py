import ctypes
import os
from unittest import mock

import numpy as np
import pytest
import tvm
from tvm import te

import tvm_passes
from tests import reference, strategies
from tests.cases.folding import Layers
from tests.cases.ops import HOST, normal, test_any_gradient
from tests.cuda import emulator
from tests.cuda.support import target_with
from tests.deploy.support import every_kernel
from tests.kernels.te.test_llvm import CASES
from tests.quantized.support import calls
from tests.support import assert_close, check, inputs_for, kernels, layers
from tvm_passes import ops
from tvm_passes.compare.net import Net, resnet

gradient_of_shape = test_any_gradient.hypothesis.inner_test
del test_any_gradient


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_whole_model(dtype):
    names = kernels(check(every_kernel(dtype), tolerance=1e-2 if dtype == "float16" else None))
    assert names[:6] == ["conv", "max_pool", "conv", "instance_norm", "average_pool", "depthwise"]


@pytest.mark.skipif(emulator.driver is not None and "SLOW" not in os.environ, reason="emulated")
def test_resnet18():
    check(resnet())


@pytest.mark.parametrize(
    ("shape", "channels"),
    [((2, 4, 96, 96), 128), ((2, 20, 91, 91), 62), ((1, 36, 95, 95), 64), ((1, 8, 95, 95), 32)],
)
def test_each_tile_of_a_convolution(shape, channels):
    net = Net()
    check(net.model(net.relu(net.conv(strategies.blocked(net, net.input(*shape)), channels, 1))))


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((70, 8, 3, 3), id="many-teams-to-a-block"),
        pytest.param((8, 8, 130, 132), id="all-that-registers-hold"),
        pytest.param((1, 8, 201, 199), id="few-planes-split"),
    ],
)
def test_each_plan_for_planes(shape, is_last):
    net = Net()
    x = strategies.blocked(net, net.input(*shape)) if is_last else net.input(*shape)
    model = net.model(
        net.instance_norm(x), net.op("GlobalAveragePool", x), net.op("GlobalMaxPool", x)
    )
    check(model, inputs_for(model, mean=-300))
    if not is_last:
        gradient_of_shape(shape, np.float32, None)


@pytest.mark.parametrize(("multiprocessors", "run"), [(1, 4), (3, 2)])
def test_depthwise_threads_with_runs_of_pixels(multiprocessors, run):
    """No row is a whole number of runs. A window of 9 is too wide to share its inputs."""
    net = Net()
    x, target = (
        strategies.blocked(net, net.input(1, 16, 37, 27)),
        target_with(multiprocessors=multiprocessors),
    )
    outputs = (
        net.conv(x, 16, 3, group=16),
        net.conv(x, 64, 5, 2, group=16),
        net.conv(x, 16, 9, group=16),
    )
    found = calls(check(net.model(*outputs), target=target))
    assert [call.plan["run"] for call in found if "run" in call.plan] == [run, run, 1]


def test_an_epilogue_with_a_constant_zero():
    net = Net()
    y = net.op("Clip", net.conv(net.input(1, 4, 5, 5), 8, 3), net.constant(0), net.constant(1))
    assert layers(check(net.model(y))) == ["conv"]


def test_a_scan_of_more_rows_than_a_grid_is_high():
    net, x = Net(), np.arange(70_000 * 9, dtype="f").reshape(-1, 9) % 7
    model = net.model(net.op("CumSum", net.input(*x.shape, name="x"), net.constant(1, np.int64)))
    np.testing.assert_array_equal(tvm_passes.compile(model, "cuda").run({"x": x})[0], x.cumsum(1))


def test_a_values_name_stays_out_of_the_source():
    """The statistics of a BatchNorm in training are scratch, which TVM names after its input."""
    net, x = Net(), normal(2, 3, 4, 5)
    given = net.input(*x.shape, name="0 */ x;"), *(net.constant([n] * 3) for n in (1, 0, 0, 1))
    model = net.model(net.op("BatchNormalization", *given, training_mode=1))
    model.graph.node[0].output.extend(["mean", "variance"])
    (got,) = tvm_passes.compile(model, "cuda").run({"0 */ x;": x})
    centred = x - x.mean((0, 2, 3), np.float64, keepdims=True)
    assert_close(got, centred / np.sqrt(centred.var((0, 2, 3), keepdims=True) + 1e-5))


def test_batched_products():
    net = Net()
    x = net.input(2, 3, 19, 40)
    model = net.model(net.relu(net.op("MatMul", x, net.input(2, 3, 40, 21))))
    assert kernels(check(model)) == ["dense"]


def test_channels_last_holds_through_concat_and_resize():
    g = Layers()
    x = g.point(g.image(3), 5)
    y = g.upsample(g.concat(x, g.relu(x)), 2, mode="linear")
    assert kernels(check(g.model(g.point(g.relu(g.bn(y)), 3)))).count("relayout") == 1


def test_operators_without_a_kernel():
    net = Net()
    x = net.input(2, 37, 300)
    check(net.model(*(case(net, x) for case in CASES.values())))


def test_device_arrays_in_give_device_arrays_out():
    net = Net()
    x = net.input(1, 4, 8, 8, name="x")
    compiled = tvm_passes.compile(model := net.model(net.instance_norm(x), x), "cuda")
    given = tvm.runtime.tensor((inputs := inputs_for(model))["x"], tvm.cuda())
    with mock.patch.object(tvm.runtime.Tensor, "numpy", side_effect=AssertionError):
        outputs = compiled.run({"x": given})
        compiled.run({"x": given.copyfrom(normal(1, 4, 8, 8, seed=7))})
    for got, want in zip(outputs, reference.evaluate(model, inputs), strict=True):
        assert got.__dlpack_device__() == (2, 0)
        assert_close(got.numpy(), want)
    with pytest.raises(tvm_passes.Error, match="must be float32, not float16"):
        compiled.run({"x": tvm.runtime.empty((1, 4, 8, 8), "float16", tvm.cuda())})
    with pytest.raises(tvm_passes.Error, match=r"'x' is on cuda:0, and the model runs on cpu"):
        tvm_passes.compile(model).run({"x": given})


def test_several_shapes_in_one_library_and_out(tmp_path):
    net = Net()
    model = net.model(net.conv(net.input(1, 4, 8, "width", name="x"), 4, 3))
    inputs = [{"x": normal(1, 4, 8, width)} for width in (8, 5)]
    compiled = tvm_passes.compile(model, "cuda", [{"x": each["x"].shape} for each in inputs])
    compiled.save(path := tmp_path / "model.so")
    for each in inputs:
        tvm_passes.load(path).run(each, out=[y := np.empty_like(each["x"])])
        assert_close(y, reference.evaluate(model, each)[0])


@pytest.mark.parametrize("has_driver", [True, False])
def test_a_saved_model_needs_no_compiler(has_driver, tmp_path, monkeypatch):
    net = Net()
    model = net.model(net.instance_norm(net.conv(net.input(1, 4, 8, 8), 4, 3)))
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", str(int(not has_driver)))
    tvm_passes.compile(model, "cuda").save(path := tmp_path / "model.so")
    assert b"__global__" not in path.read_bytes()
    (got,) = tvm_passes.load(path).run(inputs := inputs_for(model))
    assert_close(got, reference.evaluate(model, inputs)[0])


@pytest.mark.parametrize("op", [lambda x: ops.max_pool(x, [2], strides=[2]), ops.global_max_pool])
def test_past_two_to_the_31_elements(op):
    """Only the last plane is filled and read. The emulator runs only the last blocks."""
    x = te.placeholder((1, (1 << 20) + 8, 4096), "int8")
    y = op(x)
    with HOST:
        kernel = tvm.compile(ops.schedule([x, y], HOST), HOST)
    tensors = [tvm.runtime.empty([int(n) for n in t.shape], "int8", tvm.cuda()) for t in (x, y)]

    def last(tensor):
        *_, planes, size = tensor.shape
        return tensor._create_view((size,), relative_byte_offset=(planes - 1) * size)

    last(tensors[0]).copyfrom(plane := np.random.default_rng(0).integers(1, 99, 4096, np.int8))
    limit = emulator.variable("last_blocks") if emulator.driver else ctypes.c_uint()
    try:
        limit.value = 4
        kernel(*tensors)
    finally:
        limit.value = -1
    got = last(tensors[1]).numpy()
    np.testing.assert_array_equal(got, plane.reshape(len(got), -1).max(1))
