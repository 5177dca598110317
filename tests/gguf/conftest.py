"""Small checkpoints, and stock llama.cpp to load what they convert to. No test here reaches the network."""

import functools
import itertools

import pytest
from small_checkpoints import build
from stock_llama import StockLlama

from ssd_gguf.convert import convert


@pytest.fixture(scope="session")
def stock(host, tmp_path_factory):
    return StockLlama(host, tmp_path_factory.mktemp("stock"))


@pytest.fixture(scope="session")
def older_stock(conda_host, tmp_path_factory):
    return StockLlama(conda_host, tmp_path_factory.mktemp("older-stock"))


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """The checkpoint of a name, which tests share and must not change."""
    return functools.cache(lambda name: build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def editable(clean, tmp_path):
    """A test's own copy of the checkpoint of a name."""
    return lambda name: clean(name).copy(tmp_path / f"my {name} é")


@pytest.fixture
def converted(tmp_path):
    """Converts a checkpoint to a new file, and returns its path. It expects no warning."""
    numbers = itertools.count()

    def run(checkpoint, file_type="f32", **options):
        path = tmp_path / f"{next(numbers)}.gguf"
        assert convert(checkpoint.folder, path, file_type, **options).warnings == ()
        return path

    return run


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """Hugging Face is offline, and has only what a test puts in this cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"
