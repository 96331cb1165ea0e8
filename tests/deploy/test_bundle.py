import itertools
import re
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvm_passes
from tests import reference
from tests.deploy.support import bundle_of, check, every_kernel, run, write
from tests.support import assert_close, inputs_for
from tvm_passes import arena
from tvm_passes.compare.net import Net, resnet
from tvm_passes.deploy.bundle.names import identifier

MODELS = {"first": every_kernel(), "second": every_kernel(seed=1)}
INPUTS = inputs_for(MODELS["first"])
(X,) = INPUTS.values()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundles") / "a folder"
    for name, model in MODELS.items():
        write(bundle_of(model, name=name, threads=3), path)
    return path


@pytest.fixture(scope="module")
def tiny():
    net = Net()
    return bundle_of(net.model(net.relu(net.input(4))), threads=2)


def test_fixed_outputs_keep_the_header_of_the_first_release(tiny, tmp_path):
    write(tiny, tmp_path)
    assert contents(tmp_path)["model.h"] == Path(__file__).with_name("format1.h").read_bytes()


def test_make_builds_an_example_that_reads_and_writes_raw_files(folder, tmp_path):
    subprocess.run(
        ["make", "-s", "CFLAGS=-std=c99 -Wall -pedantic -Werror"], cwd=folder, check=True
    )
    X.tofile(tmp_path / "x")
    subprocess.run([folder / "second_example", "x", "0", "1", "2"], cwd=tmp_path, check=True)
    for i, want in enumerate(reference.evaluate(MODELS["second"], INPUTS)):
        assert_close(np.fromfile(tmp_path / str(i), np.float32), want.ravel())
    wrong = subprocess.run([folder / "second_example", *"0123"], cwd=tmp_path, capture_output=True)
    assert f"must be exactly {X.nbytes} bytes".encode() in wrong.stderr


@pytest.mark.parametrize("kind", ["a", "so"])
def test_two_models_and_three_arenas_at_once_stay_in_their_arenas(folder, tmp_path, kind):
    source, program = Path(__file__).with_name("two_models.c"), tmp_path / "program"
    libraries = [folder / f"lib{name}.{kind}" for name in MODELS]
    flags = f"-I{folder}", f"-Wl,-rpath,{folder}", "-pthread", "-lm"
    subprocess.run(["gcc", "-o", program, source, *libraries, *flags], check=True)
    printed = subprocess.check_output(program, input=X.tobytes(), timeout=120)
    rows = np.frombuffer(printed, np.float32).reshape(3, -1)
    for got, name in zip(rows, ("first", "first", "second"), strict=True):
        assert_close(got, np.concatenate(reference.evaluate(MODELS[name], INPUTS), axis=None))


def test_it_calls_no_allocator_and_defines_only_names_of_its_own(folder):
    def symbols(*flags):
        return subprocess.check_output(["nm", "-j", *flags], cwd=folder, text=True).split()

    outside = [name for name in symbols("-u", "libfirst.a") if not name.startswith("first_")]
    assert "pthread_create" in outside
    assert not re.search("alloc|mmap|free|TVM|_Z", " ".join(outside))
    assert all(
        n.startswith(("first_", "_T")) for n in symbols("-g", "--defined-only", "libfirst.a")
    )
    assert symbols("-D", "--defined-only", "libfirst.so") == [
        f"first_{n}" for n in ("origin", "run", "start", "stop")
    ]


def test_resnet18_adds_little_to_its_weights_and_needs_a_small_arena(tmp_path):
    model = resnet()
    write(bundle := bundle_of(model, threads=4), tmp_path)
    weights = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    assert all(path.stat().st_size < weights + 500e3 for path in tmp_path.iterdir())
    # The first convolution's output, and the pool's.
    assert bundle.memory.live_bytes == 4 * 64 * (112**2 + 56**2)
    assert bundle.memory.arena_bytes <= 1.5 * bundle.memory.live_bytes


def test_a_profile_that_turns_winograd_off_keeps_the_weights_as_small_in_memory(tmp_path):
    net = Net()
    model, weights = net.model(net.conv(net.input(1, 32, 6, 12, 12), 32, 3)), 4 * 32 * 32 * 27
    sizes = {}
    for value in "true", "false":
        (path := tmp_path / "p.toml").write_text(f'format = 1\ncpu = "native"\nwinograd = {value}')
        check(bundle := bundle_of(model, path), model, path)
        sizes[value] = bundle.memory.weights.resident_bytes
    assert sizes["false"] == weights < sizes["true"] / 2


def test_a_batch_that_is_taken_in_slices(tmp_path):
    (path := tmp_path / "p.toml").write_text('format = 1\ncpu = "native"\nl2_kb = 4')
    net = Net()
    x = net.conv(net.input(3, 4, 8, 8), 16, 3)
    model = net.model(net.concat(x, net.conv(x, 16, 1)))
    check(bundle_of(model, path), model, path)


