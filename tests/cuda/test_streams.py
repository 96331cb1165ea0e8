"""Calls with arrays that are on a GPU. An emulated stream does its work as late as it may."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tvm

import tvm_passes
from tests import reference
from tests.cases.ops import normal
from tests.cuda import emulator
from tests.cuda.support import TORCH, Producer, TorchTensor, queue_read, target_with
from tests.support import assert_close
from tvm_passes.compare.net import Net
from tvm_passes.deploy import driver
from tvm_passes.runtime import gpu_arrays

SHAPE = 2, 4, 6, 5
FIRST, SECOND, THIRD = (normal(*SHAPE, seed=seed) for seed in range(3))
emulated = pytest.mark.skipif(not emulator.driver, reason="it reads the emulator's counters")
each_kind = pytest.mark.parametrize("kind", ["kernels", "graph", "host"])


@cache
def built(kind):
    """Softmax has scratch. The second output is the input, and "host" has a size that is open."""
    net = Net()
    x = net.input(*SHAPE, name="x")
    y = net.op("Softmax", net.conv(net.relu(net.conv(x, 8, 3)), 4, 1), axis=1)
    places = [net.op("NonZero", net.relu(x))] if kind == "host" else []
    model = net.model(y, x, *places)
    return model, tvm_passes.compile(model, target_with(cuda_graph=kind == "graph"))


def right(x):
    return reference.evaluate(built("kernels")[0], {"x": x})[0]


def run(kind, x):
    return built(kind)[1].run({"x": x})[0]


@pytest.fixture(autouse=True)
def streams(monkeypatch):
    """The first is current."""
    monkeypatch.setattr(gpu_arrays, "imported", lambda _: TORCH)
    made = [tvm.cuda().create_raw_stream() for _ in range(6)]
    monkeypatch.setattr(TORCH, "stream", made[0])
    with driver.current(0):
        yield made
        driver.synchronize()


def sink():
    return tvm.runtime.empty(SHAPE, "float32", tvm.cuda())


@each_kind
@pytest.mark.parametrize("producer", [TorchTensor, Producer])
def test_a_call_comes_between_the_callers_earlier_and_later_work(kind, producer, streams):
    x, second, third, copy = *map(producer, (FIRST, SECOND, THIRD)), sink()
    run(kind, x)
    x.overwrite(second)
    y = run(kind, x)
    x.overwrite(third)
    assert_close(queue_read(y, streams[0], copy)(), right(SECOND))


def test_inputs_from_two_streams():
    net = Net()
    model = net.model(net.op("Add", net.input(*SHAPE, name="a"), net.input(*SHAPE, name="b")))
    compiled, inputs = tvm_passes.compile(model, "cuda"), {"a": TorchTensor(FIRST), "b": sink()}
    second = TorchTensor(SECOND)
    compiled.run(inputs)
    driver.copy(inputs["b"].data_ptr(), second.memory.data_ptr(), SECOND.nbytes, stream=0)
    assert_close(compiled.run(inputs)[0].numpy(), FIRST + SECOND)


@each_kind
def test_a_result_is_ready_on_any_stream_and_for_tvm(kind, streams):
    xs, copy = [*map(TorchTensor, (FIRST, SECOND, THIRD))], sink()
    assert_close(queue_read(run(kind, xs[0]), streams[1], copy)(), right(FIRST))
    y = run(kind, xs[1])
    assert isinstance(y, tvm.runtime.Tensor)
    assert_close(y.numpy(), right(SECOND))
    assert_close(copy.copyfrom(run(kind, xs[2])).numpy(), right(THIRD))
    tvm.get_global_func("runtime.TVMTensorCopyFromTo")(y, copy)
    assert_close(copy.numpy(), right(SECOND))
    assert_close(run(kind, run(kind, xs[0])).numpy(), right(right(FIRST).astype("f")))


@each_kind
@pytest.mark.parametrize("reader", [0, 1, None])
def test_a_dropped_result_is_read_before_its_memory_is_used_again(kind, reader, streams):
    first, second, copies = TorchTensor(FIRST), TorchTensor(SECOND), (sink(), sink())
    run(kind, second)
    wait = queue_read(run(kind, first), 0 if reader is None else streams[reader], copies[0])
    assert_close(queue_read(run(kind, second), streams[0], copies[1])(), right(SECOND))
    assert_close(wait(), right(FIRST))


@each_kind
def test_results_that_are_kept_stay_right_on_more_streams_than_have_arenas(kind, streams):
    xs, results = [normal(*SHAPE, seed=seed) for seed in range(18)], []
    for x, TORCH.stream in zip([*map(TorchTensor, xs)], [*streams, *[0] * 12], strict=True):
        results.append(built(kind)[1].run({"x": x}))
    for x, (y, same, *places) in zip(xs[::-1], results[::-1], strict=True):
        assert_close(y.numpy(), right(x))
        np.testing.assert_array_equal(same.numpy(), x)
        assert [each.numpy().tolist() for each in places] == [
            np.array((x > 0).nonzero()).tolist()
        ] * len(places)


@each_kind
def test_threads_share_a_model(kind):
    xs = [normal(*SHAPE, seed=seed) for seed in range(12)]
    model = built(kind)[1]
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda x: model.run({"x": x})[0], xs)]
    for x, y in zip(xs, results, strict=True):
        assert_close(y, right(x))


@emulated
@pytest.mark.parametrize(("kind", "launches"), [("kernels", range(5, 20)), ("graph", [1])])
def test_a_steady_call_neither_allocates_nor_waits(kind, launches, streams):
    x, copy = TorchTensor(FIRST), sink()
    for _ in range(3):
        before = [emulator.variable(n).value for n in ("allocations", "waits", "launches")]
        wait = queue_read(y := run(kind, x), streams[0], copy)
    assert [emulator.variable(n).value for n in ("allocations", "waits")] == before[:2]
    assert emulator.variable("launches").value - before[2] in launches
    assert_close(wait(), y.numpy())


@each_kind
def test_any_view_is_taken(kind):
    views = (
        normal(2, 6, 5, 4).transpose(0, 3, 1, 2),
        normal(3, 4, 6, 5)[1:],
        normal(241)[1:].reshape(SHAPE),
        normal(2, 5, 12, 7)[:, 1:, ::-2, 1:6],
        np.broadcast_to(normal(1, 4, 1, 5), SHAPE),
    )
    for view in views:
        assert_close(run(kind, TorchTensor(view)).numpy(), right(view))


def test_views_of_any_dtype_beside_a_numpy_array():
    net, dtypes = Net(), ("bool", "float16", "int64", "float32")
    given = [net.input(3, 5, name=dtype, dtype=dtype) for dtype in dtypes]
    model = tvm_passes.compile(
        net.model(net.op("Sum", *(net.op("Cast", x, to=1) for x in given))), "cuda"
    )
    xs = {dtype: (np.arange(15).reshape(5, 3) % 4).astype(dtype).T for dtype in dtypes}
    (y,) = model.run(xs | {dtype: TorchTensor(xs[dtype]) for dtype in dtypes[:3]})
    np.testing.assert_array_equal(y.numpy(), sum(x.astype("f") for x in xs.values()))


@pytest.mark.skipif(len(driver.gpus()) < 2, reason="it needs two GPUs")
@each_kind
def test_a_model_runs_where_its_inputs_are_and_leaves_the_current_gpu(kind):
    TORCH.stream = 0
    outputs = built(kind)[1].run({"x": TorchTensor(FIRST, 1)})
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetDevice(ctypes.byref(number := ctypes.c_int())) == 0
    assert number.value == 0
    assert {y.__dlpack_device__() for y in outputs} == {(2, 1)}
    assert_close(outputs[0].numpy(), right(FIRST))


@pytest.mark.skipif(len(driver.gpus()) < 2, reason="it needs two GPUs")
def test_what_cannot_run_is_refused(monkeypatch):
    net, TORCH.stream = Net(), 0
    model = net.model(net.op("Add", net.input(*SHAPE, name="a"), net.input(*SHAPE, name="b")))
    compiled = tvm_passes.compile(model, "cuda")
    with pytest.raises(
        tvm_passes.Error, match="one GPU, but 'a' is on cuda:0 and 'b' is on cuda:1"
    ):
        compiled.run({"a": TorchTensor(FIRST), "b": TorchTensor(FIRST, 1)})
    first, second, *_ = driver.gpus()
    monkeypatch.setattr(driver, "gpus", lambda: (first, second._replace(capability=52)))
    with pytest.raises(tvm_passes.Error, match="which GPU 1, an sm_52, cannot run"):
        compiled.run({"a": TorchTensor(FIRST, 1), "b": FIRST})


def test_a_call_in_the_callers_capture_is_refused():
    x = TorchTensor(FIRST)

    def queue(stream):
        TORCH.stream = stream
        run("kernels", x)

    with pytest.raises(tvm_passes.Error, match="cannot be captured"):
        driver.Graph(queue)


def test_a_saved_model_keeps_its_graph_and_its_views_and_runs_in_tvm(tmp_path):
    built("graph")[1].save(path := tmp_path / "model.so")
    loaded, view = tvm_passes.load(path), normal(2, 6, 5, 4).transpose(0, 3, 1, 2)
    assert loaded._latest.manifest.cuda_graph
    for x in FIRST, view:
        assert_close(loaded.run({"x": TorchTensor(x)})[0].numpy(), right(x))
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cuda())
    y, _ = machine["main"](tvm.runtime.tensor(FIRST, tvm.cuda()))
    assert_close(y.numpy(), right(FIRST))

    # As a library that was saved with no direct function and no kernels for views.
    loaded = tvm_passes.load(path)
    runner = loaded._latest.runner()
    runner.entry = replace(runner.entry, direct=None, gathers=())
    assert_close(loaded.run({"x": TorchTensor(FIRST)})[0].numpy(), right(FIRST))
    with pytest.raises(tvm_passes.Error, match="'x' is not contiguous"):
        loaded.run({"x": TorchTensor(view)})


@pytest.mark.skipif(bool(emulator.driver), reason="it needs PyTorch on a GPU")
@each_kind
def test_with_pytorch_itself(kind, monkeypatch):
    import torch

    monkeypatch.undo()
    with torch.cuda.stream(torch.cuda.Stream()):
        given = torch.from_numpy(FIRST).cuda()
        run(kind, x := torch.zeros_like(given, memory_format=torch.channels_last))
        torch.cuda._sleep(100_000_000)
        y = torch.from_dlpack(run(kind, x.copy_(given)))
        x.zero_()
        assert_close(y.cpu().numpy(), right(FIRST))
