"""What the tuner chooses from timings like those of different cards. The figures are made up."""

import math
from dataclasses import replace

import pytest
from tune_cards import MadeUpCard, timed

from ggml_ssd.ops import registry
from ggml_ssd.spec.jobs import Card
from ggml_ssd.spec.trials import Rank, Trial
from ggml_ssd.tune import search
from ggml_ssd.tune.worker import Outcome

SIZES = (16, 32, 64, 128, 256, 512, 1024, 2048)
TRIAL = Trial("projection", ["narrow", "wide"], SIZES, Rank.COMMON, engines=("cublas", "mma", "int8"))
MARGIN = 0.05


def by_size(**speedups):
    return {engine: dict(zip(SIZES, each, strict=True)) for engine, each in speedups.items()}


# F16 has a quarter of the int8 rate, so it gains only while memory limits it.
GEFORCE = by_size(
    cublas=(0.3, 0.3, 0.4, 0.5, 0.6, 0.75, 0.85, 0.9),
    mma=(1.5, 1.4, 1.25, 0.95, 0.9, 0.9, 0.9, 0.9),
    int8=(0.8, 0.9, 1.0, 0.97, 1.3, 1.5, 1.6, 1.65),
)
# F16 has half, and with many tokens a pass through scratch costs little.
A100 = by_size(
    cublas=(0.3, 0.4, 0.6, 0.9, 1.3, 1.7, 2.1, 2.4),
    mma=(0.9, 1.3, 1.7, 1.9, 1.9, 1.9, 1.9, 1.9),
    int8=(0.8, 0.9, 1.1, 1.3, 1.4, 1.5, 1.5, 1.5),
)


@pytest.fixture
def tune(monkeypatch):
    def tune(card, trials=(TRIAL,), seconds=math.inf):
        monkeypatch.setattr(search, "time", card)
        return list(search.search_all(trials, card.measure, MARGIN, seconds))

    return tune


def chosen(finding, size):
    return next((run.engine for run in finding.runs if run.least <= size <= (run.most or math.inf)), "stock")


def fastest(card, size):
    speedups = {"stock": 1 + MARGIN} | {engine: card.speedup(engine, size) for engine in card.speedups}
    return max(speedups, key=speedups.get)


@pytest.mark.parametrize(
    ("speedups", "verdict"),
    [
        (GEFORCE, "16 to 64 on mma, from 256 on int8"),
        (A100, "32 to 724 on mma, from 725 on cublas"),
    ],
    ids=["geforce", "a100"],
)
def test_each_size_gets_its_fastest_engine_or_stock(tune, speedups, verdict):
    card = MadeUpCard(speedups)
    (found,) = tune(card)
    assert [chosen(found, size) for size in SIZES] == [fastest(card, size) for size in SIZES]
    assert found.verdict == verdict
    between = {size: chosen(found, size) for size in range(1, 4096)}
    assert all(card.speedup(engine, size) >= 1 + MARGIN for size, engine in between.items() if engine != "stock")


@pytest.mark.parametrize("speedups", [GEFORCE, A100], ids=["geforce", "a100"])
def test_a_noisy_card_gets_the_same_choices(tune, speedups):
    for seed in range(50):
        card = MadeUpCard(speedups, jitter=0.03, stalls=0.2, seed=seed)
        (found,) = tune(card)
        assert [chosen(found, size) for size in SIZES] == [fastest(card, size) for size in SIZES], seed


@pytest.mark.parametrize("seconds", [math.inf, 3.3], ids=["with long timings", "with no time for them"])
def test_noise_is_not_taken_for_a_gain(tune, seconds):
    level = {engine: {1: 0.97} for engine in TRIAL.engines}
    cards = [MadeUpCard(level, jitter=0.05, stalls=0.3, seed=seed) for seed in range(50)]
    assert {tune(card, seconds=seconds)[0].verdict for card in cards} == {"never"}


def test_a_gain_that_a_power_limit_takes_away_is_not_kept(tune):
    """In a short timing cuBLAS seems the fastest at every size, and faster than stock."""
    speedups = {"cublas": {16: 0.98, 256: 0.98, 512: 1.4}, "mma": {1: 0.5}, "int8": {16: 0.5, 256: 0.5, 512: 1.5}}
    assert tune(MadeUpCard(speedups, bursts={"cublas": 1.12}))[0].verdict == "from 512 on int8"


