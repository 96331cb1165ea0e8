import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import reference
from tests.support import assert_close
from tvm_passes.compare.net import Net


def test_compile_and_then_run(cli):
    code, out, _ = cli("compile model.onnx -o model.so --input-shape a=b=2,3,8,8")
    assert code == 0
    assert "1 of 1 folded" in out
    for model in "model.so", "model.onnx":
        assert cli(f"run {model} --input x.npy -o y.npz --threads 1")[0] == 0
        (want,) = reference.evaluate(onnx.load("model.onnx"), {"a=b": np.load("x.npy")})
        assert_close(np.load("y.npz")["[red]\x1b[2Jy:0"], want)


def test_verify_prints_each_outputs_error_and_its_name_as_text(cli):
    code, out, _ = cli("verify model.onnx --input-shape 1,3,8,8")
    assert code == 0
    assert "[red]\\x1b[2Jy:0" in out
    assert "e-0" in out
    assert "\x1b" not in out


def test_verify_finds_a_difference(cli):
    net = Net()
    vectors = map(net.constant, ([1, 1], [0, 0], [0, 0], [0, 1]))
    onnx.save(net.model(net.op("BatchNormalization", net.input(4, 2), *vectors)), "dead.onnx")
    assert cli("verify dead.onnx")[0] == 0
    code, out, _ = cli("verify dead.onnx --zero-variance repair")
    assert code == 1
    assert "differs" in out


def test_verify_cannot_tell_when_rounding_decides_the_result(cli):
    """ONNX Runtime folds the BatchNorm only when it optimises, and the sine magnifies that."""
    net = Net()
    y = net.batch_norm(net.conv(net.input(1, 3, 8, 8), 4, 3))
    onnx.save(net.model(net.op("Sin", net.op("Mul", net.relu(y), net.constant(1e7)))), "wild.onnx")
    code, out, err = cli("verify wild.onnx")
    assert code == 2
    assert "cannot tell" in out
    assert "pass real inputs with --input" in err


def test_bench_times_each_engine(cli):
    code, out, _ = cli("bench model.onnx --input x.npy --rounds 1 --threads 1")
    assert code == 0
    rows = {line[:14].strip(): line[14:].split() for line in out.splitlines()}
    assert float(rows["tvm-passes"][0]) > 0
    assert float(rows["ONNX Runtime"][0]) > 0
    assert float(rows["tvm-passes"][-1]) < 1e-5


def test_a_profile_lists_kernels_by_time_under_the_layers_names(cli):
    code, out, _ = cli("bench model.onnx --input x.npy --profile --threads 1")
    assert code == 0
    rows = [line.split() for line in out.partition("Kind")[0].splitlines() if "%" in line]
    (conv,) = (row for row in rows if "conv" in row)
    assert (conv[0], conv[-6]) == ("conv1,", "[red]\\x1b[2Jy")
    shares = [float(word[:-1]) for row in rows for word in row if word.endswith("%")]
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(100, abs=0.2)


def test_a_profile_marks_the_fallback_and_ends_with_totals(cli):
    net = Net()
    y = net.op("Sin", net.conv(net.input(1, 3, 8, 8), 16, 1), name="[b]sin")
    onnx.save(net.model(net.conv(net.op("Cos", y), 16, 1)), "slow.onnx")
    code, out, _ = cli("bench slow.onnx --profile --threads 1")
    kernels, totals = (" ".join(part.split()) for part in out.split("Kind"))
    assert code == 0
    assert "[b]sin, cos1 fallback: " in kernels
    assert "conv1 relayout" in kernels
    kinds = {k: rest for k, *rest in re.findall(r"(\w+) (\d+) [\d.]+ ([\d.]+)%", totals)}
    assert (kinds["conv"][0], kinds["fallback"][0]) == ("2", "1")
    assert sum(float(share) for _, share in kinds.values()) == pytest.approx(100, abs=0.3)
    assert totals.endswith(f"In the fallback: {kinds['fallback'][1]}%.")


def test_demo(cli):
    code, out, _ = cli("demo")
    assert code == 0
    for words in "20 of 20 folded", "The results match", "Time / ours":
        assert words in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run model.onnx", "--input-shape a=b=1,3,8,8"),
        ("compile model.onnx -o m.txt", "must end in .so"),
        ("compile model.onnx -o out/", "--input-shape a=b=1,3,8,8"),
        ("compile model.onnx -o x.npy/", "it is a file"),
        ("compile model.onnx -o x.npy/out/", "x.npy is not a folder"),
        ("verify model.onnx --tolerance -1", "a finite number from 0 up"),
        ("verify model.onnx --library x.npy", "not a shared library"),
        ("compile model.onnx -o out/ --target cuda", "a C bundle is for a CPU"),
        ("compile model.onnx -o m.so --name net", "--name is for a C bundle"),
        ("verify model.onnx --target android-arm64", "qemu emulates no"),
        ("bench model.onnx --target armv7", "pass --ssh HOST"),
        ("bench model.onnx --target armv7 --profile", "on this machine only"),
        ("compile model.onnx", "Missing option"),
        ("compile x.npy -o m.so", "cannot read x.npy as ONNX"),
        ("compile model.onnx -o m.so --input x.npy --target z80", "neither a file nor"),
        ("run absent.so", "No such file"),
        ("run model.onnx --input model.onnx", "as a .npy file"),
        ("run model.onnx --input c=x.npy", "names no input"),
        ("run model.onnx --input x.npy --input x.npy", "given twice"),
        ("run model.onnx --input x.npy -o .", "it is a folder"),
        ("verify model.onnx --input-shape 1,3,eight", "takes sizes such as"),
        ("verify model.onnx --input-shape 1,4,8,8", "must have the shape (?, 3, 8, 8)"),
        ("bench model.onnx --threads 0", "--threads"),
        ("run model.onnx --precision half", "precision can only be 'float16', not 'half'"),
        ("run model.so --precision float16", "compiled already"),
        ("compile model.onnx -o m.so --max-ram 5M", "--max-ram is for a C bundle"),
        ("compile model.onnx -o m/ --max-ram lots", "--max-ram takes a size such as 64M"),
        ("compile model.onnx -o m/ --max-ram 55 --input x.npy", "the least that would do is"),
        ("cache empty", "'empty' is not one of 'clear'"),
        ("compile model.onnx -o m/ --precision half", "precision can only be"),
        ("verify model.onnx --library m.so --precision half", "precision can only be"),
        ("explode", "No such command"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(cli, line, message):
    code, out, err = cli(line)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "x.npy"]
