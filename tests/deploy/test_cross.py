"""Building for other machines. A tool that is missing fails these tests: `.ci/run` installs all."""

import re
import subprocess
from unittest import mock

import numpy as np
import pytest

import tvm_passes
from tests import reference
from tests.deploy.support import ELF_MACHINES, bundle_of, check, elf_machine, every_kernel
from tests.support import assert_close, inputs_for, kernels
from tvm_passes.compare.net import Net
from tvm_passes.deploy import device, toolchain

MODEL = every_kernel()


def small(dtype):
    net = Net(dtype=dtype)
    y = net.instance_norm(net.conv(net.input(1, 5, 9, 9), 6, 3))
    return net.model(y, net.op("ReduceSum", y), net.op("ReduceMax", net.op("Exp", y)))


@pytest.mark.parametrize(
    ("profile", "family"),
    [
        ("x86-64-v3", "x86_64"),
        ("raspberry-pi-3", "aarch64"),
        ("raspberry-pi-4", "aarch64"),
        ("raspberry-pi-5", "aarch64"),
        ("armv7", "arm"),
        ("riscv64", "riscv64"),
    ],
)
def test_each_linux_profile_is_right(profile, family, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    bundle = bundle_of(MODEL, profile, threads=3)
    check(bundle, MODEL, profile)
    bundle.write(tmp_path, toolchain.find(tvm_passes.target(profile)))
    library = tmp_path / "libmodel.so"
    assert elf_machine(library) == ELF_MACHINES[family]
    versions = re.findall(rb"GLIBC_2\.(\d+)", library.read_bytes())
    assert max(map(int, versions)) <= 27
    needed = re.findall(r"library: \[(\w+)", subprocess.getoutput(f"readelf -d '{library}'"))
    assert "libc" in needed
    assert set(needed) <= {"libc", "libm", "libpthread", "ld"}


@pytest.mark.parametrize(
    ("profile", "dtype"),
    [
        ("raspberry-pi-4", "float16"),
        ("armv7", "float16"),
        ("armv7", "float64"),
        ("riscv64", "float64"),
    ],
)
def test_other_dtypes(profile, dtype):
    check(bundle_of(model := small(dtype), profile), model, profile)


def test_float16_on_risc_v_is_refused_unless_the_cpu_converts_it(tmp_path):
    with pytest.raises(tvm_passes.Error, match=r"float16 wrongly .* \+zfhmin and \+zvfhmin"):
        tvm_passes.compile(small("float16"), "riscv64")
    (path := tmp_path / "half.toml").write_text(
        'format = 1\ntriple = "riscv64-linux-gnu"\ncpu = "generic-rv64"\n'
        'features = ["m", "a", "f", "d", "c", "v", "zfh", "zvfh"]\n'
        'qemu_cpu = "rv64,v=true,vlen=128,vext_spec=v1.0,Zfh=true"'
    )
    check(bundle_of(model := small("float16"), path), model, path)


def test_a_library_for_a_board_holds_our_kernels_and_does_not_run_here(tmp_path):
    model = tvm_passes.compile(MODEL, "raspberry-pi-4")
    ours = {"conv", "winograd", "depthwise", "instance_norm", "max_pool", "average_pool"}
    ours |= {"conv_depthwise", "winograd_instance_norm"}
    assert ours | {"global_max_pool", "global_average_pool"} <= set(kernels(model))
    model.save(path := tmp_path / "model.so")
    assert elf_machine(path) == ELF_MACHINES["aarch64"]
    assert all(f"__tvm_ffi_tvm_passes_{name}".encode() in path.read_bytes() for name in ours)
    for attempt in (lambda: tvm_passes.load(path), lambda: model.run(inputs_for(MODEL))):
        with pytest.raises(tvm_passes.Error, match="compiled for aarch64"):
            attempt()


@pytest.mark.parametrize(("profile", "family"), [("armv7", "arm"), ("riscv64", "riscv64")])
def test_libraries_for_other_boards_link(profile, family, tmp_path):
    tvm_passes.compile(small("float32"), profile).save(tmp_path / "model.so")
    assert elf_machine(tmp_path / "model.so") == ELF_MACHINES[family]


def test_a_library_for_32_bit_arm_converts_64_bit_integers_with_the_abis_helpers():
    net = Net(dtype=np.int64)
    model = tvm_passes.compile(net.model(net.op("Cast", net.input(3), to=1)), "armv7")
    assert "__aeabi_l2f" in model._latest.executable.parts[0].module.inspect_source("s")


def test_a_library_that_zig_linked_loads_unless_it_is_cut_short(tmp_path, monkeypatch):
    for name in "CC", "CXX":
        monkeypatch.delenv(name, raising=False)
    assert toolchain.find(tvm_passes.target("x86-64-v3")).is_zig
    tvm_passes.compile(model := small("float32"), "x86-64-v3").save(path := tmp_path / "m.so")
    inputs = inputs_for(model)
    assert_close(tvm_passes.load(path).run(inputs)[0], reference.evaluate(model, inputs)[0])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(tvm_passes.Error, match="truncated"):
        tvm_passes.load(path)


def test_a_library_with_no_kernel_is_for_the_board_too(tmp_path):
    net = Net()
    model = tvm_passes.compile(net.model(net.op("Identity", net.input(2))), "raspberry-pi-4")
    model.save(tmp_path / "model.so")
    assert elf_machine(tmp_path / "model.so") == ELF_MACHINES["aarch64"]


def test_android_compiles_and_linking_asks_for_the_ndk(tmp_path, monkeypatch):
    model = tvm_passes.compile(MODEL, "android-arm64")
    (code,) = (part.module for part in model._latest.executable.parts)
    code.write_to_file(str(tmp_path / "kernels.o"))
    assert elf_machine(tmp_path / "kernels.o") == ELF_MACHINES["aarch64"]
    assert re.search('target triple = "aarch64.*android24"', code.inspect_source("ll"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tvm_passes.Error, match="install the Android NDK"):
        model.save(tmp_path / "model.so")


def test_a_cross_gcc_serves_too(monkeypatch):
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc -Wall -Werror")
    assert toolchain.find(tvm_passes.target("raspberry-pi-4")).name == "aarch64-linux-gnu-gcc"
    check(bundle_of(model := small("float32"), "raspberry-pi-4"), model, "raspberry-pi-4")


def test_the_order_in_which_compilers_are_tried(tmp_path, monkeypatch):
    def found(text=""):
        (path := tmp_path / "board.toml").write_text(
            f'format = 1\ntriple = "aarch64-unknown-linux-gnu"\ncpu = "cortex-a53"\n{text}'
        )
        return toolchain.find(tvm_passes.target(path)).command

    monkeypatch.setenv("CC", "gcc")
    assert found()[-1] == "ziglang"
    assert found("cc = \"aarch64-linux-gnu-gcc '-DA=b c'\"") == ("aarch64-linux-gnu-gcc", "-DA=b c")
    with pytest.raises(tvm_passes.Error, match="'gcc', is no C compiler for aarch64-linux-gnu"):
        found('cc = "gcc"')
    monkeypatch.setattr(toolchain, "find_spec", mock.Mock(return_value=None))
    assert found() == ("aarch64-linux-gnu-gcc",)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tvm_passes.Error, match=r"pip install ziglang.*gcc-aarch64-linux-gnu"):
        found()


def test_a_gpu_target_links_for_its_host():
    assert toolchain.find(tvm_passes.target("jetson-orin")).triple == "aarch64-linux-gnu"


def test_a_missing_emulator_or_ssh_names_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tvm_passes.Error, match=r"qemu-arm was not found: install .* qemu-user"):
        device.emulator(tvm_passes.target("armv7"))
    with pytest.raises(tvm_passes.Error, match="openssh-client"):
        device.board("board")
