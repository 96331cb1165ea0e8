"""Several shapes in one model, shapes that are built when they come, and an open batch."""

import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st

import tvm_passes
from tests import reference
from tests.runtime.support import assert_runs, classifier, noise
from tests.support import assert_close, pretending
from tvm_passes.compare.net import Net
from tvm_passes.deploy import toolchain
from tvm_passes.request import Request
from tvm_passes.runtime import batches, shapes
from tvm_passes.runtime.runner import CpuRunner


@pytest.fixture
def compiled_for(monkeypatch):
    """The first input's shapes in each build."""
    seen, library = [], Request.library

    def noting(request, *args):
        seen.append([signature.shapes[0] for signature in request.signatures])
        return library(request, *args)

    monkeypatch.setattr(Request, "library", noting)
    return seen


def test_listed_shapes_run_from_memory_from_a_library_and_on_tvm_alone(tmp_path):
    graph, inputs = classifier(1, 3, 8, "width"), [noise(1, 3, 8, n) for n in (40, 7, 16)]
    listed = [{"x": x.shape} for x in (*inputs, inputs[0])]
    (model := tvm_passes.compile(graph, input_shapes=listed)).save(path := tmp_path / "model.so")
    for each in model, tvm_passes.load(path):
        for x in inputs:
            assert_runs(each, graph, x)
        with pytest.raises(
            tvm_passes.Error, match=r"for 'x' \(1, 3, 8, 40\) or .*, not for .* 9\)"
        ):
            each.run({"x": noise(1, 3, 8, 9)})
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())
    manifest = json.loads(machine["tvm_passes_manifest"]())
    assert manifest["tvm_passes_format"] == 2
    for shape, x in zip(manifest["shapes"], inputs, strict=True):
        assert shape["inputs"] == [{"name": "x", "dtype": "float32", "shape": list(x.shape)}]
        y = machine[shape["function"]](tvm.runtime.tensor(x))[1].numpy()
        assert_close(y, reference.evaluate(graph, {"x": x})[1])


def test_a_list_of_one_shape_is_format_1_and_each_of_several_must_be_fixed(tmp_path):
    graph = classifier("n", 3, 8, "width")
    tvm_passes.compile(graph, input_shapes=[{"x": (1, 3, 8, 8)}] * 2).save(tmp_path / "model.so")
    assert b'{"tvm_passes_format": 1' in (tmp_path / "model.so").read_bytes()
    with pytest.raises(tvm_passes.Error, match="has open dimensions"):
        tvm_passes.compile(graph, input_shapes=[{"x": (1, 3, 8, 8)}, {}])


def test_listed_shapes_pack_their_weights_alike_where_alone_they_would_not():
    net = Net()
    graph = net.model(net.conv(net.input(1, 64, 1, "width", name="x"), 64, 1))
    listed = [{"x": (1, 64, 1, width)} for width in (4, 6, 7)]
    with pretending("avx512"):
        alone = [tvm_passes.compile(graph, input_shapes=each)._latest for each in listed]
        model = tvm_passes.compile(graph, input_shapes=listed)
    assert len({digest for build in alone for digest in build.weights}) > 1
    assert len(model._latest.weights) == 1
    for each in listed:
        assert_runs(model, graph, noise(*each["x"]))


@pytest.mark.parametrize("has_linker", [True, False])
def test_a_new_shape_reuses_weights_and_equal_kernels(has_linker, monkeypatch):
    if not has_linker:
        monkeypatch.setattr(toolchain, "_candidates", lambda *_: ())
    model, builds = tvm_passes.compile(graph := classifier(1, 3, 20, "width", width=64)), []
    for width in 20, 24:
        assert_runs(model, graph, noise(1, 3, 20, width))
        builds.append(model._latest)
    first, second = builds
    assert first.weights
    assert all(second.weights[digest] is weight for digest, weight in first.weights.items())
    earlier, own = second.executable.parts
    assert own.is_linked == has_linker
    assert [earlier] == first.executable.parts
    assert "tvm_passes_dense" in earlier.symbols
    assert not any("dense" in name for name in own.symbols)


def test_only_the_shapes_used_last_are_kept(monkeypatch):
    monkeypatch.setattr(shapes, "BUILDS_KEPT", 3)
    net = Net()
    model, builds = tvm_passes.compile(net.model(net.relu(net.input(1, -1, name="x")))), {}
    for n in 1, 2, 3, 1, 4, 5:
        assert model.run({"x": np.ones((1, n), np.float32)})[0].tolist() == [[1] * n]
        builds[n] = weakref.ref(model._latest)
    assert [n for n, build in builds.items() if build()] == [1, 4, 5]


