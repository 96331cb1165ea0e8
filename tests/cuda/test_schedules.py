"""Some tests of the TE schedules for llvm, against the same references."""

from tests.cases import schedules


def test_among_computes_of_other_kinds():
    schedules.test_among_computes_of_other_kinds(is_fixed=False)


def test_global_pools_keep_nan_and_infinities():
    schedules.test_global_pools_at_any_size(2, "float32")
