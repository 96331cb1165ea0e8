import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support", "tests.cases")
# A test must build what it checks. Those of the cache name a folder of their own.
os.environ["TVM_PASSES_CACHE"] = ""

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=400)
settings.load_profile("quick")


@pytest.fixture(params=["avx512", "avx2", "tiny-cache"])
def machine(request):
    """A key of `tests.support.MACHINES`."""
    return request.param
