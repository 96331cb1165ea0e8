"""What `verify` checks, and by what."""

import shutil

import numpy as np
import onnx
import pytest

from tvm_passes.compare.net import Net


def retrained(path="other.onnx"):
    """model.onnx, with other weights."""
    model = onnx.load("model.onnx")
    weights = model.graph.initializer[0]
    weights.raw_data = (np.frombuffer(weights.raw_data, "f") * np.float32(1.01)).tobytes()
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("out", "library", "target"),
    [
        ("m.so", "m.so", "host"),
        ("out/", "out/libmodel.so", "host"),
        ("out/", "out/libmodel.so", "raspberry-pi-4"),
    ],
)
def test_a_library_is_checked_and_not_a_new_build(cli, out, library, target):
    assert cli(f"compile model.onnx -o {out} --input x.npy --target {target}")[0] == 0
    retrained()
    options = f"--library {library} --target {target}"
    assert cli(f"verify model.onnx {options}")[0] == 0
    assert cli(f"verify other.onnx {options}")[0] == 1
    assert cli(f"verify other.onnx {options} --tolerance 0.1")[0] == 0

    net = Net()
    onnx.save(net.model(net.relu(net.input(3))), "unrelated.onnx")
    code, _, err = cli(f"verify unrelated.onnx {options}")
    assert (code, "was not compiled from unrelated.onnx" in err) == (2, True)


def test_a_tolerance_can_be_tighter(cli):
    assert cli("verify model.onnx --input x.npy --tolerance 1e-5")[0] == 0
    assert cli("verify model.onnx --input x.npy --tolerance 1e-12")[0] != 0


def test_float16_is_judged_by_float32(cli):
    """The product overflows float16, where any runtime would agree with us."""
    net = Net(dtype=np.float16)
    y = net.op("Conv", net.input(1, 1, 4), net.constant([[[1000]]]))
    onnx.save(net.model(net.op("Conv", y, net.constant([[[0.001]]]))), "half.onnx")
    for largest, status in (30, 0), (300, 1):
        np.save("h.npy", np.float16([[[1, 2, 3, largest]]]))
        code, out, _ = cli("verify half.onnx --input h.npy")
        assert (code, "ONNX Runtime's in float32" in out) == (status, True)


@pytest.mark.parametrize(
    ("save", "flags"),
    [
        (lambda a, b: np.savez("in.npz", b=b, a=a), "--input in.npz"),
        (lambda a, b: np.savez_compressed("in.npz", a=a, b=b, labels=a), "--input in.npz"),
        (lambda a, b: np.savez("in.npz", a, b), "--input in.npz"),
        (lambda a, b: (np.savez("a.npz", a=a), np.save("b", b)), "--input a.npz --input b=b.npy"),
    ],
    ids=["named", "with-labels", "numbered", "mixed"],
)
def test_inputs_from_an_archive(cli, save, flags):
    net = Net()
    onnx.save(net.model(net.op("Sub", *(net.input("n", name=n) for n in "ab"))), "two.onnx")
    save(np.float32([5, 7]), np.float32([1, 2]))
    assert cli(f"run two.onnx {flags} -o y.npz")[0] == 0
    assert np.load("y.npz")["sub1:0"].tolist() == [4, 5]


def test_an_archive_that_is_ambiguous_or_is_none(cli):
    np.savez("in.npz", first=np.load("x.npy"), second=np.load("x.npy"))
    assert "holds ['first', 'second'], where" in cli("verify model.onnx --input in.npz")[2]
    shutil.copy("x.npy", "in.npz")
    assert "cannot read in.npz as a .npz file" in cli("verify model.onnx --input in.npz")[2]
