"""The rules that the start line and `doctor` name for a card, against what the rules then do."""

import pytest
from test_explain import hollow, unread  # noqa: F401

from ggml_ssd.explain import CARDS, explain
from ggml_ssd.hosts.probe import probe
from ggml_ssd.spec.jobs import Card
from ggml_ssd.tune import record
from ggml_ssd.tune.cards import HostCard

# Between them they have work for every rule but the sampler, as llama-bench does not sample.
WORK = {
    "super-small": ("-p", "2048,4", "-ub", 2048, "-n", 1, "-d", 8192),
    "qwen3-next-small": ("-p", 512, "-n", 1),
    "minimax-m3-small": ("-p", 2048, "-ub", 2048, "-n", 0, "-d", 4096),
}


@pytest.fixture
def named(host, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def named(card):
        monkeypatch.setenv("GGML_SSD_EXPLAIN", str(CARDS[card]))
        return probe(host)

    return named


@pytest.mark.parametrize(
    ("card", "is_forced"), [("t4", True), ("rtx-4090", True), ("rtx-4090", False), ("h200", False)]
)
def test_it_names_just_the_rules_that_take_work(host, named, hollow, unread, monkeypatch, card, is_forced):  # noqa: F811
    monkeypatch.setenv("GGML_SSD_RULES", "on" if is_forced else "auto")
    (said,) = named(card)["host"]["cards"]
    monkeypatch.setenv("LD_PRELOAD", str(unread))
    runs = [explain(host, hollow(preset), CARDS[card], flags)["taken"] for preset, flags in WORK.items()]
    assert set(said["rules"]) == {"sampler"} | {rule for taken in runs for rule, count in taken.items() if count}
    assert bool(said["untuned"]) == (not is_forced and card != "h200")


def test_a_record_adds_and_removes_rules(named):
    before = named("rtx-4090")
    file = HostCard(Card(CARDS["rtx-4090"].name, 89), "", before["version"], before["host"]["version"]).record_file
    file.parent.mkdir(parents=True)
    file.write_text(f"{record.HEADER}\nprojection:q4_K 128\nexperts:q4_K 0\nindexer wrong\nshort_mixer 0\n")
    (old,), (new,) = before["host"]["cards"], named("rtx-4090")["host"]["cards"]
    assert new["rules"] == ["mixer", "scan", "projection", "sampler"]
    assert set(old["untuned"]) - set(new["untuned"]) == {"projection", "experts"}
