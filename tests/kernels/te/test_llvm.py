import numpy as np
import pytest
import tvm
from tvm import te, topi

from tests.support import MACHINES, check, inputs_for
from tvm_passes.compare.net import Net
from tvm_passes.kernels.te.llvm import schedule


def _axes(net, *axes):
    return net.constant(axes, np.int64)


CASES = {
    "transpose": lambda net, x: net.op("Transpose", x, perm=[2, 0, 1]),
    "softmax-rows": lambda net, x: net.op("Softmax", x),
    "softmax-columns": lambda net, x: net.op("Softmax", x, axis=1),
    "sum-columns": lambda net, x: net.op("ReduceSum", x, _axes(net, 1)),
    "sum-rows": lambda net, x: net.op("ReduceSum", x, _axes(net, 2), keepdims=0),
    "max-of-all": lambda net, x: net.op("ReduceMax", x, keepdims=0),
    "batched-matmul": lambda net, x: net.op("MatMul", x, net.op("Transpose", x, perm=[0, 2, 1])),
    "cosh": lambda net, x: net.op("Cosh", x),
    "concat": lambda net, x: net.op("Concat", x, net.op("Tanh", x), axis=2),
}


@pytest.mark.parametrize("shape", [(3, 64, 480), (2, 37, 1031), (1, 1, 5)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_operators_without_a_kernel(case, shape):
    net = Net()
    check(net.model(CASES[case](net, net.input(*shape))))


@pytest.mark.parametrize(
    ("dtype", "length"), [(np.float16, 3000), (np.float16, 70_000), (np.float32, 3_000_001)]
)
def test_long_sums_do_not_stall(dtype, length):
    net = Net(dtype=dtype)
    model = net.model(net.op("ReduceMean", net.input(2, length), _axes(net, 1)))
    check(model, inputs_for(model, mean=0.7, std=0.01))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("length", [5, 640])
def test_a_maximum_keeps_minus_infinity_and_nan(axis, length):
    net = Net()
    x = np.full((3, length), -np.inf, np.float32)
    x[1, 2] = np.nan
    check(net.model(net.op("ReduceMax", net.input(*x.shape), _axes(net, axis))), {"input1": x})


@pytest.mark.parametrize(
    "compute",
    [topi.exp, topi.transpose, lambda x: topi.sum(x, 0), lambda x: topi.max(x, 1)],
    ids=["exp", "transpose", "column-sums", "row-maxima"],
)
def test_stages_are_parallel_and_vectorised(compute):
    x = te.placeholder((512, 512))
    func = schedule(te.create_prim_func([x, compute(x)]), MACHINES["avx2"])
    assert "T.parallel" in func.script()
    assert "T.vectorized" in func.script()
    assert "expf" not in tvm.tirx.build(func, "llvm").inspect_source("asm")
