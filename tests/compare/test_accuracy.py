import math

import numpy as np
import pytest

from tvm_passes.compare.accuracy import compare, relative_error

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([1, -4], [2, -4], 0.25),
        ([NAN, INF, 1], [NAN, INF, 2], 0.5),
        ([NAN, 1], [0, 1], INF),
        ([0, 1], [INF, 1], INF),
        ([0.5], [0], 0.5),
        ([], [], 0),
        ([1], [1, 1], INF),
    ],
)
def test_relative_error(got, want, error):
    assert relative_error(np.float32(got), np.float32(want)) == error


@pytest.mark.parametrize(
    ("ours", "reference", "unoptimised", "verdict"),
    [
        (1.00005, 1, 1, "matches"),
        (1.0002, 1, 1, "differs"),
        (1.1, 1, 1.00005, "differs"),
        (1.0002, 1, 1.00005, "cannot tell"),
        (1, 1, 1.01, "cannot tell"),
        (NAN, NAN, NAN, "cannot tell"),
    ],
)
def test_verdicts(ours, reference, unoptimised, verdict):
    (comparison,) = compare(["y"], *([np.float32([v])] for v in (ours, reference, unoptimised)))
    assert comparison.verdict == verdict


def test_integers_must_be_equal():
    big = [np.int64([2**60])]
    assert compare(["y"], [big[0] + 1], big, big)[0].verdict == "differs"
