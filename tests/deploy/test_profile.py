from unittest import mock

import pytest
import tvm

from tests.support import check
from tvm_passes import Error
from tvm_passes.compare.net import Net
from tvm_passes.deploy import cpu, driver, this_cpu, toolchain
from tvm_passes.deploy.profile import resolve, shipped
from tvm_passes.kernels.cpu.machine import Machine

CLEAN = 'format = 1\ntriple = "x86_64-linux-gnu"\ncpu = "haswell"\n'


@pytest.mark.parametrize("target", ["x86-64-v3", tvm.target.Target("llvm")], ids=["avx2", "sse2"])
def test_older_instruction_sets_give_the_same_results(target):
    net = Net()
    y = net.op("Gelu", net.batch_norm(net.conv(net.input(1, 16, 14, 14), 32, 3)))
    check(net.model(net.classifier(net.relu(net.instance_norm(y)), 9)), target=target)


def test_the_host_target_leaves_out_what_a_hypervisor_hides():
    with mock.patch.object(this_cpu, "lacking", return_value=["avx"]):
        assert Machine.of(resolve("host")).vector_bytes == 16


def test_a_profile_as_windows_saves_it(tmp_path):
    text = shipped()["riscv64"].read_text().replace("\n", "\n\n")
    (path := tmp_path / "mine.toml").write_text("\n" + text, "utf-8-sig", newline="\r\n")
    assert dict(resolve(path).attrs) == dict(resolve("riscv64").attrs)
    path.write_text(text, "utf-16")
    with pytest.raises(Error, match="as TOML in UTF-8"):
        resolve(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("= 1", "= 2"), "format 2"),
        (CLEAN.replace("format = 1", ""), "no format"),
        (CLEAN.replace("haswell", "hasswell"), "cpu 'hasswell'.*did you mean 'haswell'"),
        (CLEAN.replace("x86_64", "x86-64"), "unknown to this TVM's LLVM; did you mean 'x86_64'"),
        (CLEAN + 'features = ["+avx22"]', "feature 'avx22'.*did you mean 'avx2'"),
        (CLEAN + 'features = ["+avx2,+fma"]', "each of which must be like"),
        (CLEAN + "core = 4", "unknown key 'core'.*did you mean 'cores'"),
        (CLEAN.replace("cpu =", "cpu =\xa0"), r"line 3.*'cpu =\\xa0"),
        (CLEAN + 'winograd = "off"', "winograd must be true or false"),
        (CLEAN + "cores = 0", "must be from 1 to"),
        (CLEAN + 'gpu = "orin"', "no CUDA architecture"),
        (CLEAN + "cuda_graph = true", "is for a GPU, and names no gpu"),
        (CLEAN + 'gpu = "sm_75"\ntensor_cores = true', "needs sm_80 or later, not sm_75"),
        (CLEAN + 'gpu = "sm_87"\ncuda = 12.6', "cuda must be a whole number"),
        (CLEAN + "#" * 70000, "too large to be a profile"),
        (
            'format = 1\ntriple = "riscv64-linux-gnu"\ncpu = "generic-rv64"',
            "lacks the feature '.d'",
        ),
        (CLEAN.replace("x86_64", "z80"), "triple 'z80-linux-gnu', unknown"),
        (CLEAN.replace('"haswell"', "3"), "cpu must be a str"),
        (CLEAN + "mcpu = 1", "unknown key 'mcpu'"),
        (CLEAN + "cpu", "cannot read the profile"),
        ("format = 1", "names no cpu"),
    ],
    ids=lambda text: text[-30:],
)
def test_bad_profiles(tmp_path, capfd, text, message):
    (path := tmp_path / "mine.toml").write_text(text, "utf-8")
    with pytest.raises(Error, match=message):
        resolve(path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "usual", "alias"),
    [("x86-64-v3", "x86_64", "amd64"), ("raspberry-pi-5", "aarch64", "arm64")],
)
def test_an_architectures_other_name(tmp_path, name, usual, alias):
    (path := tmp_path / "mine.toml").write_text(shipped()[name].read_text().replace(usual, alias))
    assert str(resolve(path)) == str(resolve(name))
    options = {"kind": "llvm", "mtriple": f"{alias}-linux-gnu", "mcpu": resolve(name).attrs["mcpu"]}
    raw = tvm.target.Target(options)
    for fact in cpu.architecture, cpu.features, cpu.runs_here, toolchain.find:
        assert fact(raw) == fact(resolve(name))


def test_a_model_for_amd64_runs_here():
    net = Net()
    target = tvm.target.Target({"kind": "llvm", "mtriple": "amd64-linux-gnu"})
    check(net.model(net.conv(net.input(1, 2, 4, 4), 2, 1)), target=target)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(Error, match=r"one of android-arm64, .*did you mean 'raspberry-pi-4'"):
        resolve("RaspberryPi4")


def test_features_turn_on_and_off(tmp_path):
    (path := tmp_path / "mine.toml").write_text(CLEAN + 'features = ["-fma", "gfni"]')
    assert {"fma", "gfni"} & set(cpu.features(resolve(path))) == {"gfni"}


@pytest.mark.parametrize(
    ("name", "gpu", "triple"), [("cuda", "sm_90", "-linux"), ("jetson-orin", "sm_87", "aarch64-")]
)
def test_a_gpu_has_a_host(name, gpu, triple, monkeypatch):
    monkeypatch.setattr(driver, "gpus", lambda: ())
    target = resolve(name)
    assert (target.kind.name, target.attrs["arch"]) == ("cuda", gpu)
    assert triple in target.host.attrs["mtriple"]
