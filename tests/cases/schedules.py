"""Tests of `ops.te_schedule` that both versions of TVM run. A test module imports them.

Each builds once, with symbolic sizes, and runs at several.
"""

import ctypes
import mmap

import numpy as np
import pytest
import tvm
from tvm import te, topi

import tvm_passes
from tests.cases.ops import DEVICE, HOST, normal, statistics
from tests.reference import interpreter, windows
from tests.support import TARGET, assert_close
from tvm_passes import ops
from tvm_passes._tvm import HAS_RELAY, tir
from tvm_passes._tvm.nodes import contains

POOLS = {
    "no-pads": ([2, 2], {"strides": [2, 2]}),
    "ceil-mode": ([3, 3], {"strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}),
    "pads-that-depend-on-the-size": ([2, 4], {"strides": [3, 2], "auto_pad": "SAME_LOWER"}),
    "windows-of-padding": ([2, 2], {"dilations": [2, 3], "pads": [2, 3, 1, 4]}),
    "halved-twice": ([8], {"strides": [4], "pads": [3, 4]}),
    "three-axes": ([2, 1, 3], {"strides": [2, 2, 1], "pads": [1, 0, 1, 0, 0, 1]}),
    "too-wide-for-a-tile": ([70], {"strides": [9], "pads": [35, 35], "ceil_mode": 1}),
}
PLANES = {
    1: [(1,), (7,), (33,), (64,), (301,)],
    2: [(1, 1), (2, 2), (1, 19), (9, 2), (7, 7), (4, 16), (5, 17), (3, 50)],
    3: [(1, 1, 1), (2, 3, 8), (5, 2, 11)],
}


def symbolic(rank, channels=3, dtype="float32", index="int32"):
    sizes = [te.var(f"n{i}", index) for i in range(rank + 2)]
    return te.placeholder([sizes[0], channels or sizes[1], *sizes[2:]], dtype, "x")


def vectors(x):
    return [te.placeholder([x.shape[1]], x.dtype, name) for name in ("scale", "bias")]


def fenced(array, at_end):
    """A tensor beside a page that cannot be read, as near as TVM's alignment lets it be."""
    if TARGET == "cuda":
        return tvm.runtime.tensor(array, DEVICE)
    page, size = mmap.PAGESIZE, -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in 0, page + size:
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0)
    start = page + (size - array.nbytes) // 64 * 64 * at_end
    view = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return (tvm.nd if HAS_RELAY else tvm.runtime).from_dlpack(view)


def built(inputs, outputs):
    """A function that runs the schedule on some arrays, and compares with those that are wanted."""
    s = ops.te_schedule([*inputs, *outputs], HOST)
    library = tvm.build(s, [*inputs, *outputs], HOST) if HAS_RELAY else tvm.compile(s.mod, HOST)

    def check(arrays, wanted, tolerance=None):
        garbage = [
            np.full(w.shape, 111, str(y.dtype)) for w, y in zip(wanted, outputs, strict=True)
        ]
        for at_end in (False, True)[TARGET == "cuda" :]:
            arguments = [fenced(array, at_end) for array in (*arrays, *garbage)]
            library(*arguments)
            for got, want in zip(arguments[len(arrays) :], wanted, strict=True):
                assert_close(got.numpy(), want, tolerance)

    return check


def with_specials(x):
    x = x.copy()
    x[0, 0], x[0, 1].flat[::5], x[-1, -1].flat[-1] = -np.inf, np.nan, np.inf
    return x


@pytest.mark.parametrize("name", POOLS)
def test_pools_at_any_size(name):
    kernel, a = POOLS[name]
    count_pads, index = "ceil_mode" in a, "int64" if "pads" in a else "int32"
    x = symbolic(len(kernel), None if len(kernel) == 1 else 3, index=index)
    outputs = (
        ops.max_pool(x, kernel, **a),
        ops.avg_pool(x, kernel, count_include_pad=count_pads, **a),
    )
    check = built([x], outputs)
    for plane in PLANES[len(kernel)]:
        if all(windows.windows(plane, kernel, a)):
            x = with_specials(normal(2, 3, *plane, mean=-2)).astype(float)
            with np.errstate(invalid="ignore"):
                average = windows.average_pool(x, kernel, count_pads, **a)
            check([x.astype(np.float32)], [windows.max_pool(x, kernel, **a), average])


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_indices_and_narrow_types(dtype):
    x, a = symbolic(2, dtype=dtype), {"pads": [1, 0, 1, 1], "strides": [2, 1]}
    y, indices = ops.max_pool(x, [3, 2], return_indices=True, **a)
    check = built([x], [y, indices, ops.global_max_pool(x, False)])
    for plane in (1, 1), (4, 10):
        x = np.random.default_rng(0).integers(-3, 0, (2, 3, *plane)).astype(dtype)
        # Ties go to the first element.
        ranked = x * 1000.0 if dtype == "int8" else x.astype(float) * 1000
        first = -windows.max_pool(ranked - np.arange(x.size).reshape(x.shape), [3, 2], **a) % 1000
        check([x], [windows.max_pool(x, [3, 2], **a), first, x.max((2, 3))], tolerance=0)


@pytest.mark.parametrize(("rank", "dtype"), [(2, "float32"), (1, "float64")])
def test_global_pools_at_any_size(rank, dtype):
    x, axes = symbolic(rank, dtype=dtype), tuple(range(2, 2 + rank))
    check = built([x], [ops.global_avg_pool(x), ops.global_max_pool(x, keepdims=False)])
    for plane in PLANES[rank]:
        x = with_specials(normal(2, 3, *plane, dtype=dtype, mean=-3))
        check([x], [x.mean(axes, float, keepdims=True), x.max(axes)])
    long = (normal(1, 3, *[1] * (rank - 1), 1 << 18) * 0.01 + 0.7).astype(dtype)
    check([long], [long.mean(axes, float, keepdims=True), long.max(axes)], tolerance=1e-7)


@pytest.mark.parametrize(
    ("dtype", "hard"),
    [
        ("float32", [(1e4, 1, 0), (3.7, 0, 0), (0, 1, 1e4)]),
        ("float16", [(300, 50, 0)]),
        ("float64", [(0, 1, 1e4)]),
    ],
)
def test_norms_of_easy_and_hard_planes(dtype, hard):
    """A hard plane has a mean, a deviation, and what is added to its first element."""
    x = symbolic(2, dtype=dtype)
    check = built(
        [x, *(given := vectors(x))], [ops.instance_norm(x, *given, float(np.float32(1e-5)))]
    )
    arrays = [normal(2, 3, *plane, mean=5) for plane in PLANES[2]]
    for mean, deviation, outlier in hard:
        arrays.append(normal(1, 3, 160, 161) * deviation + mean)
        arrays[-1][..., 0, 0] += outlier
    for x in arrays:
        given = [x.astype(dtype), *normal(2, 3, dtype=dtype, seed=1)]
        check(given, [interpreter.instance_norm(*(a.astype(float) for a in given))])


def gradients(x, scale, dy):
    shape, (x, dy) = x.shape, (a.astype(float).reshape(*a.shape[:2], -1) for a in (x, dy))
    mean, inv_std = (s.reshape(*shape[:2], 1) for s in statistics(x))
    z = (x - mean) * inv_std
    dx = dy - dy.mean(2, keepdims=True) - z * (dy * z).mean(2, keepdims=True)
    return (dx * inv_std * scale[:, None]).reshape(shape), (dy * z).sum((0, 2)), dy.sum((0, 2))


def test_statistics_and_gradients_at_any_size():
    x = symbolic(2, channels=None, index="int64")
    (scale, _), dy = vectors(x), te.placeholder(x.shape)
    y, *stats = ops.instance_norm(x, scale, scale, return_stats=True)
    check = built([x, scale, dy], [y, *stats, *ops.instance_norm_grad(x, scale, dy, *stats)])
    for shape, mean in ((1, 1, 3, 3), 0), ((3, 2, 5, 13), 1e4):
        x, scale, dy = normal(*shape, mean=mean), normal(shape[1], seed=1), normal(*shape, seed=2)
        y = interpreter.instance_norm(*(a.astype(float) for a in (x, scale, scale)))
        check([x, scale, dy], [y, *statistics(x), *gradients(x, scale, dy)])


def network(x, scale, bias):
    """Each operator, with elementwise computes on both sides, and computes of other kinds."""
    minus_one = te.compute((), lambda: tir.const(-1, "float32"))
    y = topi.nn.relu(ops.instance_norm(topi.multiply(x, minus_one), scale, bias))
    y = ops.scale_shift(ops.max_pool(y, [2, 3], pads=[1] * 4), scale, bias)
    y = topi.multiply(y, topi.sigmoid(y))
    means = topi.exp(ops.global_avg_pool(y, keepdims=False))
    return topi.transpose(y), topi.sum(means), te.compute(y.shape, lambda *i: y(*i) * means(*i[:2]))


@pytest.mark.parametrize("is_fixed", [False, True])
def test_among_computes_of_other_kinds(is_fixed):
    x = te.placeholder((2, 3, 5, 17)) if is_fixed else symbolic(2)
    check = built([x, *(given := vectors(x))], network(x, *given))
    for plane in [(5, 17)] if is_fixed else PLANES[2][1:]:
        arrays = [normal(2, 3, *plane), *normal(2, 3, seed=1)]
        x, scale, bias = (a.astype(float) for a in arrays)
        y = np.maximum(interpreter.instance_norm(-x, scale, bias), 0)
        y = windows.max_pool(y, [2, 3], pads=[1] * 4) * scale[:, None, None] + bias[:, None, None]
        y = y / (1 + np.exp(-y))
        means = np.exp(y.mean((2, 3), keepdims=True))
        check(arrays, [y.T, np.asarray(means.sum()), y * means])


def test_schedule_takes_sizes_that_are_expressions():
    x = symbolic(1)
    y = ops.avg_pool(ops.max_pool(x, [2], strides=[2]), [3], auto_pad="SAME_UPPER")
    func = ops.schedule([x, y], HOST)
    library = tvm.build(func, target=HOST) if HAS_RELAY else tvm.compile(func, HOST)
    for length in 2, 41:
        x = normal(2, 3, length)
        want = windows.average_pool(windows.max_pool(x, [2], strides=[2]), [3], pads=[1, 1])
        library(fenced(x, True), got := fenced(np.zeros_like(want, np.float32), True))
        assert_close(got.numpy(), want)


@pytest.mark.parametrize(
    "op",
    [
        lambda x, *_: ops.avg_pool(x, [3, 3], pads=[1] * 4),
        lambda x, *_: ops.global_max_pool(x),
        ops.instance_norm,
        ops.scale_shift,
    ],
)
def test_the_loops_are_parallel_and_whole_vectors_are_read(op):
    x = symbolic(2)
    y = topi.nn.relu(op(x, *(given := vectors(x))))
    s = ops.te_schedule(y, "llvm")
    if HAS_RELAY:
        text = str(func := tvm.lower(s, [x, *given, y])["main"])
        assert "stride" not in text
        assert contains(func.body, tir.BufferLoad, lambda load: load.dtype.startswith("float32x"))
    else:
        func = s.mod["main"]
        assert contains(func, tir.For, lambda loop: loop.kind == tir.ForKind.VECTORIZED)
    assert contains(func.body, tir.For, lambda loop: loop.kind == tir.ForKind.PARALLEL)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: ops.te_schedule(x, "llvm"), "no output"),
        (lambda x: ops.te_schedule([], "llvm"), "no output"),
        (lambda x: ops.te_schedule(x.op, "llvm"), "takes a te.Tensor"),
        (lambda x: ops.te_schedule(ops.global_avg_pool(x), "abacus"), "abacus"),
        (lambda x: ops.schedule([ops.global_avg_pool(x)], "llvm"), "not among"),
        (lambda x: ops.instance_norm(x, *vectors(symbolic(1, None))), "must have the shape"),
        (lambda x: ops.max_pool(x, [2], strides=[te.var("s")]), "strides"),
    ],
)
def test_bad_input_of_symbolic_shape(call, cause):
    with pytest.raises(tvm_passes.Error, match=cause):
        call(symbolic(1, None))
