"""Where a tuning record lies, and what an update does to it."""

import os
import re
import threading
import time
from pathlib import Path

import pytest

from ggml_ssd.errors import UserError
from ggml_ssd.hosts import cache
from ggml_ssd.tune import record
from ggml_ssd.tune.findings import Finding, Run
from ggml_ssd.weight_types import F32, WEIGHT_TYPES

SOURCES = Path(__file__).parents[2] / "ggml" / "src"
STORED = Path(__file__).parents[1] / "explain" / "records" / "version-2.txt"
ROUTER = Finding("router", "", [Run(1, 8)])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "card.txt").write_bytes(STORED.read_bytes())
    return tmp_path / "card.txt"


def test_an_update_keeps_what_an_earlier_version_found(path):
    record.update(path, [ROUTER])
    header, _, *lines = path.read_text().splitlines()
    assert (header, lines) == ("ggml-ssd-tune 3", [*STORED.read_text().splitlines()[2:], "router 1 8"])


def test_a_line_has_every_run_and_its_engine(path):
    runs = [Run(3, 24, "mma"), Run(96, None, "wgmma")]
    record.update(path, [Finding("experts", "q4_K", runs), Finding("router", "", [])])
    assert path.read_text().splitlines()[-2:] == ["experts:q4_K 3 24 mma, 96 wgmma", "router 0"]


def test_updates_at_the_same_time_keep_each_others_findings(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: time.sleep(0.05))
    findings = [Finding("projection", kind.name, [Run(32)]) for kind in WEIGHT_TYPES[:4]]
    threads = [threading.Thread(target=record.update, args=(path, [each])) for each in findings]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert {f"{each.key} 32" for each in findings} | {"scan 65"} <= set(path.read_text().splitlines())


def test_a_rule_that_another_process_found_wrong_meanwhile_stays_so(path):
    retried = {"indexer"}
    record.update(path, [Finding("scan", "", is_wrong=True)], retried)
    record.update(path, [Finding("scan", "", [Run(65)]), Finding("indexer", "", [Run(128)])], retried)
    assert {"scan wrong", "indexer 128", "passed indexer"} <= set(path.read_text().splitlines())
    record.update(path, [Finding("indexer", "", is_wrong=True)])
    assert "passed" not in path.read_text()


def test_a_record_keeps_what_its_owner_did_to_it(path):
    path.write_text(f"{path.read_text()}# mine\n", encoding="utf-8-sig", newline="\r\n")
    path.chmod(0o600)
    (link := path.with_name("link.txt")).symlink_to(path)
    record.update(link, [ROUTER])
    assert path.read_text().splitlines()[2:] == [*STORED.read_text().splitlines()[2:], "# mine", "router 1 8"]
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (STORED.read_text().encode("utf-16"), "UTF-8"),
        (STORED.read_text().encode("utf-16-le"), "UTF-8"),
        (b"ggml-ssd-tune 4\nscan 1\n", "does not start with"),
        (b"my notes", "does not start with"),
    ],
    ids=["utf-16", "no-mark", "later-version", "notes"],
)
def test_any_other_file_is_left_as_it_is(path, contents, cause):
    path.write_bytes(contents)
    with pytest.raises(UserError, match=cause):
        record.update(path, [ROUTER])
    assert path.read_bytes() == contents


def test_a_write_that_fails_keeps_the_old_file(path, monkeypatch):
    def fill_the_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(UserError, match="No space left"):
        record.update(path, [ROUTER])
    assert not list(path.parent.glob("*.partial"))
    assert path.read_bytes() == STORED.read_bytes()


def test_the_default_folder(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", "/home/user")
    assert cache.tuning_dir() == Path("/home/user/.cache/ggml-ssd/tune")


def test_the_backend_has_the_same_types():
    formats = re.findall(r'WeightType::\w+, "(\w+)", (\d+),', (SOURCES / "weights/types.h").read_text())
    assert sorted(formats) == sorted((kind.name, str(kind.block_length)) for kind in (F32, *WEIGHT_TYPES))
