from tests.cases.schedules import *  # noqa: F403
