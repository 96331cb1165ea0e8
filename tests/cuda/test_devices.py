"""What is built for the machine's GPU, and how its source is compiled."""

import numpy as np
import pytest
import tvm

import tvm_passes
from tests.cuda.support import target_with
from tests.support import check
from tvm_passes.compare.net import Net
from tvm_passes.deploy import driver
from tvm_passes.kernels.cuda.gpu import Gpu


def squaring():
    net = Net()
    return net.model(net.op("Pow", net.input(2, name="x"), net.input(2, name="power")))


INPUTS = {"x": np.float32([-2, 3]), "power": np.float32([2, 2])}


def test_the_cuda_profile_is_for_this_machines_gpu(monkeypatch):
    monkeypatch.setattr(driver, "gpus", lambda: (driver.Properties(89, 58),))
    target = tvm_passes.target("cuda")
    assert (target.attrs["arch"], Gpu.of(target).multiprocessors) == ("sm_89", 58)
    assert not Gpu.of(target).tensor_cores
    assert Gpu.of(target_with(multiprocessors=7)).multiprocessors == 7


def test_a_library_for_sm_90a_is_refused_on_a_later_gpu(tmp_path, monkeypatch):
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}, tvm_passes.target("host"))
    tvm_passes.compile(squaring(), target).save(path := tmp_path / "model.so")
    monkeypatch.setattr(driver, "gpus", lambda: (driver.Properties(100, 148),))
    with pytest.raises(tvm_passes.Error, match="for sm_90a, which GPU 0, an sm_100, cannot run"):
        tvm_passes.load(path)


def test_tvms_fast_math_is_kept_out(monkeypatch):
    """With it, a power of a negative number is NaN."""
    monkeypatch.delenv("TVM_CUDA_NVCC_NO_FAST_MATH")
    check(squaring(), INPUTS)
