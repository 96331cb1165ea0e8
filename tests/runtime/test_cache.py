import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import pytest
import tvm

import tvm_passes
from tests import reference
from tests.runtime.support import assert_passes_in_a_fork, assert_runs, classifier, noise
from tvm_passes import installed, program
from tvm_passes.deploy import library, toolchain
from tvm_passes.runtime import cache, fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
GRAPH, X = classifier(1, 3, 6, 6), noise(1, 3, 6, 6)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_PASSES_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def builds(folder):
    return [entry.path for entry in cache.entries(folder) if entry.is_build]


def is_built(model, graph=GRAPH, **options):
    """Whether it misses. Either way it must be right."""
    assert_runs(compiled := tvm_passes.compile(model, **options), graph, X)
    return compiled._latest.is_new


class ReadError(Exception):
    pass


def is_read(model, **options):
    """As `is_built`, without the time of a build."""
    with mock.patch.object(program, "read_program", side_effect=ReadError):
        try:
            tvm_passes.compile(model, **options)
        except ReadError:
            return True
    return False


def test_another_process_gets_the_same_bits_without_the_compiler(folder, tmp_path):
    onnx.save(graph := classifier("n", 3, 6, 6), tmp_path / "model.onnx")
    model = tvm_passes.compile(tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", x := noise(5, 3, 6, 6))
    want = assert_runs(model, graph, x)[0]
    code = """
import sys, numpy, tvm_passes
model = tvm_passes.compile("model.onnx")
numpy.save("y.npy", model.run({"x": numpy.load("x.npy")})[0])
print({"tvm", "onnx"} & set(sys.modules), model.report.batch_norms[0].action)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.split() == ["set()", "folded"]
    assert np.load(tmp_path / "y.npy").tobytes() == want.tobytes()
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o700, 0o600}


def test_the_key_covers_the_model_the_options_the_machine_and_the_software(tmp_path, monkeypatch):
    assert [is_built(GRAPH), is_built(GRAPH), is_read(GRAPH)] == [True, False, False]
    changed = classifier(1, 3, 6, 6)
    changed.graph.initializer[-1].raw_data = bytes(4) + GRAPH.graph.initializer[-1].raw_data[4:]
    assert is_built(changed, changed)
    (profile := tmp_path / "own.toml").write_text('format = 1\ncpu = "native"\nwinograd = false')
    for options in (
        {"threads": 1},
        {"zero_variance": "repair"},
        {"precision": "float16"},
        {"target": "x86-64-v3"},
        {"target": profile},
        {"target": tvm.target.Target("llvm")},
    ):
        assert is_read(GRAPH, **options)
    with tvm.transform.PassContext(config={"tirx.disable_vectorize": True}):
        assert is_read(GRAPH)
    with mock.patch.object(fingerprint, "_cpu", return_value=["another"]):
        assert is_read(GRAPH)
    (package := tmp_path / "package" / "targets").mkdir(parents=True)
    (package / "host.toml").touch()
    software = mock.patch.object(fingerprint, "_software", fingerprint._software.__wrapped__)
    with software:
        assert not is_read(GRAPH)
        with mock.patch.object(installed, "tvm_version", return_value="0.27.9"):
            assert is_read(GRAPH)
        monkeypatch.setattr(fingerprint, "_PACKAGE", package.parent)
        assert is_read(GRAPH)


def test_the_key_covers_external_data_and_not_the_path(tmp_path):
    def saved(name, graph):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "data").unlink(missing_ok=True)
        options = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
        onnx.save(
            onnx.load_from_string(graph.SerializeToString()), tmp_path / name / "m.onnx", **options
        )
        return tmp_path / name / "m.onnx"

    first = saved("first", GRAPH)
    assert is_built(first)
    assert not is_built(saved("second", GRAPH))
    content, other = first.read_bytes(), classifier(1, 3, 6, 6, seed=1)
    assert saved("first", other).read_bytes() == content
    assert is_built(first, other)


def test_an_open_model_is_built_from_a_proto_as_it_was():
    given, graph = (classifier(1, 3, 6, "width") for _ in range(2))
    model = tvm_passes.compile(given)
    given.graph.initializer[0].raw_data = bytes(len(given.graph.initializer[0].raw_data))
    assert_runs(model, graph, X)


def test_an_open_model_outlives_its_file(tmp_path):
    onnx.save(graph := classifier(1, 3, 6, "width"), path := tmp_path / "model.onnx")
    tvm_passes.compile(path)
    model = tvm_passes.compile(path)
    onnx.save(classifier(1, 3, 6, "width", seed=1), path)
    assert_runs(model, graph, X)


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, folder):
    def read(*args):
        os.utime(tmp_path / "data", (0, 0))
        return read_program(*args)

    graph, read_program = classifier(1, 3, 6, 6), program.read_program
    onnx.save(graph, path := tmp_path / "m.onnx", save_as_external_data=True, location="data")
    with (
        mock.patch.object(program, "read_program", read),
        pytest.raises(tvm_passes.Error, match="data changed while it was being read"),
    ):
        tvm_passes.compile(path)
    assert not cache.entries(folder)


def test_a_damaged_entry_is_built_again(folder):
    def flipped(content):
        middle = len(content) * 3 // 4
        return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]

    is_built(GRAPH)
    for damage in flipped, lambda content: content[:100]:
        for entry in cache.entries(folder):
            entry.path.write_bytes(damage(entry.path.read_bytes()))
        assert [is_built(GRAPH), is_built(GRAPH)] == [True, False]
        assert len(builds(folder)) == 1


def test_a_cached_model_is_saved_and_survives_clearing(folder, tmp_path):
    tvm_passes.compile(GRAPH)
    model = tvm_passes.compile(GRAPH)
    (folder / "notes.txt").write_text("the user's own")
    cache.clear(folder)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    model.save(tmp_path / "model.so")
    for each in model, tvm_passes.load(tmp_path / "model.so"):
        assert_runs(each, GRAPH, X)


def test_what_others_can_write_to_is_not_used(folder, monkeypatch):
    is_built(GRAPH)
    for mode in 0o770, 0o1707:
        folder.chmod(mode)
        with pytest.warns(UserWarning, match="is not used: other users can write to it"):
            assert is_read(GRAPH)
    folder.chmod(0o755)
    assert not is_read(GRAPH)
    with mock.patch("os.geteuid", return_value=12345), pytest.warns(match="another user"):
        assert is_read(GRAPH)
    for path in folder.iterdir():
        path.chmod(0o666)
    assert is_read(GRAPH)


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"TVM_PASSES_CACHE": ""}, None),
        ({"TVM_PASSES_CACHE": "~/builds"}, "/home/user/builds"),
        ({}, "/home/user/.cache/tvm-passes"),
        ({"XDG_CACHE_HOME": "/var/cache"}, "/var/cache/tvm-passes"),
        ({"XDG_CACHE_HOME": "relative"}, "/home/user/.cache/tvm-passes"),
    ],
)
def test_the_folder(variables, wanted):
    with mock.patch.dict(os.environ, {"HOME": "/home/user", **variables}, clear=True):
        assert (cache.folder() and str(cache.folder())) == wanted


def test_no_linker_or_no_room_costs_only_the_caching(folder, monkeypatch):
    def with_a_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        assert is_built(GRAPH)

    assert_passes_in_a_fork(with_a_full_disk)
    with mock.patch.object(toolchain, "_candidates", return_value=()):
        assert is_built(GRAPH)
    assert not builds(folder)
    assert all(path.is_file() for path in folder.iterdir())
    monkeypatch.setenv("TVM_PASSES_CACHE", "/proc/nothing/can/be/made/here")
    assert is_built(GRAPH)


def test_threads_of_a_new_process_that_can_write_nothing_compile_at_once(tmp_path):
    onnx.save(GRAPH, tmp_path / "model.onnx")
    code = """
import resource, numpy, tvm_passes
from concurrent.futures import ThreadPoolExecutor
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
def first(target):
    model = tvm_passes.compile("model.onnx", target)
    return model.run({"x": numpy.ones((1, 3, 6, 6), "f")})[1][0, 0]
print(*ThreadPoolExecutor(3).map(first, ["host", "own.toml", "host"]))
"""
    (tmp_path / "own.toml").write_text('format = 1\ncpu = "native"')
    printed = subprocess.check_output([sys.executable, "-Bc", code], cwd=tmp_path, text=True)
    want = reference.evaluate(GRAPH, {"x": np.ones(X.shape)})[1][0, 0]
    assert [*map(float, printed.split())] == pytest.approx([want] * 3, rel=1e-4)


def test_a_process_that_is_killed_leaves_nothing_for_long(folder):
    def killed(executable, path, scratch):
        path.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        with mock.patch.object(library, "link", killed):
            tvm_passes.compile(GRAPH)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert any(path.is_dir() for path in folder.iterdir())
    assert [is_built(GRAPH), is_built(GRAPH)] == [True, False]
    assert all(path.is_file() for path in folder.iterdir())


def test_a_draft_that_is_not_yet_locked_is_not_taken_for_abandoned(folder, monkeypatch):
    def after_another_writer(*args, **options):
        monkeypatch.setattr(tempfile, "mkdtemp", make)
        draft = make(*args, **options)
        store.store("1" * 64, lambda path: path.write_bytes(b"second")).close()
        return draft

    store, make = cache.Cache.of_user(), tempfile.mkdtemp
    monkeypatch.setattr(tempfile, "mkdtemp", after_another_writer)
    with store.store("0" * 64, lambda path: path.write_bytes(b"first")) as file:
        assert file.read() == b"first"
    assert len(cache.entries(folder)) == 2


def test_writers_race_and_the_entries_used_longest_ago_go(folder, monkeypatch):
    def put(number):
        with store.store(f"{number:064x}", lambda path: path.write_bytes(bytes([number]) * 10_000)):
            time.sleep(0.01)

    def has(number):
        if file := store.find(f"{number:064x}"):
            with file:
                assert file.read() == bytes([number]) * 10_000
        return bool(file)

    monkeypatch.setattr(cache, "LIMIT", 35_000)
    store = cache.Cache.of_user()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(put, [0] * 20))
    for number in 1, 2:
        put(number)
    assert has(0)
    put(3)
    assert [*map(has, range(4))] == [True, False, True, True]
