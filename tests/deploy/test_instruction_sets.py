"""Refusing a CPU that lacks an instruction set. Bundles run under qemu; `load` meets a mock."""

import re
import subprocess
from contextlib import contextmanager
from unittest import mock

import pytest
from tvm.target import Target, codegen

import tvm_passes
from tests.deploy.support import bundle_of, check
from tests.support import inputs_for
from tvm_passes._tvm.codegen import host_features
from tvm_passes.compare.net import Net
from tvm_passes.deploy import (
    cpu,
    device,
    instruction_sets,
    this_cpu,
    toolchain,
)
from tvm_passes.deploy.bundle import cpu_check
from tvm_passes.runtime import loader

A72, A76 = 0x8FB, 0x119FFB
"""AT_HWCAP, as qemu gives it."""
V = "rv64,v=true,vext_spec=v1.0,vlen="
MAIN = """#include <stdio.h>
#include "model-cpu.h"
int main(void) { return puts(lacking_feature() ? lacking_feature() : "none") < 0; }
"""


def small():
    net = Net()
    return net.model(net.conv(net.input(1, 4, 4, 4), 4, 1))


def with_features(profile, *features):
    options = dict(tvm_passes.target(profile).export())
    return Target(options | {"mattr": [*options.get("mattr", ()), *features]})


def qemu(target):
    """The command, up to the model of CPU. Its Linux is not this machine's, which may be old."""
    root = f"/usr/{toolchain.find(target).triple}"
    return f"qemu-{cpu.family(cpu.triple(target))}", "-L", root, "-r", "6.12", "-cpu"


@pytest.fixture(autouse=True)
def default_compilers(monkeypatch):
    monkeypatch.delenv("CC", raising=False)


@contextmanager
def machine(arch, hwcap, hwcap2=0, release="6.12.0-rpi", hwprobe=None):
    def syscall(number, pair, *_):
        if hwprobe is None or (number.value, pair[0]) != (258, 4):
            return -1
        pair[1] = hwprobe
        return 0

    libc = mock.Mock(syscall=syscall)
    libc.getauxval.side_effect = {16: hwcap, 26: hwcap2}.get
    with (
        mock.patch.object(this_cpu, "architecture", return_value=arch),
        mock.patch("platform.release", return_value=release),
        mock.patch("ctypes.CDLL", return_value=libc),
    ):
        yield


def test_a_pi_4_refuses_to_load_a_pi_5s_library(tmp_path):
    tvm_passes.compile(small(), "raspberry-pi-5").save(path := tmp_path / "model.so")
    with machine("aarch64", A72), pytest.raises(tvm_passes.Error, match="lacks: dotprod, fullfp16"):
        tvm_passes.load(path)
    with (
        machine("aarch64", A76),
        mock.patch.object(loader, "the_pool"),
        mock.patch.object(loader, "_loaded") as load_code,
    ):
        tvm_passes.load(path)
    load_code.assert_called_once()


@pytest.mark.parametrize(
    ("profile", "more", "here", "lacking"),
    [
        ("raspberry-pi-4", [], ("arm64", 0x887), []),  # A real Pi 4, which has no AES.
        ("raspberry-pi-5", [], ("aarch64", A76 & ~(1 << 20), 0, "4.9.337+"), []),
        ("raspberry-pi-5", [], ("aarch64", A72, 0, "4.9.337+"), ["fullfp16"]),
        ("raspberry-pi-5", ["+i8mm", "+sha3"], ("aarch64", A76), ["i8mm", "sha3"]),
        ("raspberry-pi-5", ["+i8mm"], ("aarch64", A76, 1 << 13), []),
        ("armv7", [], ("armv8l", 0x1FB8D7), []),
        ("armv7", [], ("armv7l", 0x8B8D7), ["hwdiv", "hwdiv-arm", "vfp4"]),
        ("riscv64", ["+zbb"], ("riscv64", 0x112D), ["v"]),
        ("riscv64", ["+zbb", "+zfh"], ("riscv64", 0x20112D, 0, "6.8", 1 << 27 | 7), ["zbb"]),
        ("riscv64", ["+zfh"], ("riscv64", 0x20112D, 0, "6.6.63", 7), []),
    ],
)
def test_what_a_kernel_reports(profile, more, here, lacking):
    target = with_features(profile, *more)
    with machine(*here):
        assert this_cpu.lacking(cpu.features(target)) == lacking
        assert cpu.runs_here(target) == (not lacking)


def test_the_host_target_leaves_out_what_an_arm_kernel_hides():
    with (
        machine("aarch64", A76),
        mock.patch.object(codegen, "llvm_get_system_triple", return_value="aarch64-linux-gnu"),
        mock.patch.object(codegen, "llvm_get_system_cpu", return_value="neoverse-v1"),
    ):
        assert cpu.features(tvm_passes.target("host")) == ["dotprod", "fullfp16", "neon"]


