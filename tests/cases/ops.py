"""Tests of `tvm_passes.ops` that both lines of TVM run. A test module imports them."""

import numpy as np
import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st
from tvm import te

import tvm_passes
from tests import strategies
from tests.reference import interpreter, windows
from tests.support import MACHINES, TARGET, assert_close, pretending
from tvm_passes import ops
from tvm_passes._tvm import HAS_RELAY, tir
from tvm_passes._tvm.nodes import contains

HOST = tvm_passes.target(TARGET)
DEVICE = tvm.cuda() if TARGET == "cuda" else tvm.cpu()
shapes = st.tuples(st.integers(1, 3), strategies.channels, strategies.planes).map(
    lambda parts: (*parts[:2], *parts[2])
)


def normal(*shape, dtype=np.float32, mean=0.0, seed=0):
    return np.random.default_rng(seed).normal(mean, 1, shape).astype(dtype)


def tensors(op, arrays):
    inputs = [te.placeholder(x.shape, x.dtype.name, f"x{i}") for i, x in enumerate(arrays)]
    outputs = op(*inputs)
    return inputs, [*outputs] if isinstance(outputs, tuple) else [outputs]


def run(op, *arrays, machine=None, scheduled=True):
    """Outputs start as garbage, so one that is not written shows."""
    inputs, outputs = tensors(op, arrays)
    with pretending(machine):
        scheduled |= TARGET == "cuda"
        every = inputs + outputs
        func = ops.schedule(every, HOST) if scheduled else te.create_prim_func(every)
    # Only our kernels are written for the LLVM of the Relay build under test.
    config = {"tir.disable_cse_tir": True} if HAS_RELAY and not scheduled else {}
    with HOST, tvm.transform.PassContext(config=config):
        library = tvm.build(func, target=HOST) if HAS_RELAY else tvm.compile(func, HOST)
    empty = [np.full([int(n) for n in y.shape], 111, str(y.dtype)) for y in outputs]
    arguments = [
        (tvm.nd.array if HAS_RELAY else tvm.runtime.tensor)(x, DEVICE) for x in (*arrays, *empty)
    ]
    library(*arguments)
    return [y.numpy() for y in arguments[len(arrays) :]]


def check(op, arrays, wanted, **options):
    for got, want in zip(run(op, *arrays, **options), wanted, strict=True):
        assert got.dtype == arrays[0].dtype
        assert_close(got, want)


@given(
    window=strategies.windows(),
    count_pads=st.booleans(),
    ceil_mode=st.booleans(),
    dtype=strategies.dtypes,
    machine=strategies.machines,
    scheduled=st.sampled_from([True, True, False]),
)
def test_any_pool(window, count_pads, ceil_mode, dtype, machine, scheduled):
    plane, kernel, a = window
    a |= {"ceil_mode": ceil_mode} if "pads" in a else {}
    x = normal(2, 3, *plane, dtype=dtype, mean=-2)
    with np.errstate(invalid="ignore"):
        average = windows.average_pool(x.astype(float), kernel, count_pads, **a)

    def both(x):
        return ops.max_pool(x, kernel, **a), ops.avg_pool(
            x, kernel, count_include_pad=count_pads, **a
        )

    wanted = windows.max_pool(x, kernel, **a), average
    check(both, [x], wanted, machine=machine, scheduled=scheduled)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("plane", "kernel", "attributes"),
    [
        pytest.param((9001,), [4], {"strides": [4]}, id="row-shared-among-threads"),
        pytest.param((3, 2100), [3, 3], {"pads": [1] * 4}, id="inner-blocks-between-borders"),
        pytest.param((700,), [41], {"pads": [40, 40]}, id="several-border-blocks"),
        pytest.param((14, 20), [13, 13], {"pads": [6] * 4}, id="rows-in-a-loop"),
        pytest.param((2, 9000), [2, 5000], {"strides": [1, 999]}, id="too-wide-to-write-out"),
        pytest.param((3000,), [2], {"strides": [100]}, id="sparse"),
    ],
)
def test_pools_of_each_plan(plane, kernel, attributes, machine):
    x = normal(1, 2, *plane, mean=-2)
    wanted = (
        pool(x.astype(float), kernel, **attributes)
        for pool in (windows.max_pool, windows.average_pool)
    )
    pools = ops.max_pool, ops.avg_pool
    check(lambda x: tuple(f(x, kernel, **attributes) for f in pools), [x], wanted, machine=machine)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint8])
