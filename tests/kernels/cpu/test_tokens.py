"""Whole blocks of transformers and hybrids: the right values, from the right kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cases.random_tokens import random_model
from tests.cases.tokens import CASES
from tests.support import MACHINES, check, kernels, layers


@pytest.mark.parametrize(("number", "name"), [*enumerate(CASES)], ids=[*CASES])
def test_cases(number, name):
    case = CASES[name]()
    assert layers(check(case.model, machine=[*MACHINES][number % 2])) == case.kernels


@pytest.mark.parametrize(
    "name", ["vit_block", "convnext_block", "shifted_windows_with_a_mask_for_each"]
)
def test_only_the_output_is_copied(name):
    assert kernels(check(CASES[name]().model, machine="tiny-cache")).count("relayout") == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (np.float64, None)])
def test_other_dtypes(dtype, tolerance):
    case = CASES["vit_block"](dtype)
    assert layers(check(case.model, tolerance=tolerance)) == case.kernels


@settings(max_examples=settings().max_examples // 3)
@given(st.integers(0, 2**32), st.sampled_from([*MACHINES]))
def test_random_graphs_of_views_and_kernels(seed, machine):
    check(random_model(seed), machine=machine, tolerance=1e-4)
