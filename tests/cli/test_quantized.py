"""The commands on a quantized model."""

import re

import numpy as np
import onnx
import onnxruntime.quantization as quantization
import pytest

from tvm_passes.compare import reference
from tvm_passes.compare.net import Net
from tvm_passes.compare.noise import noise, spread

IMAGE = {"image": np.random.default_rng(0).standard_normal((1, 3, 12, 12), np.float32)}


class Samples:
    def __init__(self):
        self.get_next = iter([IMAGE, None]).__next__


def quantized(form, seed=0):
    """Writes the float model and, as ONNX Runtime's own tool makes it, the quantized one."""
    net = Net(seed, opset=17)
    x = net.relu(net.conv(net.input(1, 3, 12, 12, name="image"), 16, 3, bias=True))
    x = net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    y = net.classifier(net.relu(net.op("Add", x, net.conv(x, 16, 3, bias=True))), 200)
    onnx.save(onnx.shape_inference.infer_shapes(net.model(y)), "float.onnx")
    path, unsigned = f"{form}{seed}.onnx", quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic("float.onnx", path, weight_type=unsigned)
    else:
        kind = quantization.QuantFormat[form]
        quantization.quantize_static("float.onnx", path, Samples(), kind, activation_type=unsigned)
    return path


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_the_unrounded_model_is_near_the_float_one_and_is_not_rounded(cli, tmp_path, form):
    judge = reference.of_onnx(tmp_path / quantized(form), 1)
    (real,) = reference.of_onnx(tmp_path / "float.onnx", 1).engine(False)(IMAGE)
    (rounded,), (unrounded,) = judge.engine(False)(IMAGE), judge.unrounded()(IMAGE)
    assert 0 < np.linalg.norm(unrounded - rounded) < 0.05 * np.linalg.norm(real)
    assert np.linalg.norm(unrounded - real) < np.linalg.norm(rounded - real)
    (most,) = spread(judge.engine(False), judge.unrounded(), IMAGE)
    assert 1 <= most < 2


def test_verify_judges_by_noise_and_refuses_another_models_library(cli):
    ours, other = quantized("QOperator"), quantized("QOperator", seed=1)
    assert cli(f"compile {ours} -o model.so")[0] == 0
    status, out, _ = cli(f"verify {ours} --library model.so")
    assert (status, bool(re.search(r"Noise.*\n.*\n.* 1\.00 +1\.25 +matches", out))) == (0, True)
    status, out, _ = cli(f"verify {other} --library model.so")
    assert (status, "differs" in out) == (1, True)


def test_bench_shows_each_engines_noise_and_each_kernels_type(cli, monkeypatch):
    monkeypatch.setattr("tvm_passes.cli.bench.installed_peers", dict)
    path = quantized("QDQ")
    out = cli(f"bench {path} --rounds 1")[1]
    assert re.search(
        r"Noise.*tvm-passes[^\n]* 1\.00 *\n *ONNX Runtime[^\n]* \d+\.\d\d *\n", out, re.S
    )
    assert re.search(r"conv1\b.* conv +int8 ", cli(f"bench {path} --profile")[1])


def test_noise_is_infinite_where_results_cannot_be_compared():
    want, real = np.float32([1, 2, 3]), np.float32([1.1, 2, 3])
    assert noise(np.float32([1.3, 2, 3]), want, real) == pytest.approx(2, 1e-5)
    for got in np.float32([1, np.nan, 3]), np.float32([1, 2]), np.int32([1, 2, 3]):
        assert noise(got, want, real) == np.inf
    assert noise(want + 1, want, want) == np.inf
