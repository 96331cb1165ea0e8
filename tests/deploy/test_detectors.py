"""Bundles and libraries of models whose sizes depend on the data."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi

import tvm_passes
from tests.cases import detectors
from tests.deploy.support import bundle_of, imported, run, write
from tests.support import assert_close, examples
from tvm_passes.deploy import device
from tvm_passes.deploy.bundle.written import Written

YOLO, CLASSIFIER, FILTERED = detectors.yolo(), detectors.classifier(), detectors.filtered()
CAPACITY = 20
HERE = Path(__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore:operators with symbolic shapes")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each target, two bundles in one folder. CMake has a target `test` of its own."""
    paths = {t: tmp_path_factory.mktemp("app") / "my [models]" for t in ("host", "raspberry-pi-4")}
    for target, path in paths.items():
        write(bundle_of(YOLO.model, target, "yolo", 2, CAPACITY), path, target)
        write(bundle_of(CLASSIFIER.model, target, "test", 2), path, target)
    return paths


def cmake(source, build, *options):
    for command in ["-S", source, "-B", build, *options], ["--build", build]:
        subprocess.run(["cmake", *command], check=True)


def test_the_scenes_are_what_they_are_called():
    counts = [len(YOLO.expected(inputs)[0]) for inputs in YOLO.inputs.values()]
    assert 0 == counts[0] < counts[1] < CAPACITY < counts[2]
    counts = [len(FILTERED.expected(inputs)[3]) for inputs in FILTERED.inputs.values()]
    assert 0 == counts[0] < counts[1] < 4 < counts[2] == 10


@pytest.mark.parametrize("target", ["host", "raspberry-pi-4"])
def test_called_from_c_through_cmake(folders, target):
    app, options, emulator = folders[target].parent, [], ()
    (app / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.10)\nproject(app C)\nenable_testing()\n"
        f'add_subdirectory("my [models]" models)\nadd_executable(app "{HERE}/two_detectors.c")\n'
        "target_link_libraries(app PRIVATE yolo test_)\n"
    )
    if target != "host":
        options = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"]
        emulator = device.emulator(tvm_passes.target(target)).prefix
    cmake(app, app / "build", "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror", *options)
    batch = CLASSIFIER.inputs["few"]
    for inputs in YOLO.inputs.values():
        given = inputs["images"].tobytes() + batch["x"].tobytes()
        lines = subprocess.check_output([*emulator, app / "build/app"], input=given).split(b"\n")
        status, rows, classes = (np.float32(line.split()) for line in lines)
        want = YOLO.expected(inputs)[0]
        assert status.tolist() == [len(want) > CAPACITY, len(want)]
        assert_close(rows.reshape(-1, 6), want[:CAPACITY])
        assert classes.tolist() == CLASSIFIER.expected(batch)[1].ravel().tolist()


def test_cmake_by_itself_builds_the_examples(folders, tmp_path):
    (folders["host"] / "mine.cmake").write_text('message(FATAL_ERROR "not for including")')
    cmake(folders["host"], tmp_path, "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror")
    subprocess.run(["cmake", "--build", tmp_path, "--target", "yolo"], check=True)
    (inputs := YOLO.inputs["crowded"])["images"].tofile(tmp_path / "x")
    ran = subprocess.run(["./yolo_example", *"xyz"], cwd=tmp_path, capture_output=True, text=True)
    want = YOLO.expected(inputs)[1]
    assert (ran.returncode, ran.stdout.split()[-2:]) == (3, [str(len(want)), "3"])
    assert np.fromfile(tmp_path / "z", np.int64).tolist() == want[:CAPACITY].ravel().tolist()


def test_called_from_python(folders):
    module = imported(folders["host"] / "yolo.py")
    model = module.Model()
    with pytest.raises(module.CapacityError, match=rf"capacity is \({CAPACITY}, 6\)") as caught:
        model.run(YOLO.inputs["crowded"])
    wanted = YOLO.expected(YOLO.inputs["crowded"])
    assert caught.value.shapes == [want.shape for want in wanted]
    for got, want in zip(caught.value.outputs, wanted, strict=True):
        assert_close(got, want[:CAPACITY])
    for scene in "empty", "few":
        YOLO.check(scene, model.run(YOLO.inputs[scene]))
    model = imported(folders["host"] / "test.py").Model()
    CLASSIFIER.check("few", model.run(CLASSIFIER.inputs["few"]))


