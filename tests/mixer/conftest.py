"""A test that asks for `variant` or `child` runs on each variant that has a mixer."""

import pytest
from host_process import CPU

pytest.register_assert_rewrite("mixer_harness")
from mixer_harness import GPU_VARIANTS, MixerChild  # noqa: E402


@pytest.fixture(params=[variant.param() for variant in (CPU, *GPU_VARIANTS)])
def variant(request):
    return request.param


@pytest.fixture
def child(host, variant):
    return MixerChild(host, variant)
