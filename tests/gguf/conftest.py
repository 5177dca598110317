"""Small checkpoints, and stock llama.cpp to load what they convert to. No test here reaches the network."""

import functools
import itertools

import pytest
from gguf import GGUFReader
from small_checkpoints import build
from stock_llama import StockLlama

from ssd_gguf.convert import convert
from ssd_gguf.errors import ModelError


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
def converted(warned):
    """The same as `warned` for a checkpoint that should give no warning. It returns only the path."""

    def run(*arguments, **options):
        path, warnings = warned(*arguments, **options)
        assert warnings == ()
        return path

    return run


@pytest.fixture
def warned(tmp_path):
    """Converts a checkpoint to a new file, and returns its path and the warnings."""
    numbers = itertools.count()

    def run(checkpoint, file_type="f32", **options):
        path = tmp_path / f"{next(numbers)}.gguf"
        return path, convert(checkpoint.folder, path, file_type, **options).warnings

    return run


@pytest.fixture
def is_same(clean, converted):
    return lambda checkpoint, name: converted(checkpoint).read_bytes() == converted(clean(name)).read_bytes()


@pytest.fixture
def refusal(tmp_path):
    """The message with which a checkpoint is refused, though --force allows replacing an earlier result."""
    folder = tmp_path / "output"
    folder.mkdir()
    path = folder / "model.gguf"
    path.write_text("earlier")

    def run(checkpoint, file_type=None, **options):
        with pytest.raises(ModelError) as caught:
            convert(checkpoint.folder, path, file_type, force=True, **options)
        assert list(folder.iterdir()) == [path]
        assert path.read_text() == "earlier"
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return run


@pytest.fixture
def differing(refusal, tmp_path):
    """For a checkpoint that needs --inexact. Returns the refusal without it, and the file that it then gives."""

    def run(checkpoint, **options):
        message, path = refusal(checkpoint, "f32", **options), tmp_path / "inexact.gguf"
        assert "--inexact" in message
        summary = convert(checkpoint.folder, path, "f32", inexact=True, force=True, **options)
        assert tuple(GGUFReader(path).fields["ggml_ssd.differences"].contents()) == summary.differences
        assert any(difference in message for difference in summary.differences)
        assert str(tmp_path) not in "".join(summary.differences)
        return message, path

    return run


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """Hugging Face is offline, and has only what a test puts in this cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"