def test_python_names_the_architecture_of_a_library_that_it_cannot_load(folders):
    module = imported(folders["raspberry-pi-4"] / "yolo.py")
    with pytest.raises(module.Error, match=r"libyolo\.so, which is for aarch64"):
        module.Model()


def test_a_bundle_that_was_written_before(folders):
    written = Written.of(folders["host"] / "libyolo.so", 1)
    assert "YOLO_BUNDLE_FORMAT 2" in (folders["host"] / "yolo.h").read_text()
    for scene in "empty", "few":
        YOLO.check(scene, run(written, YOLO.inputs[scene]))
    with pytest.raises(tvm_passes.Error, match=f"the bundle's capacity is {CAPACITY}"):
        run(written, YOLO.inputs["crowded"])


@pytest.mark.parametrize("target", ["host", "armv7"])
def test_the_capacity_is_what_the_model_proves(target):
    """On a 32-bit CPU, the sizes are still 64 bits wide."""
    bundle = bundle_of(FILTERED.model, target)
    assert [(port.shown_shape, port.shape) for port in bundle.shapes[0].outputs] == [
        *[("[10, 5]", (10, 5)), ("[10]", (10,)), ("[2, ?]", (2, 10)), ("[?]", (10,))],
        *[("[?]", (4,)), ("[90]", (90,)), ("[4]", (4,))],
    ]
    for scene, inputs in FILTERED.inputs.items():
        FILTERED.check(scene, run(bundle, inputs, target))


def test_a_size_with_no_bound_needs_a_capacity_and_an_inner_axis_is_cut_in_each_row(tmp_path):
    g = detectors.Graph()
    numbers = g.Range(0, g.input(name="n", dtype=np.int64), 1)
    model = g.model(g.ReduceSum(numbers), g.NonZero(g.input(2, 4, name="x")))
    with pytest.raises(tvm_passes.Error, match=r"int64 and of shape \(\?\).*--capacity N"):
        bundle_of(model)
    write(bundle_of(model, capacity=5), tmp_path)
    module, x = imported(tmp_path / "model.py"), np.ones((2, 4), "f")
    with pytest.raises(module.CapacityError) as caught:
        module.Model().run({"n": 5, "x": x})
    assert [y.tolist() for y in caught.value.outputs] == [[10], [[0, 0, 0, 0, 1], [0, 1, 2, 3, 0]]]
    with pytest.raises(module.Error, match="a size inside the model is above the --capacity"):
        module.Model().run({"n": 6, "x": x})


def test_a_saved_library_needs_no_python(tmp_path):
    tvm_passes.compile(FILTERED.model).save(library := tmp_path / "model.so")
    command = ["g++", "-std=c++17", HERE / "on_tvms_runtime.cc", "-o", tmp_path / "program"]
    for root in (Path(package.__file__).parent for package in (tvm, tvm_ffi)):
        command += f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"
    subprocess.run([*command, "-Wl,--no-as-needed", "-ltvm_runtime", "-ltvm_ffi"], check=True)
    for inputs in FILTERED.inputs.values():
        given = b"".join(x.tobytes() for x in inputs.values())
        printed = subprocess.check_output(
            [tmp_path / "program", library, "90 4", "90"], input=given
        )
        for want in FILTERED.expected(inputs):
            got = np.ndarray(want.shape, "f" if want.dtype.kind == "f" else want.dtype, printed)
            assert_close(got, want)
            printed = printed[got.nbytes :]
        assert not printed


def test_the_examples_in_the_manual(tmp_path):
    g = detectors.Graph()
    x = g.input(3, 2)
    model = g.model(
        g.Compress(g.Add(x, [[1.0], [2.0], [3.0]]), g.Less(g.Gather(x, 0, axis=1), 1.0), axis=0)
    )
    for name in "model", "yolo":
        write(bundle_of(model, name=name), tmp_path / "out")
    (lists,), (program,) = examples("cmake", "docs/calling.md"), examples("c", "docs/detectors.md")
    (tmp_path / "CMakeLists.txt").write_text(lists.replace("PRIVATE model", "PRIVATE yolo"))
    (tmp_path / "main.c").write_text(program)
    cmake(tmp_path, tmp_path / "build")
    assert subprocess.check_output(tmp_path / "build/app").split() == [b"1", b"2", b"3"]
    script = examples("python", "docs/calling.md")[0] + "assert outputs[0].shape == (3, 2)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "out", check=True)
