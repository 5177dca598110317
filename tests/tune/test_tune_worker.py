"""Trials in a real host: on the CPU, on the emulated GPU, and for a card that is only described."""

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tune_graphs as graphs
from emulated import emulated_library_path
from host_process import CPU, Child

from ggml_ssd import cli
from ggml_ssd.explain import CARDS
from ggml_ssd.hosts import cache
from ggml_ssd.ops import registry
from ggml_ssd.spec.jobs import Card
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.trials import Rank, Trial
from ggml_ssd.tune import search
from ggml_ssd.tune.examiner import Examiner
from ggml_ssd.tune.worker import Point, worst_nmse

CASES = ("", "q4_K", "32/2", "64/q8_0")
TRIALS = {trial.rule: trial for trial in registry.trials(Card("", 90)) if trial.case in CASES}
SMALLEST = {trial.rule: trial for trial in registry.trials(Card("", 90)) if trial.case == "iq1_s"}
SKINNY = Trial(
    "skinny", [graphs.SmallProduct], (1, 2), Rank.COMMON_FEW_TOKENS, "q8_0", {"GGML_SSD_SKINNY": "on"}, has_most=True
)


@pytest.fixture(scope="module")
def child(host):
    return Child(host, CPU)


@pytest.fixture
def examiner(host, monkeypatch):
    def examiner(trials, **variables):
        for name, value in {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1, **variables}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        return Examiner(Place("cpu", host), trials)

    return examiner


@pytest.fixture
def examine(examiner):
    def examine(*trials, **variables):
        with examiner(trials, **variables) as each:
            return list(search.search_all(trials, each.measure, 0.1, math.inf))

    return examine


@pytest.mark.parametrize("rule", TRIALS)
def test_each_rule_takes_its_trial(host, rule):
    settings = {}
    for trial in TRIALS.values():
        settings |= trial.settings if trial.rank.has_few_tokens == TRIALS[rule].rank.has_few_tokens else {}
    child = Child(
        host, CPU, GGML_SSD_EXPLAIN=str(CARDS["h100" if rule == "prefill_attention" else "rtx-3090"]), **settings
    )
    counts = child(graphs.counts_of, rule, TRIALS[rule].builds[0](TRIALS[rule].sizes[0]))
    assert (bool(counts.paths), counts.declined) == (True, {})


@pytest.mark.parametrize("fault", ["", "kernel"])
def test_a_planted_wrong_kernel_is_caught(examine, faulty_library, fault):
    """The shell's own settings count for nothing."""
    whole = [TRIALS["scan"], TRIALS["mixer"]]
    trials = [replace(each, builds=[partial(graphs.OneCopy, each.builds[0])], sizes=(65,)) for each in whole]
    found = examine(*trials, GGML_SSD_LIBRARY=faulty_library, GGML_SSD_FAULT=fault, GGML_SSD_SCAN="off")
    assert [(each.is_wrong, each.runs is None, "NMSE" in each.note) for each in found] == [(bool(fault),) * 3] * 2


@pytest.mark.parametrize("fault", ["", "launch"])
def test_a_failed_launch_counts_as_wrong(examine, fault):
    (found,) = examine(SKINNY, GGML_SSD_LIBRARY=emulated_library_path(), GGML_SSD_FAULT=fault)
    assert (found.is_wrong, set(found.speedups)) == ((True, set()) if fault else (False, {1, 2}))


@pytest.mark.parametrize(
    ("rule", "build", "engines"),
    [("projection", graphs.SmallProduct, ["wgmma", "cublas"]), ("experts", graphs.SmallExperts, ["wgmma", "mma"])],
)
def test_engines_take_turns_in_one_process(examiner, rule, build, engines):
    """An engine has timings only if the counters show its path."""
    trial = replace(TRIALS[rule], builds=[build])
    with examiner([trial], GGML_SSD_LIBRARY=emulated_library_path()) as each:
        short = each.measure(Point(trial, 0, 9, [*engines, "absent"]))
        long = each.measure(Point(trial, 0, 9, engines[1:], is_long=True))
    assert (list(short.ours), list(long.ours)) == (engines, engines[1:]), (short.note, long.note)
    assert min(*long.stock, *long.ours[engines[1]]) > 0


@pytest.mark.parametrize("rule", TRIALS)
def test_the_smallest_inputs_of_a_rule_are_twice_a_5090s_cache(child, rule):
    trial = SMALLEST.get(rule, TRIALS[rule])
    assert child(graphs.rotated_bytes, trial.builds[0](trial.sizes[0])) >= 2 * (96 << 20)


def test_a_crash_in_stock_or_a_refusal_blames_no_rule(examine):
    crashed, refused = examine(replace(SKINNY, builds=[graphs.Crash]), SKINNY)
    assert (crashed.verdict, "exit status 3" in crashed.note) == ("not measured", True)
    assert (refused.verdict, "the backend declined" in refused.note) == ("not measured", True)


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_one_wrong_tile_shows_among_many(value):
    wanted = np.random.default_rng(0).standard_normal(1 << 22, np.float32)
    actual = wanted * np.float32(1.01)
    assert worst_nmse(actual, wanted) < 2e-4
    actual[5000:5128] = value
    assert not worst_nmse(actual, wanted) <= SKINNY.tolerance


@pytest.mark.gpu
def test_the_command_on_this_card(host, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cli.main(["tune", "--host", str(host.bin_dir), "--rules", "scan", "short_mixer"]) == 0
    (path,) = cache.tuning_dir().glob("*.txt")
    assert [line.split()[0] for line in path.read_text().splitlines()[2:]] == ["short_mixer", "scan"]
