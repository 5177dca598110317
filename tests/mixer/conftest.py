"""The variants that have a mixer. A test that asks for `variant` or `child` runs on each."""

import pytest
from host_process import CPU, Variant
from mixer_harness import MixerChild

VARIANTS = [CPU, Variant("auto"), Variant("fused-mma"), Variant("auto", "strict")]


@pytest.fixture(params=[variant.param() for variant in VARIANTS])
def variant(request):
    return request.param


@pytest.fixture
def child(host, variant):
    return MixerChild(host, variant)
