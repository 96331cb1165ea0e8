"""Pools and norms of symbolic shape in Relay's virtual machine, and the schedules for cuda."""

import numpy as np
import pytest
import tvm
from tvm import relay, te
from tvm.runtime.vm import VirtualMachine

import tvm_passes
from tests.cases.ops import normal
from tests.cases.schedules import network, symbolic, vectors
from tests.reference import interpreter, windows
from tests.relay.support import HOST, const
from tests.relay.test_cuda import verified
from tests.support import assert_close, examples
from tvm_passes import ops

nn, ANY = relay.nn, relay.Any


def compiled(build, *shape):
    x = relay.var("x", shape=shape)
    with tvm_passes.relay.PassContext(opt_level=3) as context:
        executable = relay.vm.compile(tvm.IRModule.from_expr(build(x)), HOST)
    ours = sorted({n.partition("te_")[2] for n in executable.primitive_ops if "passes_te" in n})
    return VirtualMachine(executable, tvm.cpu()), ours, context.report.warnings


def test_one_build_for_any_batch_and_image():
    scale, bias = normal(2, 3, seed=1)

    def layers(x):
        y = nn.relu(nn.instance_norm(x, const(scale), const(bias), center=False))
        y = nn.avg_pool2d(y, (3, 3), (3, 2), padding=(0, 1), ceil_mode=True, count_include_pad=True)
        return relay.Tuple([y, nn.global_max_pool2d(y)])

    machine, ours, warnings = compiled(layers, ANY(), 3, ANY(), ANY())
    assert (ours, warnings) == (["global_pool", "norm", "pool"], ())
    for shape in (1, 3, 3, 1), (2, 3, 8, 22):
        x = normal(*shape)
        y = np.maximum(interpreter.instance_norm(x.astype(float), scale, 0 * bias), 0)
        y = windows.average_pool(y, [3, 3], 1, strides=[3, 2], pads=[0, 1, 0, 1], ceil_mode=1)
        for got, want in zip(machine.run(x), (y, y.max((2, 3), keepdims=True)), strict=True):
            assert_close(got.numpy(), want)


def test_a_pool_of_one_axis():
    machine, ours, _ = compiled(lambda x: nn.max_pool1d(x, 2, 2, 3), ANY(), ANY(), ANY())
    assert ours == ["pool"]
    want = windows.max_pool(x := normal(2, 5, 23), [2], strides=[2], dilations=[3])
    assert_close(machine.run(x).numpy(), want)


@pytest.mark.parametrize(
    "options", [{"padding": (2, 2)}, {"layout": "NHWC"}], ids=["windows-of-padding", "NHWC"]
)
def test_what_is_left_to_relay_has_a_warning(options):
    _, ours, warnings = compiled(lambda x: nn.max_pool2d(x, (2, 2), **options), ANY(), 4, 4, 4)
    assert not ours
    assert "symbolic" in warnings[0]


@pytest.mark.parametrize("is_fixed", [False, True])
def test_the_schedules_for_cuda_lower(is_fixed):
    """TVM verifies the limits of a GPU only for a fixed number of blocks."""
    x = te.placeholder((2, 3, 5, 17)) if is_fixed else symbolic(2)
    given = vectors(x)
    outputs = (
        network(x, *given) if is_fixed else [ops.max_pool(ops.instance_norm(x, *given), [2, 2])]
    )
    s = ops.te_schedule(outputs, tvm_passes.target("jetson-orin"))
    func = tvm.lower(s, [x, *given, *outputs])["main"]
    assert tvm.tir.analysis.verify_memory(func.with_attr("target", tvm.target.Target("cuda")))
    assert not is_fixed or (verified(func) and not verified(func, threads=4))


def test_the_example_of_a_strategy():
    (code,) = (code for code in examples("python", "docs/ops.md") if "OpStrategy" in code)
    exec(code, names := {})
    want = np.maximum(windows.max_pool(names["image"], [3, 3], strides=[2, 2]) - 1, 0)
    assert_close(names["result"].numpy(), want)