def test_long_timings_go_only_to_close_calls(tune):
    card = MadeUpCard(by_size(cublas=(0.5,) * 8, mma=(2, 2, 2, 2, 2, 2, 2, 0.5), int8=(1, 1, 1, 1, 1, 1, 1.9, 1.1)))
    tune(card)
    assert [(point.size, point.engines) for point in card.long_timings] == [
        *[(2048, ["int8"])] * 2,
        *[(1024, ["mma", "int8"])] * 2,
    ]


def test_a_small_gain_needs_a_long_timing(tune):
    speedups = {"cublas": {1024: 1.1, 2048: 1.3}, "mma": {1: 0.5}, "int8": {1: 0.5}}
    assert tune(MadeUpCard(speedups))[0].verdict == "from 16 on cublas"
    assert tune(MadeUpCard(speedups), seconds=3.3)[0].verdict == "from 2048 on cublas"


def test_the_first_engine_wins_a_tie(tune):
    assert tune(MadeUpCard({"cublas": {1: 2}, "mma": {1: 2.02}, "int8": {1: 1.99}}))[0].verdict == "from 16 on cublas"


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ((2, 1.5), (1.5, 2), "16 to 32 on a, from 33 on b"),
        ((2, 1.5), (0.5, 2), "16 to 63 on a, from 64 on b"),
        ((2, 0.5), (1.5, 2), "16 to 16 on a, from 17 on b"),
        ((2, 0.5), (0.5, 2), "16 to 16 on a, from 64 on b"),
    ],
)
def test_sizes_between_two_winners_go_to_one_that_gains_at_both_ends(tune, first, second, verdict):
    trial = replace(TRIAL, sizes=(16, 64), engines="ab")
    speedups = {"a": dict(zip(trial.sizes, first, strict=True)), "b": dict(zip(trial.sizes, second, strict=True))}
    assert tune(MadeUpCard(speedups), [trial])[0].verdict == verdict


@pytest.mark.parametrize(
    ("has_most", "speedups", "verdict"),
    [
        (False, (2, 2, 2, 2), "from 1"),
        (False, (1.04, 1.04, 1.04, 1.04), "never"),
        (False, (2, 0.9, 2, 2), "1 to 1, from 4"),
        (False, (1.5, 1.5, 1.5, 1), "1 to 4"),
        (False, (None, 2, 2, 2), "not measured"),
        (True, (2, 2, 2, 2), "1 to 8"),
        (True, (2, 0.9, 0.9, 2), "1 to 1, 8 to 8"),
    ],
)
@pytest.mark.parametrize("own", [0, 1])
def test_every_size_is_kept_that_gains_in_each_build(has_most, speedups, verdict, own):
    """The other build always gains."""

    def measure(point):
        speedup = speedups[trial.sizes.index(point.size)] if point.build == own else 3
        return timed(point, speedup) if speedup else Outcome(note="the card is full")

    trial = Trial("rule", ["narrow", "wide"], (1, 2, 4, 8), Rank.COMMON, has_most=has_most)
    assert next(search.search_all([trial], measure, MARGIN, math.inf)).verdict == verdict


def test_an_engine_that_declines_a_build_is_not_chosen():
    def measure(point):
        seconds = {"cublas": [2], "mma": [4]} | ({} if point.build else {"int8": [1]})
        return Outcome([3], {engine: seconds[engine] for engine in point.engines if engine in seconds})

    assert next(search.search_all([TRIAL], measure, MARGIN, math.inf)).verdict == "from 16 on cublas"


def test_a_result_that_goes_wrong_in_a_long_timing_counts():
    def measure(point):
        return Outcome(is_wrong=True) if point.is_long else timed(point, 1.1)

    assert [each.is_wrong for each in search.search_all([TRIAL, TRIAL], measure, MARGIN, math.inf)] == [True]


@pytest.mark.parametrize("point_seconds", [0.1, 0.2, 0.28])
def test_long_timings_leave_a_first_run_time_for_every_common_trial(tune, point_seconds):
    """Every size of every rule is a close call."""
    trials = sorted(registry.trials(Card("", 89)), key=lambda trial: trial.rank)
    trials = [replace(each, engines=TRIAL.engines) if any(each.engines) else each for each in trials]
    card = MadeUpCard({engine: {1: 1.06} for engine in ("", *TRIAL.engines)}, point_seconds=point_seconds)
    found = tune(card, trials, 50)
    n_common = sum(trial.rank.is_common for trial in trials)
    assert sum(each.runs is not None for each in found[:n_common]) == n_common
    assert card.long_timings
    assert card.now <= 50 + point_seconds
