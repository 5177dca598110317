"""A test that asks for `variant` or `child` runs on each variant that has a mixer."""

import functools

import pytest
from host_process import CPU
from small_models import SPECS, write_small_model

pytest.register_assert_rewrite("mixer_harness")
from mixer_harness import GPU_VARIANTS, MixerChild  # noqa: E402


@pytest.fixture(params=[variant.param() for variant in (CPU, *GPU_VARIANTS)])
def variant(request):
    return request.param


@pytest.fixture
def child(host, variant):
    return MixerChild(host, variant)


@pytest.fixture(scope="session")
def model_named(tmp_path_factory):
    return functools.cache(lambda name: write_small_model(SPECS[name], tmp_path_factory.mktemp(name) / "model.gguf"))


@pytest.fixture(params=SPECS)
def model(request, model_named):
    return model_named(request.param)
