from unittest import mock

import pytest
import tvm

from tests.support import check
from tvm_passes import Error
from tvm_passes.compare.net import Net
from tvm_passes.deploy import cpu
from tvm_passes.deploy.profile import resolve
from tvm_passes.kernels.machine import Machine

CLEAN = 'format = 1\ntriple = "x86_64-linux-gnu"\ncpu = "haswell"\n'


@pytest.mark.parametrize("target", ["x86-64-v3", tvm.target.Target("llvm")], ids=["avx2", "sse2"])
def test_older_instruction_sets_give_the_same_results(target):
    net = Net()
    y = net.op("Gelu", net.batch_norm(net.conv(net.input(1, 16, 14, 14), 32, 3)))
    check(net.model(net.classifier(net.relu(net.instance_norm(y)), 9)), target=target)


def test_the_host_target_leaves_out_what_a_hypervisor_hides():
    with mock.patch.object(cpu, "_host_features", return_value={"avx": False}):
        assert Machine.of(resolve("host")).vector_bytes == 16


def test_a_profile_as_windows_saves_it(tmp_path):
    (path := tmp_path / "mine.toml").write_text("\n" + CLEAN, "utf-8-sig", newline="\r\n")
    assert resolve(path).attrs["mcpu"] == "haswell"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("= 1", "= 2"), "format 2"),
        (CLEAN.replace("format = 1", ""), "no format"),
        (CLEAN.replace("haswell", "hasswell"), "cpu 'hasswell'"),
        (CLEAN.replace("x86_64", "z80"), "unknown for 'z80"),
        (CLEAN.replace('"haswell"', "3"), "cpu must be a str"),
        (CLEAN + "mcpu = 1", "unknown key 'mcpu'"),
        (CLEAN + "cpu", "cannot read the profile"),
        ("format = 1", "names no cpu"),
    ],
)
def test_bad_profiles(tmp_path, text, message):
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(Error, match=message):
        resolve(path)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(Error, match="one of host, x86-64-v3, x86-64-v4"):
        resolve("x86")