@pytest.mark.parametrize("storage_order", [0, 1])
def test_indices_name_the_first_maximum(dtype, storage_order):
    x = np.random.default_rng(0).integers(0, 3, (2, 2, 5, 7)).astype(dtype)
    options = {"pads": [1] * 4, "strides": [2, 1], "storage_order": storage_order}
    y, indices = run(lambda x: ops.max_pool(x, [3, 2], return_indices=True, **options), x)
    assert indices.dtype == np.int64
    for n, c, i, j in np.ndindex(y.shape):
        elements = [(a, b) for a in range(2 * i - 1, 2 * i + 2) for b in (j - 1, j)]
        a, b = max((ab for ab in elements if 0 <= ab[0] < 5 and 0 <= ab[1] < 7), key=x[n, c].item)
        within = b * 5 + a if storage_order else a * 7 + b
        assert (y[n, c, i, j], indices[n, c, i, j]) == (x[n, c, a, b], (n * 2 + c) * 35 + within)


@pytest.mark.parametrize("scheduled", [True, False])
@pytest.mark.parametrize("keepdims", [True, False])
@pytest.mark.parametrize("rank", [3, 5, 8])
def test_global_pools_of_any_rank(rank, keepdims, scheduled):
    x = normal(2, 8, *(3, 1, 2, 2, 3, 2)[: rank - 2], mean=-3)
    wanted = (
        f(x.astype(float), tuple(range(2, rank)), keepdims=keepdims) for f in (np.mean, np.max)
    )
    pools = ops.global_avg_pool, ops.global_max_pool
    check(lambda x: tuple(f(x, keepdims) for f in pools), [x], wanted, scheduled=scheduled)


def statistics(x):
    planes = x.astype(float).reshape(x.shape[0] * x.shape[1], -1)
    return planes.mean(1), (planes.var(1) + 1e-5) ** -0.5


@given(shapes, strategies.dtypes, strategies.machines, st.sampled_from([True, True, False]))
def test_any_norm_with_its_statistics(shape, dtype, machine, scheduled):
    x, (scale, bias) = normal(*shape, dtype=dtype, mean=5), normal(2, shape[1], dtype=dtype, seed=1)
    want = interpreter.instance_norm(*(a.astype(float) for a in (x, scale, bias)))
    mean, inv_std = statistics(x)
    epsilon = float(np.float32(1e-5))
    inv_std = (inv_std**-2 - 1e-5 + epsilon) ** -0.5
    options = {"machine": machine, "scheduled": scheduled}
    check(
        lambda *a: ops.instance_norm(*a, epsilon, True),
        [x, scale, bias],
        [want, mean, inv_std],
        **options,
    )


def test_wider_statistics_and_an_output_that_is_left_out():
    x, ones = normal(2, 3, 50, dtype=np.float16, mean=100), np.ones(3, np.float16)
    stats = run(lambda *a: ops.instance_norm(*a, 1e-5, True, "float32")[1:], x, ones, ones)
    for got, want in zip(stats, statistics(x), strict=True):
        assert got.dtype == np.float32
        assert_close(got, want)


def differences(f, x, step=1e-4):
    """The gradient of `f`, a sum over planes or channels, by fourth-order finite differences."""
    gradient = np.zeros(x.shape)
    for at in np.ndindex(x.shape):
        (move := np.zeros(x.shape))[at] = step
        near, far = (f(x + k * move) - f(x - k * move) for k in (1, 2))
        gradient[at] = (8 * near - far) / (12 * step)
    return gradient


def backward(x, scale, dy):
    return ops.instance_norm_grad(x, scale, dy, *ops.instance_norm(x, scale, scale, 1e-5, True)[1:])


@pytest.mark.parametrize("scheduled", [True, False])
@pytest.mark.parametrize(
    ("dtype", "mean", "tolerance"),
    [(np.float64, 0, 1e-8), (np.float32, 0, None), (np.float32, 1e4, None), (np.float16, 50, None)],
)
def test_the_gradient_against_finite_differences(dtype, mean, tolerance, scheduled):
    arrays = normal(2, 3, 5, 7, mean=mean), normal(3, seed=1), normal(2, 3, 5, 7, seed=2)
    arrays = [a.astype(dtype) for a in arrays]
    x, scale, dy = (a.astype(float) for a in arrays)

    def loss(x, scale, bias):
        return (interpreter.instance_norm(x, scale, bias) * dy).sum()

    wanted = (
        differences(lambda x: loss(x, scale, scale), x - mean),
        differences(lambda varied: loss(x - mean, varied, scale), scale),
        differences(lambda varied: loss(x - mean, scale, varied), scale),
    )
    for got, want in zip(run(backward, *arrays, scheduled=scheduled), wanted, strict=True):
        assert got.dtype == dtype
        assert_close(got, want, tolerance)


