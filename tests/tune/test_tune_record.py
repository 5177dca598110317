"""Where a tuning record lies, and what an update does to it."""

import os
import re
from pathlib import Path

import pytest

from ggml_ssd.errors import UserError
from ggml_ssd.tune import record, store
from ggml_ssd.tune.findings import Finding
from ggml_ssd.weight_types import F32, WEIGHT_TYPES

SOURCES = Path(__file__).parents[2] / "ggml" / "src"
STORED = Path(__file__).parents[1] / "explain" / "records" / "version-2.txt"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "card.txt").write_bytes(STORED.read_bytes())
    return tmp_path / "card.txt"


def test_an_update_keeps_what_an_earlier_version_found(path):
    record.update(path, [Finding("router", "", 1, 8)])
    assert path.read_text().splitlines()[2:] == [*STORED.read_text().splitlines()[2:], "router 1 8"]


def test_a_write_that_fails_keeps_the_old_file(path, monkeypatch):
    def fill_the_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(UserError, match="No space left"):
        record.update(path, [Finding("router", "", 1, 8)])
    assert not list(path.parent.glob("*.partial"))
    assert path.read_bytes() == STORED.read_bytes()


def test_the_default_folder(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", "/home/user")
    assert store.file_of("NVIDIA H100") == Path("/home/user/.cache/ggml-ssd/tune/NVIDIA-H100.txt")


def test_the_backend_has_the_same_types_and_header():
    formats = re.findall(r'WeightType::\w+, "(\w+)", (\d+),', (SOURCES / "weights/types.h").read_text())
    assert sorted(formats) == sorted((kind.name, str(kind.block_length)) for kind in (F32, *WEIGHT_TYPES))
    assert f'"{record.HEADER}"' in (SOURCES / "runtime/tuning.cpp").read_text()
