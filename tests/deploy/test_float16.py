"""Bundles with `precision="float16"`, under qemu."""

import re
import subprocess

import numpy as np
import onnx
import pytest

from tests.deploy.support import bundle_of, check, every_kernel, write
from tvm_passes.compare.net import Net

HALF_ARITHMETIC = re.compile(r"\tf(?!cvt|mov)\w+\t(v\d+\.[48]h|h\d+),")


def layers(dtype="float32"):
    net = Net(dtype=dtype)
    x = net.conv(net.relu(net.conv(net.input(1, 32, 8, 8), 64, 3)), 64, 3, 2, bias=True)
    return net.model(net.classifier(x, 300))


def weight_bytes(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)


def test_every_kernel_is_right_on_a_pi_5():
    bundle = bundle_of(model := every_kernel(), "raspberry-pi-5", threads=2, precision="float16")
    check(bundle, model, "raspberry-pi-5", tolerance=1e-2)


@pytest.mark.parametrize("target", ["raspberry-pi-4", "raspberry-pi-5", "armv7", "riscv64"])
def test_weights_are_halved_everywhere_and_only_a_pi_5_multiplies_them_so(target, tmp_path):
    bundle = bundle_of(model := layers(), target, threads=2, precision="float16")
    assert bundle.memory.weights.resident_bytes < 0.55 * weight_bytes(model)
    check(bundle, model, target, tolerance=3e-3)
    if "pi" in target:
        write(bundle, tmp_path, target)
        command = "aarch64-linux-gnu-objdump", "-d", tmp_path / "libmodel.so"
        found = HALF_ARITHMETIC.search(subprocess.check_output(command, text=True))
        assert bool(found) == (target == "raspberry-pi-5")


def with_casts(model):
    """With its weights stored in float16, and cast to float32 where they are read."""
    for tensor in model.graph.initializer:
        name, values = tensor.name, onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, f"{name}_half"))
        model.graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=1))
    return model


@pytest.mark.parametrize("model", [layers("float16"), with_casts(layers())], ids=["all", "weights"])
def test_a_model_that_is_float16_already_keeps_its_size(model):
    bundle = bundle_of(model, threads=2)
    weights = bundle.memory.weights
    assert weights.stored_bytes == weights.resident_bytes < 1.15 * weight_bytes(model)
    check(bundle, model)
