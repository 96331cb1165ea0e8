"""A view must name the elements that numpy's own reshapes, transposes and slices give."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tvm_passes.kernels.specs import Array, View

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6, 8]), min_size=2, max_size=4).map(tuple)


def positions(view):
    return np.broadcast_to(view.at(np.indices(view.shape)), view.shape)


def step(rng, x):
    """A view of `x`, and numpy's result."""
    axis = int(rng.integers(x.ndim))
    n, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    match rng.integers(5):
        case 0:
            order = rng.permutation(x.ndim).tolist()
            return View.transposing(x.shape, order), x.transpose(order)
        case 1:
            start, stride = int(rng.integers(n)), int(rng.integers(1, 3))
            kept = range(start, int(rng.integers(start, n)) + 1, stride)
            return View.slicing(x.shape, {axis: kept}), x.take(kept, axis)
        case 2:
            shape = (*before, 3 if n == 1 else n, *after)
            return View.broadcasting(x.shape, shape), np.broadcast_to(x, shape)
        case 3:
            part = int(rng.choice([d for d in range(1, n + 1) if n % d == 0]))
            shape = (*before, part, n // part, *after)
        case _:
            shape = (*before, math.prod(x.shape[axis : axis + 2]), *after[1:])
    return View.of(shape), x.reshape(shape)


def chain(shape, seed):
    """Each view of the base on the way, for as long as they compose, with its elements."""
    rng, x = np.random.default_rng(seed), np.arange(math.prod(shape)).reshape(shape)
    view = View.of(shape)
    for _ in range(6):
        other, x = step(rng, x)
        if not (view := view.then(other)):
            return
        yield view, x


@settings(max_examples=10 * settings().max_examples)
@given(shapes, st.integers(0, 2**32))
def test_views_compose_and_invert(shape, seed):
    views = list(chain(shape, seed))
    assert views
    for view, x in views:
        np.testing.assert_array_equal(positions(view), x)
        if back := view.inverse(shape):
            np.testing.assert_array_equal(x.ravel()[positions(back)].ravel(), range(x.size))


@settings(max_examples=10 * settings().max_examples)
@given(shapes, st.integers(0, 2**32), st.sampled_from([2, 4]))
def test_a_view_of_a_blocked_array_finds_its_elements_and_whole_vectors(shape, seed, block):
    base = Array(shape, "int64", block)
    memory = base.pack(np.arange(math.prod(shape)).reshape(shape)).ravel()
    for view, x in chain(shape, seed):
        if not (array := base.seen_as(view)):
            continue
        offsets = np.broadcast_to(array.placement.at(np.indices(x.shape)), x.shape)
        np.testing.assert_array_equal(memory[offsets], x)
        for axis, size in enumerate(x.shape):
            lanes = array.placement.lanes(axis, block)
            inside = np.flatnonzero(np.arange(1, size) % lanes)
            assert (np.diff(offsets, axis=axis).take(inside, axis) == 1).all()


def test_a_reshape_that_cuts_a_transpose_unevenly_is_declined():
    assert View.transposing((2, 3), (1, 0)).then(View.of((2, 3))) is None
