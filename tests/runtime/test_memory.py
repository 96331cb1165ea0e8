"""`run(out=)`, what a call allocates, and what a model leaves behind."""

import resource
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import tvm_passes
from tests import reference
from tests.runtime.support import (
    assert_passes_in_a_fork,
    assert_runs,
    classifier,
    noise,
    resident_bytes,
)
from tests.support import assert_close
from tvm_passes.compare.net import Net
from tvm_passes.runtime.runner import new_output

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
GRAPH, X = classifier(1, 16, 64, 64), noise(1, 16, 64, 64)
SHAPES = (1, 16, 64, 64), (1, 24)


@pytest.fixture(scope="module")
def model():
    return tvm_passes.compile(GRAPH)


def aligned(shape):
    return new_output(("float32", shape))


def unaligned(shape):
    return np.empty(np.prod(shape) + 1, np.float32)[1:].reshape(shape)


def strided(shape):
    return np.empty((*shape, 2), np.float32)[..., 0]


@pytest.mark.parametrize("form", [aligned, unaligned, strided, torch.empty])
def test_out_is_written_into_and_returned(model, form):
    out = [*map(form, SHAPES)]
    returned = model.run({"x": X}, out=out)
    model.run({"x": -X})
    for got, given, want in zip(returned, out, reference.evaluate(GRAPH, {"x": X}), strict=True):
        assert got is given
        assert_close(np.asarray(got), want)


def test_out_may_be_the_input(model):
    (x := aligned(X.shape))[...] = X
    model.run({"x": x}, out=[x, aligned(SHAPES[1])])
    assert_close(x, reference.evaluate(GRAPH, {"x": X})[0])


def read_only(shape):
    return np.frombuffer(bytes(4 * np.prod(shape)), np.float32).reshape(shape)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda y: np.zeros((1, 24)), r"must be float32 of the shape \(1, 24\), not float64"),
        (lambda y: np.zeros(24, np.float32), r"not float32 of the shape \(24,\)"),
        (lambda y: read_only((1, 24)), "read-only"),
        (lambda y: [[0.0] * 24], "must be an array"),
        (lambda y: y[:, 0, 0, :24], "overlap"),
        (lambda y: torch.zeros(1, 1).expand(1, 24), "broadcast"),
    ],
)
def test_a_bad_out_is_refused_before_any_is_written(model, second, message):
    y = np.zeros(SHAPES[0], np.float32)
    with pytest.raises(tvm_passes.Error, match=message):
        model.run({"x": X}, out=[y, second(y)])
    with pytest.raises(tvm_passes.Error, match="an array for each output"):
        model.run({"x": X}, out=[y])
    assert not y.any()


def test_out_for_an_input_a_repeat_and_a_size_that_depends_on_the_data():
    net = Net()
    y = net.relu(x := net.input(4, name="x"))
    compiled = tvm_passes.compile(net.model(x, y, y, net.op("NonZero", y)))
    out = [*np.zeros((3, 4), np.float32), np.zeros((1, 2), np.int64)]
    compiled.run({"x": np.float32([1, -2, 3, 0])}, out=out)
    assert [y.tolist() for y in out] == [[1, -2, 3, 0], [1, 0, 3, 0], [1, 0, 3, 0], [[0, 2]]]
    with pytest.raises(tvm_passes.Error, match=r"must be int64 of the shape \(1, 4\)"):
        compiled.run({"x": np.ones(4, np.float32)}, out=out)


@pytest.mark.parametrize("form", [aligned, unaligned])
def test_a_steady_call_with_out_takes_no_memory(model, form):
    (x := form(X.shape))[...], out = X, [*map(form, SHAPES)]
    assert_runs(model, GRAPH, x, out=out)
    tracemalloc.start()
    try:
        model.run({"x": x}, out=out)
        assert tracemalloc.get_traced_memory()[1] < 8 << 10
    finally:
        tracemalloc.stop()
    before = resident_bytes()
    for _ in range(2000):
        model.run({"x": x}, out=out)
    assert resident_bytes() - before < 1 << 20


def test_a_dropped_model_gives_its_memory_back():
    compiled = tvm_passes.compile(classifier(1, 3, 400, 400, width=64))
    compiled.run({"x": np.ones((1, 3, 400, 400), np.float32)})
    before = resident_bytes()
    del compiled
    assert before - resident_bytes() > 64 * 400 * 400 * 4


def scratch_of_4_gb():
    net = Net()
    return net.model(net.conv(net.input(1, 16, 8, 8, name="x"), 16, 3, dilation=4000))


def tensor_of_4_gb(is_output):
    net = Net()
    y = net.upsample(net.conv(net.input(1, 16, 8, 8, name="x"), 16, 1), 1000)
    return net.model(y if is_output else net.op("ReduceMax", net.op("Softmax", y)))


@pytest.mark.parametrize("graph", [scratch_of_4_gb(), tensor_of_4_gb(True), tensor_of_4_gb(False)])
def test_running_out_of_memory_is_an_error_and_other_calls_go_on(model, graph):
    def test():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
        for _ in range(3):
            with pytest.raises(tvm_passes.Error, match="failed to run: out of memory"):
                large.run({"x": noise(1, 16, 8, 8)})
        assert_runs(model, GRAPH, X)

    large = tvm_passes.compile(graph)
    assert_passes_in_a_fork(test)