@given(shapes.filter(lambda shape: np.prod(shape[2:]) > 8), strategies.dtypes, strategies.machines)
def test_any_gradient(shape, dtype, machine):
    arrays = normal(*shape, mean=5), normal(shape[1], seed=1), normal(*shape, seed=2, mean=0.5)
    arrays = [a.astype(dtype) for a in arrays]
    x, dy = (a.astype(float).reshape(*shape[:2], -1) for a in arrays[::2])
    mean, inv_std = (s.reshape(*shape[:2], 1) for s in statistics(x))
    z = (x - mean) * inv_std
    dx = dy - dy.mean(2, keepdims=True) - z * (dy * z).mean(2, keepdims=True)
    dx = (dx * inv_std * arrays[1][:, None]).reshape(shape)
    check(backward, arrays, [dx, (dy * z).sum((0, 2)), dy.sum((0, 2))], machine=machine)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_scale_shift(axis, dtype):
    x = normal(3, 4, 5, 19, dtype=dtype)
    scale, shift = normal(2, x.shape[axis], dtype=np.float32, seed=1)
    want = np.moveaxis(np.moveaxis(x.astype(float), axis, -1) * scale + shift, -1, axis)
    check(lambda *a: ops.scale_shift(*a, axis=axis), [x, scale, shift], [want])


def test_among_computes_of_the_users_own():
    def layers(x):
        y = ops.max_pool(te.compute(x.shape, lambda *i: -x(*i)), [2], strides=[2])
        k = te.reduce_axis((0, 3))
        return te.compute((2, 200), lambda n, i: te.sum(y(n, k, i), k)), ops.global_avg_pool(y)

    x = normal(2, 3, 400)
    y = windows.max_pool(-x, [2], strides=[2])
    check(layers, [x], [y.sum(1), y.mean(2, keepdims=True)])


@pytest.mark.parametrize(
    "op",
    [
        ops.global_avg_pool,
        lambda x: ops.max_pool(x, [2, 2]),
        lambda x: ops.instance_norm(x, *[te.compute((1,), lambda _: 1.0)] * 2),
    ],
)
@pytest.mark.parametrize(("side", "tasks"), [(8, 0), (512, 16)])
def test_one_plane_is_shared_among_threads_unless_it_is_tiny(op, side, tasks):
    inputs, outputs = tensors(op, [normal(1, 1, side, side)])
    with pretending("tiny-cache"):
        body = ops.schedule(inputs + outputs, HOST).body

    def is_shared(loop):
        return loop.kind == tir.ForKind.PARALLEL and int(loop.extent) >= tasks

    assert contains(body, tir.For, is_shared) == bool(tasks)


@pytest.mark.parametrize(
    ("op", "shapes", "cause"),
    [
        (ops.global_avg_pool, [(4,)], "rank 3 or more, not 1"),
        (ops.global_max_pool, [(4, 4)], "rank 3 or more, not 2"),
        (ops.global_avg_pool, [(1, 1, 0)], "not empty"),
        (lambda x: ops.avg_pool(x, [2, 2]), [(1, 1, 4)], "kernel_shape"),
        (lambda x: ops.avg_pool(x, [5]), [(1, 1, 4)], "window of 5 for 4"),
        (lambda x: ops.max_pool(x, [2], stride=[2]), [(1, 1, 4)], "no attribute 'stride'"),
        (lambda x: ops.max_pool(x, [2], auto_pad="SAME"), [(1, 1, 4)], "auto_pad"),
        (ops.instance_norm, [(1, 2, 4), (3,), (2,)], r"scale must have the shape \(2,\)"),
        (lambda *a: ops.instance_norm(*a, -1), [(1, 2, 4), (2,), (2,)], "epsilon"),
        (lambda *a: ops.instance_norm(*a, stats_dtype="float16"), [(1, 2, 4), (2,), (2,)], "wide"),
        (ops.instance_norm_grad, [(2, 2, 4), (2,), (2, 2, 4), (2,), (4,)], "the mean"),
        (lambda *a: ops.scale_shift(*a, axis=2), [(1, 2), (2,), (2,)], "axis 2"),
        (lambda x: ops.schedule([ops.global_avg_pool(x)], "llvm"), [(1, 1, 4)], "not among"),
        (lambda x: ops.schedule([x], "llvm"), [(1, 1, 4)], "no output"),
    ],
)
def test_bad_input(op, shapes, cause):
    with pytest.raises(tvm_passes.Error, match=cause):
        op(*(te.placeholder(shape, "float32") for shape in shapes))
