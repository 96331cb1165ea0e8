import pytest

from .programs import verdict
from .steps import STEPS


@pytest.mark.parametrize("seed", range(0, len(STEPS), 4))
def test_a_random_program_is_right(seed):
    """A refusal would be no fault, but these are known to compile."""
    assert verdict(seed) == "right"
