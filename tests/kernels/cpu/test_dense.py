from hypothesis import given
from hypothesis import strategies as st

from tests import strategies
from tests.support import check, layers
from tvm_passes.compare.net import Net


@given(
    rows=st.lists(st.integers(1, 9), max_size=2),
    depth=st.integers(1, 70),
    columns=st.integers(1, 150),
    dtype=strategies.dtypes,
    machine=strategies.machines,
    constant_weights=st.booleans(),
)
def test_any_matmul_takes_its_bias_and_activation(
    rows, depth, columns, dtype, machine, constant_weights
):
    net = Net(dtype=dtype)
    x = net.input(*rows, depth)
    y = net.op("MatMul", x, (net.weights if constant_weights else net.input)(depth, columns))
    y = net.op("LeakyRelu", net.op("Add", y, net.weights(columns)), alpha=0.5)
    assert layers(check(net.model(y), machine=machine)) == ["dense"]


def test_a_float16_vector_times_a_matrix():
    net = Net(dtype="float16")
    check(net.model(net.op("MatMul", net.input(5), net.weights(5, 3))))


def test_gemm_with_every_attribute():
    net = Net()
    inputs = net.input(7, 3), net.weights(20, 7), net.weights(3, 1)
    check(net.model(net.op("Gemm", *inputs, alpha=0.5, beta=-2.0, transA=1, transB=1)))
