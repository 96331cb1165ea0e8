"""Every command takes a `.pt2` file."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from tests.support import assert_close
from tests.torch.test_layers import trained


def save(model, *inputs, path="model.pt2", **options):
    torch.export.save(torch.export.export(model, inputs, **options), path)


@pytest.fixture
def want(cli):
    """Saves a model with an open batch, and gives its result for x.npy."""
    shared = nn.Conv2d(4, 4, 1)
    model = trained(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), shared, shared)
    x = torch.from_numpy(np.load("x.npy"))
    save(model, x, dynamic_shapes=[{0: torch.export.Dim("n")}])
    return model.double()(x.double()).detach().numpy()


def test_compile_and_run(cli, want):
    assert cli("compile model.pt2 -o model.so --input-shape input=2,3,8,8")[0] == 0
    for model in "model.so", "model.pt2":
        assert cli(f"run {model} --input input=x.npy -o y.npz")[0] == 0
        assert_close(np.load("y.npz")["output_0"], want)


def test_explain_and_fold(cli, want):
    said = json.loads(cli("explain model.pt2 --json")[1])
    assert (said["refused"], said["fallbacks"]) == ([], [])
    (record,) = said["batch_norms"]
    assert (record["name"], record["into"]) == ("1", ["0"])
    assert cli("fold model.pt2 -o folded.onnx")[0] == 0
    assert b"BatchNormalization" not in Path("folded.onnx").read_bytes()
    (got,) = onnxruntime.InferenceSession("folded.onnx").run(None, {"input": np.load("x.npy")})
    assert_close(got, want)


def test_verify_and_bench_are_against_pytorch(cli, want):
    code, out, _ = cli("verify model.pt2 --input x.npy")
    assert (code, "match PyTorch's" in out) == (0, True)
    code, out, _ = cli("bench model.pt2 --input x.npy --rounds 1 --threads 1")
    rows = {line[:14].strip(): line[14:].split() for line in out.splitlines()}
    assert code == 0
    assert float(rows["PyTorch"][0]) > 0
    assert float(rows["tvm-passes"][-1]) < 1e-5


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.ones(()))

    def forward(self, x, scale, times):
        self.calls += 1
        x.mul_(scale)
        return {"sum": x.sum(1) * self.calls * times, "best": x.argmax(1)}


def test_a_program_that_writes_to_its_inputs_and_buffers(cli):
    save(Counting(), torch.ones(2, 5), torch.ones(5), 3)
    assert cli("verify model.pt2")[0] == 0


def test_float16_is_judged_by_float32(cli):
    save(trained(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4)).half(), torch.ones(1, 3, 8, 8).half())
    code, out, _ = cli("verify model.pt2")
    assert (code, "match PyTorch's in float32" in out) == (0, True)


@pytest.mark.parametrize("damage", ["cut", "weights", "absent"])
def test_a_file_that_is_no_program(cli, want, damage):
    path = Path("model.pt2")
    content = path.read_bytes()
    path.unlink()
    if damage == "cut":
        path.write_bytes(content[: len(content) // 2])
    elif damage == "weights":
        torch.save({"weight": torch.ones(2)}, path)
    code, out, err = cli("run model.pt2")
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert "cannot read model.pt2" in err
