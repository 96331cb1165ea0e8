"""Whole detectors, and sizes that depend on the data."""

import numpy as np
import pytest

import tvm_passes
from tests.cases import detectors
from tests.onnx.converters.test_open_sizes import (  # noqa: F401
    test_many_boxes_with_equal_scores_on_several_threads,
    test_top_k_of_what_a_filter_leaves,
)
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:operators with symbolic shapes")


@pytest.mark.parametrize("make", [detectors.yolo, detectors.filtered])
def test_scenes_from_empty_to_crowded(make):
    """The nodes' names, which TVM gives to its buffers, are no identifiers."""
    for i, node in enumerate((case := make()).model.graph.node):
        node.name = f"{i} */"
    model = tvm_passes.compile(case.model, "cuda")
    for inputs in case.inputs.values():
        for got, want in zip(model.run(inputs), case.expected(inputs), strict=True):
            assert_close(got, want)


def test_a_scalar_has_no_coordinates():
    g = detectors.Graph()
    (places,) = tvm_passes.compile(g.model(g.NonZero(g.input(name="x"))), "cuda").run(
        {"x": np.float32(2)}
    )
    assert places.shape == (0, 1)


def test_the_top_classes_of_more_pixels_than_a_grid_is_high():
    g, x = detectors.Graph(), np.random.default_rng(0).integers(9, size=(6, 70_000)).astype("f")
    model = g.model(g.top_k(g.input(*x.shape, name="x"), [2], axis=0)[1])
    (got,) = tvm_passes.compile(model, "cuda").run({"x": x})
    np.testing.assert_array_equal(got, np.argsort(-x, 0, stable=True)[:2])


def test_no_block_is_launched_for_an_empty_tensor():
    """An image fills whole blocks, so no thread tests whether it is past the end."""
    g = detectors.Graph()
    images = g.Compress(
        g.input(3, 4, 32, 32, name="x"), g.input(3, name="kept", dtype=bool), axis=0
    )
    model = tvm_passes.compile(g.model(g.Neg(images), g.GlobalMaxPool(images)), "cuda")
    x = np.random.default_rng(0).standard_normal((3, 4, 32, 32), np.float32)
    for kept in np.array([[0, 0, 0], [1, 0, 1]], bool):
        negated, largest = model.run({"x": x, "kept": kept})
        np.testing.assert_array_equal(negated, -x[kept], strict=True)
        np.testing.assert_array_equal(largest, x[kept].max((2, 3), keepdims=True), strict=True)
