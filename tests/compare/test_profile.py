import numpy as np
from onnx import helper

import tvm_passes
from tests.support import inputs_for, pretending
from tvm_passes.compare.net import Net
from tvm_passes.compare.profile import fallback_share, kernel_times


def test_equal_kernels_keep_their_own_names_and_the_slices_of_a_batch_add_up():
    net = Net()
    x = net.conv(net.input(4, 3, 16, 16), 8, 1)
    model = net.model(net.conv(net.conv(x, 8, 1), 8, 1))
    with pretending("tiny-cache"):
        built = tvm_passes.compile(model)
    rows = [row for row in kernel_times(built, inputs_for(model)) if row.kernel == "conv"]
    assert [row.layers for row in rows] == [("conv1",), ("conv2",), ("conv3",)]
    assert [row.operations for row in rows] == [2 * 4 * 256 * 8 * depth for depth in (3, 8, 8)]
    assert rows[1].bytes == 4 * 4 * (2 * 256 * 8 + 8 * 8)


def test_a_kernel_that_a_branch_also_has_is_never_given_the_wrong_name():
    net = Net()
    x, flag = net.input(4), net.input(dtype=bool)
    out = [helper.make_empty_tensor_value_info("y")]
    branches = {
        f"{key}_branch": helper.make_graph([helper.make_node(op, [x.name], "y", key)], key, [], out)
        for key, op in (("then", "Sin"), ("else", "Cos"))
    }
    built = tvm_passes.compile(net.model(net.op("Sin", net.op("If", flag, **branches))))
    rows = kernel_times(built, {x.name: np.ones(4, np.float32), flag.name: np.array(False)})
    assert [row.layers for row in rows[-2:]] == [("else",), ("then", "sin1")]
    assert fallback_share(rows) == 1
