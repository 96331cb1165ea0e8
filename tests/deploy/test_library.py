import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tvm_passes
from tests import reference
from tests.support import assert_close, inputs_for
from tvm_passes._tvm import codegen
from tvm_passes.compare.net import Net
from tvm_passes.deploy import library, this_cpu


def network(seed):
    net = Net(seed)
    y = net.batch_norm(net.conv(net.input(1, 3, 30, 30, name='é"x'), 16, 3), 'say "}"\n')
    return net.model(y, net.op("GlobalAveragePool", y))


ONNX = network(0)
INPUTS = inputs_for(ONNX)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("a folder") / "model.so"
    tvm_passes.compile(ONNX).save(path)
    return path


def assert_computes(model, onnx_model):
    for got, want in zip(model.run(INPUTS), reference.evaluate(onnx_model, INPUTS), strict=True):
        assert_close(got, want)


def test_results_and_report_survive_saving_twice(saved, tmp_path):
    tvm_passes.load(saved).save(tmp_path / "again.so")
    model = tvm_passes.load(tmp_path / "again.so", threads=1)
    assert_computes(model, ONNX)
    assert model.report == tvm_passes.compile(ONNX).report


def test_tvm_alone_runs_it_and_reads_its_manifest(saved, tmp_path):
    code = """
import json, sys, numpy, tvm
vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())
numpy.save("y.npy", vm["main"](tvm.runtime.tensor(numpy.load("x.npy")))[0].numpy())
print(json.loads(vm["tvm_passes_manifest"]())["inputs"][0]["shape"], "tvm_passes" in sys.modules)
"""
    np.save(tmp_path / "x.npy", *INPUTS.values())
    printed = subprocess.check_output([sys.executable, "-c", code, saved], cwd=tmp_path, text=True)
    assert printed.strip() == "[1, 3, 30, 30] False"
    assert_close(np.load(tmp_path / "y.npy"), reference.evaluate(ONNX, INPUTS)[0])


def test_saving_over_a_loaded_library_gives_the_new_model(saved, tmp_path, capfd):
    (path := tmp_path / "model.so").write_bytes(saved.read_bytes())
    old = tvm_passes.load(path)
    new = tvm_passes.compile(network(1))
    new.run(INPUTS)
    new.save(path)
    assert_computes(tvm_passes.load(path), network(1))
    assert_computes(old, ONNX)
    assert capfd.readouterr().err == ""


def test_a_library_that_is_written_over_is_an_error_and_one_that_is_touched_is_not(saved, tmp_path):
    (path := tmp_path / "model.so").write_bytes(saved.read_bytes())
    model = tvm_passes.load(path)
    os.utime(path, (0, 0))
    assert_computes(model, ONNX)
    tvm_passes.compile(network(1)).save(tmp_path / "new.so")
    for content in (tmp_path / "new.so").read_bytes(), b"":
        path.write_bytes(content)
        for use in partial(model.run, INPUTS), partial(model.save, tmp_path / "copy.so"):
            with pytest.raises(tvm_passes.Error, match="written over while its model was in use"):
                use()
    assert not (tmp_path / "copy.so").exists()


def test_weights_are_mapped_even_from_a_stripped_library_and_go_with_the_model(saved, tmp_path):
    subprocess.check_call(["strip", "-o", path := tmp_path / "stripped.so", saved])
    descriptors, maps = os.listdir("/proc/self/fd"), Path("/proc/self/maps")
    assert_computes(model := tvm_passes.load(path), ONNX)
    assert str(path) in maps.read_text()
    assert all(weight.file for weight in model._latest.weights.values())
    del model
    assert str(path) not in maps.read_text()
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)


def test_loading_needs_no_compiler_and_one_can_follow(saved, tmp_path):
    code = """
import sys, numpy, tvm_passes
model, x = tvm_passes.load(sys.argv[1]), numpy.load("x.npy")
numpy.save("y.npy", model.run({'é"x': x})[0])
print({"tvm", "tvm_ffi", "onnx", "torch"} & set(sys.modules))
print("libtvm_compiler" in open("/proc/self/maps").read())
import tvm
print(tvm.relax.get_pipeline("tvm_passes").info.name)
print(tvm.get_global_func("transform.tvm_passes.FoldBatchNorm")().info.name)
print(tvm.ir.Op.get("relax.nn.instance_norm").get_attr("FPrimalGradient") is not None)
print((model.run({'é"x': x})[0] == numpy.load("y.npy")).all())
"""
    np.save(tmp_path / "x.npy", *INPUTS.values())
    printed = subprocess.check_output([sys.executable, "-c", code, saved], cwd=tmp_path, text=True)
    assert printed.split() == [
        "set()",
        "False",
        "tvm_passes",
        "tvm_passes.FoldBatchNorm",
        "True",
        "True",
    ]
    assert_close(np.load(tmp_path / "y.npy"), reference.evaluate(ONNX, INPUTS)[0])


