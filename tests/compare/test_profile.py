import tvm_passes
from tests.support import inputs_for, pretending
from tvm_passes.compare.net import Net
from tvm_passes.compare.profile import kernel_times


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