@pytest.mark.parametrize(
    ("profile", "model"),
    [
        ("raspberry-pi-5", "cortex-a72"),
        ("armv7", "cortex-a9"),
        ("riscv64", "rv64"),
        ("x86-64-v3", "Nehalem"),
    ],
)
def test_a_bundle_fails_with_a_message_and_not_a_signal(profile, model):
    target = tvm_passes.target(profile)
    where = device.Device("", (*qemu(target), model))
    inputs = list(inputs_for(small()).values())
    with pytest.raises(tvm_passes.Error, match=r"exit status 1\): .*cannot start"):
        device.run(bundle_of(small(), profile), toolchain.find(target), where, inputs)


@pytest.mark.parametrize(
    "text",
    [
        'triple = "aarch64-linux-gnu"\ncpu = "cortex-a55"\nfeatures = ["+cssc"]',
        'triple = "armv8-linux-gnueabihf"\ncpu = "cortex-a76"\nqemu_cpu = "max,pmu=off"',
    ],
    ids=["one that it lacks", "one that it has"],
)
def test_an_instruction_set_that_qemu_does_not_report_is_no_bar_to_emulation(tmp_path, text):
    (path := tmp_path / "mine.toml").write_text(f"format = 1\n{text}")
    check(bundle_of(small(), path), small(), path)


def checker(folder, target):
    """A program that prints what `lacking_feature` returns."""
    for name, text in (cpu_check.files(target) | {"main.c": MAIN}).items():
        (folder / name).write_text(text)
    flags = "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror"
    toolchain.find(target).cc(folder, *flags, "main.c", "-o", "main")
    return folder / "main"


@pytest.mark.parametrize(
    ("profile", "more", "answers"),
    [
        # For each of qemu's CPUs and Linux's versions, the first instruction set that is lacking.
        (
            "raspberry-pi-5",
            ["+i8mm"],
            {
                "cortex-a72 -r 4.14.9": "fullfp16",
                "cortex-a72 -r 4.15": "dotprod",
                "cortex-a76 -r 5.4.0-1-arm64": "none",
                "cortex-a76 -r 5.10": "i8mm",
                "cortex-a76 -r 6.1": "i8mm",
                "max": "none",
            },
        ),
        ("armv7", ["+crc"], {"cortex-a8": "crc", "cortex-a8 -r 3.10": "hwdiv", "max": "none"}),
        ("riscv64", ["+zvl256b"], {"rv64": "v", f"{V}128": "zvl256b", f"{V}256": "none"}),
        ("x86-64-v3", [], {"max,-xsave": "avx", "max,-movbe": "movbe", "max": "none"}),
        ("x86-64-v4", [], {"max": "avx512bw"}),
    ],
)
def test_the_c_names_what_is_lacking(tmp_path, profile, more, answers):
    program = checker(tmp_path, target := with_features(profile, *more))
    for options, answer in answers.items():
        printed = subprocess.check_output([*qemu(target), *options.split(), program], text=True)
        assert printed.strip() == answer, options


def test_the_c_agrees_with_llvm_about_this_cpu(tmp_path):
    target, flags = tvm_passes.target("host"), instruction_sets.FLAGS["x86_64"]
    lines = (line for name in flags for line in cpu_check._check(name, flags[name]))
    checks = re.sub(r"return (.*);", r"puts(\1);", "\n    ".join(lines))
    with mock.patch.object(cpu_check, "indented", return_value=checks):
        printed = subprocess.check_output([checker(tmp_path, target)], text=True).split()
    assert set(printed) - {"none"} == {name for name in flags if not host_features()[name]}


def test_a_32_bit_bundles_c_would_reach_its_check_on_a_pi_1(tmp_path):
    """No glibc here runs on that CPU, so this reads what the compiler says that the code needs."""
    (tmp_path / "run.c").write_text("void count(_Atomic int *n) { ++*n; }")
    toolchain.find(tvm_passes.target("armv7")).cc(tmp_path, "-S", "run.c", "-o", "run.s")
    assembly = (tmp_path / "run.s").read_text()
    assert re.findall(r"\.(?:cpu|fpu)\s+(\S+)", assembly) == ["arm1176jzf-s", "vfpv2"]
    assert "dmb" in assembly


def test_glibc_and_llvm_agree_on_this_cpu():
    usable, present = instruction_sets.usable_on_x86(), host_features()
    assert "sse2" in usable
    assert all(present[name] for name in usable)
    assert {name for name in ("avx2", "fma", "avx512f", "lzcnt") if present[name]} <= usable
