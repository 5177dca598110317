"""A test that asks for `child` must be parametrized by `setting`: see projection_harness.param."""

import pytest

pytest.register_assert_rewrite("projection_harness")
from projection_harness import ProjectionChild  # noqa: E402


@pytest.fixture
def child(host, setting):
    return ProjectionChild(host, setting)