def test_a_library_that_needs_tvms_package_imports_it(tmp_path):
    net = Net()
    tvm_passes.compile(net.model(net.op("Unique", net.input(3, name="x")))).save(tmp_path / "m.so")
    code = "import numpy, tvm_passes\nx = numpy.float32([3, 1, 3])\n"
    code += "print(*tvm_passes.load('m.so').run({'x': x}))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"[1. 3.]\n"


def test_a_library_from_a_pipe(saved):
    with subprocess.Popen(["cat", saved], stdout=subprocess.PIPE) as sender:
        assert_computes(tvm_passes.load(f"/dev/fd/{sender.stdout.fileno()}"), ONNX)


def test_a_library_with_an_unknown_direct_version_runs_through_main(saved, tmp_path):
    content = saved.read_bytes().replace(b'"direct": {"version": 1', b'"direct": {"version": 9')
    (path := tmp_path / "model.so").write_bytes(content)
    assert_computes(model := tvm_passes.load(path), ONNX)
    assert not model._latest.weights


def test_a_library_from_the_first_release_still_opens():
    """`format1.so` is `ONNX`, saved for plain x86-64 and stripped. It is never made again."""
    model = tvm_passes.load(Path(__file__).with_name("format1.so"))
    assert_computes(model, ONNX)
    assert model.report.batch_norms[0].into == ("conv1",)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b"", "not a shared library"),
        (lambda b: b[: len(b) // 2], "truncated"),
        (lambda b: b[:-1], "truncated"),
        (
            lambda b: b.replace(b"tvm_passes_format", b"someone_elses_key"),
            "not saved by tvm-passes",
        ),
        (lambda b: b.replace(b'_format": 1', b'_format": 3'), "format 3.*upgrade"),
        (lambda b: b.replace(b'"tvm_version": "0', b'"tvm_version": "9'), "needs TVM 9"),
        (lambda b: b.replace(b'"architecture": "', b'"architecture":"m'), "compiled for m"),
        (lambda b: b.replace(b'"size": ', b'"size":9'), "weights are not where"),
    ],
)
def test_a_library_that_cannot_run_is_refused(saved, tmp_path, damage, message):
    (path := tmp_path / "bad.so").write_bytes(damage(saved.read_bytes()))
    with pytest.raises(tvm_passes.Error, match=message):
        tvm_passes.load(path)


def test_a_cpu_without_the_instructions_refuses_to_load_or_run(tmp_path):
    model = tvm_passes.compile(ONNX, target="x86-64-v4")
    model.save(tmp_path / "wide.so")
    with (
        mock.patch.object(this_cpu, "usable_on_x86", return_value=set()),
        mock.patch.object(codegen, "host_features", return_value={"avx512f": False}),
    ):
        with pytest.raises(tvm_passes.Error, match="lacks: avx512f"):
            tvm_passes.load(tmp_path / "wide.so")
        with pytest.raises(tvm_passes.Error, match="lacks: avx512f"):
            model.run(INPUTS)


def test_a_library_whose_manifest_says_amd64_loads(tmp_path):
    content = Path(__file__).with_name("format1.so").read_bytes()
    assert b'"x86_64"' in content
    (path := tmp_path / "model.so").write_bytes(content.replace(b'"x86_64"', b' "amd64"'))
    assert_computes(tvm_passes.load(path), ONNX)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    def half_written(_, path):
        path.write_text("half")
        raise RuntimeError("the disk is full")

    (path := tmp_path / "model.so").write_text("old")
    with (
        mock.patch.object(library, "link", half_written),
        pytest.raises(tvm_passes.Error, match="the disk is full"),
    ):
        tvm_passes.compile(ONNX).save(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model.so", "old")]


@pytest.mark.parametrize(
    ("name", "message"), [("m.onnx", r"end in \.so"), ("/dev/null/m.so", "is not a folder")]
)
def test_bad_paths(saved, tmp_path, name, message):
    with pytest.raises(tvm_passes.Error, match=message):
        tvm_passes.load(saved).save(tmp_path / name)


def test_a_model_with_no_kernel_is_saved_too(tmp_path):
    net = Net()
    tvm_passes.compile(net.model(net.op("Identity", net.input(2)))).save(tmp_path / "m.so")
    (y,) = tvm_passes.load(tmp_path / "m.so").run({"input1": np.float32([1, 2])})
    assert y.tolist() == [1, 2]
