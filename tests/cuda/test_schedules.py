"""The tests of the TE schedules for llvm, against the same references."""

# ruff: noqa: F401
from tests.cases import schedules
from tests.cases.schedules import test_statistics_and_gradients_at_any_size
from tests.relax.test_symbolic import test_one_build_for_any_batch_and_image


def test_among_computes_of_other_kinds():
    schedules.test_among_computes_of_other_kinds(is_fixed=False)


def test_global_pools_keep_nan_and_infinities():
    schedules.test_global_pools_at_any_size(2, "float32")
