"""The computes are the same on both versions, so these are the tests of what TVM does with them."""

# ruff: noqa: F401
import numpy as np
import pytest
from tvm import topi

from tests.cases import schedules
from tests.cases.ops import normal
from tests.cases.schedules import (
    test_among_computes_of_other_kinds,
    test_schedule_takes_sizes_that_are_expressions,
    test_statistics_and_gradients_at_any_size,
    test_the_loops_are_parallel_and_whole_vectors_are_read,
)
from tvm_passes import ops


@pytest.mark.parametrize("name", ["windows-of-padding", "too-wide-for-a-tile"])
def test_pools_at_any_size(name):
    schedules.test_pools_at_any_size(name)


def test_a_size_that_is_broadcast_at_run_time():
    x, other = schedules.symbolic(1), schedules.symbolic(1)
    y = ops.scale_shift(x, *(given := schedules.vectors(x)))
    check = schedules.built([x, *given, other], [topi.add(y, other)])
    x, other, ones = normal(2, 3, 20), normal(1, 3, 1, seed=1), np.ones(3, np.float32)
    check([x, ones, ones, other], [x.astype(float) + 1 + other])
