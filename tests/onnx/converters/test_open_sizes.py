"""NonMaxSuppression, TopK and NonZero, and the sizes that depend on the data after them."""

import numpy as np
import pytest

import tvm_passes
from tests.cases.detectors import NO_LIMIT, Graph
from tests.reference.suppression import suppression
from tests.support import TARGET

RNG = np.random.default_rng(0)


def test_many_boxes_with_equal_scores_on_several_threads():
    """A class keeps more boxes than are compared at a time, and some boxes are empty."""
    g = Graph()
    given = g.input(2, 700, 4, name="boxes"), g.input(2, 12, 700, name="scores")
    rows = g.NonMaxSuppression(*given, g.input(name="most", dtype=np.int64), [0.25], [15.0])
    model = tvm_passes.compile(g.model(rows), TARGET, threads=2)
    boxes, scores = (RNG.integers(20, size=s).astype("f") for s in ((2, 700, 4), (2, 12, 700)))
    scores[0, 0, ::3] = np.nan
    for most in 0, 17, NO_LIMIT:
        (got,) = model.run({"boxes": boxes, "scores": scores, "most": most})
        np.testing.assert_array_equal(got, suppression(boxes, scores, most, 0.25, 15), strict=True)


@pytest.mark.parametrize("k", [1, 300, 9000])
def test_the_top_of_long_rows_that_are_sorted_reversed_and_tied(k):
    g, x = Graph(), RNG.integers(500, size=(9000, 3)).astype("f")
    x[:, 0], x[:, 1] = np.sort(x[:, 0]), np.sort(x[:, 1])[::-1]
    model = g.model(g.top_k(g.input(*x.shape, name="x"), [k], axis=0)[1])
    (got,) = tvm_passes.compile(model, threads=2).run({"x": x})
    np.testing.assert_array_equal(got, np.argsort(-x, 0, stable=True)[:k])


def test_top_k_of_what_a_filter_leaves():
    g = Graph()
    x = g.input(6, name="x")
    left = g.Compress(x, g.Greater(x, 0.0))
    outputs = g.top_k(left, [2])[0], g.top_k(left, g.Min([3], g.Shape(left)))[1], g.NonZero(x)
    model = tvm_passes.compile(g.model(*outputs), TARGET)
    got = model.run({"x": np.float32([1, 0, 5, -2, 7, 3])})
    assert [y.tolist() for y in got] == [[7, 5], [2, 1, 3], [[0, 2, 3, 4, 5]]]
    with pytest.raises(tvm_passes.Error, match="needs a k from 0 to the size of its axis"):
        model.run({"x": np.float32([1, 0, 0, 0, 0, 0])})


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda g, y: g.Reshape(y, [2, 2]), "changes the number of elements"),
        (lambda g, y: g.Reshape(y, [-1, 2]), "changes the number of elements"),
        (lambda g, y: g.Expand(y, [4]), "do not broadcast"),
        (lambda g, y: g.ConstantOfShape(g.Sub([4], g.Shape(y))), "has a size under 0"),
    ],
)
def test_a_shape_that_is_known_beforehand_is_still_checked(build, problem):
    g = Graph()
    y = g.Compress(g.input(5, name="x"), g.input(5, name="mask", dtype=bool))
    model, x = tvm_passes.compile(g.model(build(g, y))), np.zeros(5, "f")
    model.run({"x": x, "mask": np.arange(5) < 4})
    with pytest.raises(tvm_passes.Error, match=problem):
        model.run({"x": x, "mask": np.arange(5) < 5})


def test_a_fixed_part_joined_to_an_open_one_and_read_by_several_kernels():
    g, x = Graph(), np.float32([[1, 2], [-4, -3], [6, 5]])
    given = g.input(3, 2, name="x")
    y = g.Concat(
        given, g.Compress(given, g.Greater(g.Gather(given, 0, axis=1), 0.0), axis=0), axis=0
    )
    y = g.Tile(g.Add(y, g.Cast(g.ArgMax(y, axis=1), to=1)), [2, 1])
    (got,) = tvm_passes.compile(g.model(y)).run({"x": x})
    assert got.tolist() == [[2, 3], [-3, -2], [6, 5], [2, 3], [6, 5]] * 2
