"""The arena, the concats and slices that are views of it, and batches that are taken in slices."""

import numpy as np
import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st
from tvm import relax
from tvm.script import tirx as T

import tvm_passes
from tests import strategies
from tests.reference import windows
from tests.support import (
    assert_close,
    bytecode,
    check,
    const,
    function_of,
    kernels,
    layers,
    run_main,
)
from tvm_passes.compare.net import Net


def conv(net, x, channels=16):
    return net.conv(x, channels, 1)


def channels(net, x, start, end):
    bounds = (net.constant([v], np.int64) for v in (start, end, 1))
    return net.op("Slice", x, *bounds, channels=end - start)


def dense_block(net, x, is_flat):
    parts = [x]
    for _ in range(3):
        parts.append(conv(net, x))
        x = net.concat(*parts) if is_flat else net.concat(x, parts[-1])
    return x


def csp_block(net, x):
    a, b = net.split(conv(net, x, 32), 2)
    return net.concat(a, b, conv(net, b))


SHARED = {
    "branches": lambda net, x: net.concat(conv(net, x), x, conv(net, x, 21)),
    "nested": lambda net, x: dense_block(net, x, is_flat=False),
    "ever-longer-lists": lambda net, x: dense_block(net, x, is_flat=True),
    "halves-and-more": csp_block,
    "slice": lambda net, x: channels(net, conv(net, x, 48), 16, 37),
}
COPIED = {
    "twice": lambda net, x: net.concat(x, x),
    "two-wholes": lambda net, x: net.op("Mul", *(net.concat(x, conv(net, x)) for _ in range(2))),
    "swapped-halves": lambda net, x: net.concat(*net.split(conv(net, x, 32), 2)[::-1]),
    "one-half": lambda net, x: net.concat(net.split(conv(net, x, 32), 2)[0], x),
}


@pytest.mark.parametrize("case", SHARED | COPIED)
def test_which_concats_and_slices_copy(case, machine):
    net = Net()
    y = conv(net, (SHARED | COPIED)[case](net, conv(net, net.input(1, 3, 6, 6))))
    others = set(layers(check(net.model(y), machine=machine))) - {"conv"}
    assert others == (set() if case in SHARED else {"concatenate"})


STEPS = [
    lambda net, x, y: conv(net, x, 32),
    lambda net, x, y: conv(net, x, 16),
    lambda net, x, y: net.concat(x, y),
    lambda net, x, y: net.concat(y, x, conv(net, x)),
    lambda net, x, y: channels(net, x, x.channels // 2, x.channels),
    lambda net, x, y: channels(net, x, 0, -(-x.channels // 2)),
    lambda net, x, y: net.op("Transpose", x, perm=[0, 1, 3, 2]),
]


@given(
    steps=st.lists(
        st.tuples(st.sampled_from(STEPS), st.integers(0, 2), st.integers(0, 3), st.integers(0, 4)),
        min_size=4,
        max_size=9,
    ),
    shape=st.sampled_from([(1, 3, 4, 4), (1, 3, 3, 3), (4, 4, 6, 6)]),
    machine=strategies.machines,
)
def test_any_graph_of_concats_and_slices(steps, shape, machine):
    net = Net()
    values, outputs = [conv(net, net.input(*shape), 32)], []
    for step, first, second, chance in steps:
        values.append(step(net, *(values[-1 - back % len(values)] for back in (first, second))))
        outputs += values[-1:] * (chance == 0)
    check(net.model(*dict.fromkeys([*outputs, values[-1]])), machine=machine)


def test_a_call_is_given_one_arena_and_its_outputs_and_allocates_nothing():
    net = Net()
    x = net.input(1, 3, 12, 12)
    for width in 16, 48, 32, 64, 16:
        x = net.conv(x, width, 3)
    compiled = check(net.model(x, net.classifier(x, 4)))
    direct = compiled._latest.manifest.entries[0].direct
    assert (len(direct.storages), direct.given) == (1, (0, 1))
    assert "alloc_storage" not in bytecode(compiled)


def test_a_kernel_that_works_in_place_on_a_slice_leaves_the_whole_alone():
    @T.prim_func(private=True, s_tir=True)
    def clear(x: T.Buffer((1, 16, 2, 2), "float32")):
        for c, i, j in T.grid(16, 2, 2):
            x[0, c, i, j] = T.float32(0)

    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=s).astype(np.float32) for s in [(1, 3, 2, 2), (32, 3, 1, 1)])

    def network(x):
        builder = relax.BlockBuilder.current()
        y = builder.emit(relax.op.nn.conv2d(x, const(w)))
        half = builder.emit(relax.op.strided_slice(y, [1], [0], [16]))
        zeros = relax.call_tir_inplace(builder.add_func(clear, "clear"), [half], [0], half.ty)
        return relax.op.concat([zeros, y], 1)

    executable = tvm.compile(
        function_of(network, x=x), tvm_passes.target("host"), relax_pipeline="tvm_passes"
    )
    assert_close(run_main(executable, x)[:, 16:], windows.conv(x.astype(float), w))


ACROSS_IMAGES = {
    "softmax": lambda net, x: net.op("Softmax", x, axis=0),
    "mean": lambda net, x: net.op("Sub", x, net.op("ReduceMean", x, net.constant([-4], np.int64))),
    "constant-for-each": lambda net, x: net.op("Mul", x, net.weights(4, 1, 1, 1)),
    "reversed": lambda net, x: net.op("Gather", x, net.constant([3, 2, 1, 0], np.int64)),
    "transposed": lambda net, x: net.op("Transpose", x, perm=[1, 0, 2, 3]),
    "run-time-weights": lambda net, x: net.op("Conv", x, net.input(4, 4, 1, 1)),
    "run-time-row": lambda net, x: net.op("Add", x, net.input(4, 1, 1)),
}
WITHIN_IMAGES = {
    "softmax": lambda net, x: net.op("Softmax", x, axis=1),
    "second-input": lambda net, x: net.op("Add", x, net.input(4, 4, 1, 1)),
    "norm": lambda net, x: net.instance_norm(net.pad(net.upsample(x, 2), 1, "edge")),
    "reshape": lambda net, x: net.op("Reshape", x, net.constant([4, 4, 12, -1], np.int64)),
}


@pytest.mark.parametrize(
    ("between", "slices"),
    [pytest.param(f, 1, id=f"across-{name}") for name, f in ACROSS_IMAGES.items()]
    + [pytest.param(f, 4, id=f"within-{name}") for name, f in WITHIN_IMAGES.items()],
)
def test_a_batch_is_sliced_only_where_images_do_not_meet(between, slices):
    net = Net()
    y = conv(net, between(net, conv(net, net.input(4, 3, 24, 24), 4)), 4)
    names = kernels(check(net.model(y), machine="tiny-cache"))
    assert names.count("conv") // 2 == slices


def test_the_small_layers_at_the_end_take_the_whole_batch():
    net = Net()
    x = net.relu(conv(net, conv(net, net.input(6, 3, 15, 15))))
    y = net.classifier(conv(net, net.op("GlobalMaxPool", x)), 3)
    names = kernels(check(net.model(y), machine="tiny-cache"))
    assert (names.count("conv"), names.count("dense")) == (2 * 6 + 1, 1)