def test_names_from_the_model_become_identifiers():
    net = Net()
    a, b = (net.input(3, name=name) for name in ('*/ "\n#error é', "*/ error"))
    model = net.model(net.op("Sub", a, b, name="int"), net.op("Abs", a, name="@@name $(x)"))
    check(bundle_of(model), model)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("ResNet-18 (v2).opt", "resnet_18_v2_opt"),
        ("3d", "model_3d"),
        ("m", "model_m"),
        ("time", "model_time"),
        ("模型", "model"),
    ],
)
def test_a_bundles_name(text, name):
    assert identifier(text) == name


def test_outputs_that_are_inputs_constants_repeats_or_not_floats():
    net = Net()
    x, i = net.input(2, 3), net.input(2, dtype=np.int64)
    y = net.op("Gather", x, i, axis=1)
    same = (net.op("Identity", v) for v in (x, y, net.constant([5, 6], np.int8)))
    model = net.model(y, *same, net.op("Greater", x, net.constant(2)))
    x = np.float32([[0, 1, 2], [3, 4, 5]])
    got = run(bundle_of(model), {"x": x, "i": np.int64([2, 0])})
    want = [x[:, [2, 0]], x, x[:, [2, 0]], np.int8([5, 6]), x > 2]
    assert [(y.dtype, y.tolist()) for y in got] == [(y.dtype, y.tolist()) for y in want]


def test_an_operator_that_tvm_wrote_as_plain_loops():
    net = Net()
    y = net.op("ScatterElements", net.input(4), net.constant([3, 1], np.int64), net.input(2))
    inputs = {"x": np.float32([0, 1, 2, 3]), "updates": np.float32([8, 9])}
    assert run(bundle_of(net.model(net.relu(y))), inputs)[0].tolist() == [0, 9, 2, 8]


def test_both_branches_of_an_if():
    def branch(kind):
        node = onnx.helper.make_node(kind, ["conv1:0"], [kind])
        return onnx.helper.make_graph([node], kind, [], [onnx.ValueInfoProto(name=kind)])

    net = Net()
    y, flag = net.conv(net.input(1, 3, 8, 8), 4, 3), net.input(dtype=np.bool_)
    picked = net.op("If", flag, then_branch=branch("Relu"), else_branch=branch("Tanh"))
    bundle = bundle_of(model := net.model(net.op("Add", picked, y)))
    for value in True, False:
        check(bundle, model, inputs=inputs_for(model) | {"input2": np.array(value)})


def test_what_needs_tvms_runtime_is_refused():
    net = Net()
    y = net.op("Unique", net.input(2, 5))
    with pytest.raises(tvm_passes.Error, match=r"C bundle cannot hold .* -o MODEL\.so"):
        bundle_of(net.model(y))


def test_it_replaces_its_own_files_and_no_others(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write(tiny, tmp_path)
    first = contents(tmp_path)
    (tmp_path / "model.h").write_bytes(first["model.h"] + b"stale")
    write(tiny, tmp_path)
    assert (tmp_path / "model.h").read_bytes() == first["model.h"]
    (tmp_path / "Makefile").write_text("mine too")
    with pytest.raises(tvm_passes.Error, match="Makefile was not written by tvm-passes"):
        write(tiny, tmp_path)
    assert [contents(tmp_path)[name] for name in ("notes.txt", "Makefile")] == [
        b"mine",
        b"mine too",
    ]


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left")], ids=repr)
@pytest.mark.parametrize("moves", [1, 4])
def test_a_write_that_stops_halfway_leaves_the_earlier_bundle(tiny, tmp_path, fault, moves):
    for name in "model.h", "libmodel.so", "Makefile":
        (tmp_path / name).write_text("Written by tvm-passes, earlier")
    before, faults = contents(tmp_path), iter([None] * moves + [fault])

    def rename(path, to):
        if raised := next(faults):
            raise raised
        return path.replace(to)

    with (
        mock.patch.object(Path, "rename", rename),
        pytest.raises((KeyboardInterrupt, tvm_passes.Error)),
    ):
        write(tiny, tmp_path)
    assert contents(tmp_path) == before


@given(st.lists(st.tuples(*[st.integers(0, n) for n in (500, 2, 9, 4)]), max_size=25))
def test_blocks_that_are_alive_together_never_overlap(rows):
    lives = {arena.Block(size, n + 1): range(at, at + span + 1) for size, n, at, span in rows}
    offsets = arena.place(lives)
    for step in range(14):
        taken = sorted(
            (offsets[b], offsets[b] + b.extent) for b in lives if step in lives[b] and b.size
        )
        assert all(start % 64 == 0 for start, _ in taken)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(taken))


def test_an_index_out_of_range_is_an_error_code():
    net = Net(dtype=np.int64)
    model = net.model(net.op("Gather", net.constant([5, 6, 7]), net.input(2, name="i")))
    bundle = bundle_of(model)
    assert run(bundle, {"i": np.array([2, -3])})[0].tolist() == [7, 5]
    with pytest.raises(tvm_passes.Error, match="domain"):
        run(bundle, {"i": np.array([0, 3])})
