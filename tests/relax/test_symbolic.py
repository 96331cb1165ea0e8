"""The pipeline gives pools and norms of symbolic shape the TE schedules."""

import numpy as np
import pytest
import tvm
from tvm import relax

from tests.cases.ops import DEVICE, HOST, normal
from tests.reference import interpreter, windows
from tests.support import assert_close, const, function_of, kernels

op = relax.op


@pytest.mark.filterwarnings("error")
def test_one_build_for_any_batch_and_image():
    scale, bias = normal(2, 3, seed=1)
    n, h, w = (tvm.tirx.Var(name, "int64") for name in "nhw")

    def layers(x):
        y = op.nn.max_pool2d(x, (2, 2), (2, 3), (1, 1), ceil_mode=True)
        y = op.nn.relu(op.nn.instance_norm(y, const(scale), const(bias), 1, [2, 3], scale=False))
        return relax.Tuple([y, op.mean(y, [2, 3])])

    module = function_of(layers, x=relax.TensorType([n, 3, h, w], "float32"))
    executable = tvm.compile(module, HOST, relax_pipeline="tvm_passes")
    ours = [name for name in kernels(executable) if name.startswith("te_")]
    assert ours == ["te_max_pool2d", "te_instance_norm", "te_mean"]
    main = relax.VirtualMachine(executable, DEVICE)["main"]
    for shape in (1, 3, 3, 2), (2, 3, 8, 30), (1, 3, 5, 7):
        y = windows.max_pool(x := normal(*shape), [2, 2], strides=[2, 3], pads=[1] * 4, ceil_mode=1)
        y = np.maximum(interpreter.instance_norm(y, np.ones(3), bias), 0)
        for got, want in zip(main(tvm.runtime.tensor(x, DEVICE)), (y, y.mean((2, 3))), strict=True):
            assert_close(got.numpy(), want)