def test_a_build_holds_up_only_those_who_wait_for_it(compiled_for):
    model = tvm_passes.compile(graph := classifier(1, 3, 8, "width"))
    assert_runs(model, graph, ready := noise(1, 3, 8, 8))
    has_begun, may_end, library = threading.Event(), threading.Event(), Request.library

    def slow(*args):
        has_begun.set()
        assert may_end.wait(60)
        return library(*args)

    with ThreadPoolExecutor(3) as threads, mock.patch.object(Request, "library", slow):
        waiting = [threads.submit(assert_runs, model, graph, noise(1, 3, 8, 9)) for _ in range(3)]
        assert has_begun.wait(60)
        assert_runs(model, graph, ready)
        may_end.set()
        for each in waiting:
            each.result()
    assert compiled_for == [[(1, 3, 8, 8)], [(1, 3, 8, 9)]]


def test_three_sizes_serve_any_batch_and_can_be_saved(compiled_for, tmp_path):
    model = tvm_passes.compile(graph := classifier("n", 3, 37, 30))
    for rows in 7, 1, 2, 33, 5, 70:
        assert_runs(model, graph, noise(rows, 3, 37, 30))
    assert len(compiled_for) == 3
    assert not model.report.warnings
    model.save(path := tmp_path / "model.so")
    loaded = tvm_passes.load(path)
    for rows in range(1, 20):
        out = [np.full((rows, *shape), np.nan, np.float32) for shape in ((16, 37, 30), (24,))]
        assert_runs(loaded, graph, x := noise(rows, 3, 37, 30), out=out)
        assert all((a == b).all() for a, b in zip(out, model.run({"x": x}), strict=True))
    with pytest.raises(tvm_passes.Error, match="at least one"):
        loaded.run({"x": noise(0, 3, 37, 30)})


def test_many_cheap_rows_take_few_pieces(compiled_for):
    net = Net()
    model = tvm_passes.compile(net.model(net.relu(net.input("n", name="x"))))
    with mock.patch.object(CpuRunner, "run", autospec=True, side_effect=CpuRunner.run) as spy:
        (y,) = model.run({"x": (x := noise(300_001))})
    assert (y == x.clip(0)).all()
    assert spy.call_count < 40
    assert len(compiled_for) <= 6


def test_a_piece_that_is_short_of_rows_and_an_input_that_all_rows_share(compiled_for):
    """The weights cost so much that spare rows are free. A row of zeros would divide by zero."""
    net = Net()
    x, table, by = net.input("n", 512, name="x"), net.input(9, 1, name="table"), "by"
    picked = net.op("Div", net.constant(8, np.int64), net.input("n", name=by, dtype=np.int64))
    y = net.op("Add", net.dense(x, 2048), net.op("Gather", table, picked))
    model, inputs = tvm_passes.compile(graph := net.model(y, x)), {"table": noise(9, 1)}
    for rows in 2, 3, 5, 11:
        inputs |= {"x": noise(rows, 512), by: np.arange(1, rows + 1)}
        weights, bias = (np.float64(onnx_array(graph, i)) for i in (1, 2))
        want = inputs["x"] @ weights.T + bias + inputs["table"][8 // inputs[by]]
        got, same = model.run(inputs)
        assert_close(got, want)
        assert (same == inputs["x"]).all()
    sizes = batches.best_sizes(costs := model._code._costs)
    assert any(sum(batches.pieces(rows, sizes, costs)) > rows for rows in (2, 3, 5, 11))


def onnx_array(graph, number):
    tensor = graph.graph.initializer[number]
    return np.frombuffer(tensor.raw_data, np.float32).reshape(tensor.dims)


def test_rows_that_mix_are_built_for_each_size_and_the_user_hears_why(compiled_for, tmp_path):
    net = Net()
    graph = net.model(net.op("Softmax", net.input("n", 4, name="x"), axis=0, name="across"))
    model = tvm_passes.compile(graph)
    with pytest.warns(UserWarning, match="anew for each batch size, since Softmax 'across'"):
        (y,) = model.run({"x": np.ones((5, 4), np.float32)})
    assert_close(y, np.full((5, 4), 0.2))
    assert compiled_for == [[(5, 4)]]
    assert "'across'" in model.report.warnings[0]
    with pytest.raises(tvm_passes.Error, match=r"any batch .* 'across'.* --input-shape x=1,4"):
        model.save(tmp_path / "model.so")


def test_an_open_batch_is_saved_for_a_board(tmp_path):
    tvm_passes.compile(classifier("n", 3, 8, 8), "raspberry-pi-4").save(tmp_path / "model.so")
    assert b'"open_batch": ["x"]' in (tmp_path / "model.so").read_bytes()


@given(
    st.lists(st.tuples(st.floats(0, 1e7), st.floats(0, 1e8)), max_size=5), st.integers(1, 10_000)
)
def test_pieces_cover_the_rows_and_only_the_last_is_short(kernels, rows):
    sizes = batches.best_sizes(costs := batches.estimated_costs(kernels))
    cut = batches.pieces(rows, sizes, costs)
    assert set(cut) <= set(sizes)
    assert sum(cut[:-1]) < rows <= sum(cut)
