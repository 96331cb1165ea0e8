"""Chains of pads and upsamplings, whose indices TVM's simplifier gets wrong unless guarded."""

import numpy as np
import tvm
from hypothesis import given
from hypothesis import strategies as st
from tvm import te

from tests import strategies
from tests.support import MACHINES, check
from tvm_passes.compare.net import Net
from tvm_passes.kernels.te.llvm import schedule


def test_a_wrapped_pad_of_an_upsampling():
    net = Net()
    y = net.conv(net.pad(net.upsample(net.conv(net.input(1, 3, 9, 7), 8, 1), 2), 1, "wrap"), 3, 3)
    check(net.model(y), machine="avx512")


def test_the_same_in_the_fallback():
    def source(i):
        return (i // 2 % 18 + 3) // 2

    x = te.placeholder((11, 8))
    y = te.compute((42, 8), lambda i, j: x[source(i), j])
    kernel = tvm.tirx.build(schedule(te.create_prim_func([x, y]), MACHINES["avx2"]), "llvm")
    values, result = np.arange(88, dtype=np.float32).reshape(11, 8), tvm.runtime.empty((42, 8))
    kernel(tvm.runtime.tensor(values), result)
    np.testing.assert_array_equal(result.numpy(), values[source(np.arange(42))])


remaps = st.one_of(
    st.integers(2, 3),
    st.tuples(st.integers(1, 3), st.sampled_from(["constant", "edge", "reflect", "wrap"])),
)
READERS = [
    lambda net, x: x,
    lambda net, x: net.conv(x, 16, 3),
    lambda net, x: net.conv(x, 5, 2, 2),
    lambda net, x: net.conv(x, x.channels, 3, 2, group=x.channels),
    lambda net, x: net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 3], pads=[1] * 4),
    lambda net, x: net.op("ConvTranspose", x, net.weights(x.channels, 4, 3, 3), strides=[2, 2]),
]


@given(
    chain=st.lists(remaps, min_size=1, max_size=3),
    reader=st.sampled_from(READERS),
    channels=st.sampled_from([3, 16]),
    is_blocked=st.booleans(),
    machine=strategies.machines,
)
def test_any_chain(chain, reader, channels, is_blocked, machine):
    net = Net()
    x = net.input(2, channels, 2, 3)
    x = strategies.blocked(net, x) if is_blocked else x
    for step in chain:
        x = net.upsample(x, step) if isinstance(step, int) else net.pad(x, *step)
    check(net.model(reader(net, x)), machine=machine)
