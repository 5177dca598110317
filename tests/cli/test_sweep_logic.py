"""A sweep's plan, its judgement of noise and its advice, with no process run."""

import random

import pytest

from ggml_ssd.errors import UserError
from ggml_ssd.sweep.advice import advise
from ggml_ssd.sweep.plan import Plan
from ggml_ssd.sweep.results import Row, Series, Sweep
from ggml_ssd.sweep.speed import Gain, Speed


def test_flags_replace_the_defaults_and_others_pass_through():
    plan = Plan.from_flags(["--n_prompt", "512", "-ngl", "20", "-fa", "0", "--no-warmup", "-r", "5"])
    assert plan.ubatches == (32, 64, 128, 256, 512)
    flags = plan.flags(n_prompt=plan.n_prompt, n_gen=0, ubatches=[64])
    assert " ".join(flags) == "-fa 0 -p 512 -n 0 -b 8192 -ub 64 -r 5 -ngl 20 --no-warmup"


@pytest.mark.parametrize(
    ("flags", "ubatches"),
    [
        ("-ub 512,64,64", (64, 512)),
        ("-ub 128-1024*2 -ub 48", (48, 128, 256, 512, 1024)),
        ("--ubatch-size 100-350+100", (100, 200, 300)),
        ("-ub 63-65", (63, 64, 65)),
        ("-b 100", (32, 64)),
        ("-p 20", (20,)),
    ],
)
def test_ubatches(flags, ubatches):
    assert Plan.from_flags(flags.split()).ubatches == ubatches


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-ub 0", "positive sizes"),
        ("-ub 64,,128", "positive sizes"),
        ("-ub 512-64", "positive sizes"),
        ("-ub 64-512*1", "positive sizes"),
        ("-ub 16384", "never filled"),
        ("-ub", "needs a value"),
        ("-p 512,1024", "one whole number"),
        ("-p 512 -p 1024", "one whole number"),
        ("-r 0", "1 or more"),
        ("-m other.gguf", "before the --"),
        ("-o csv", "--format"),
        ("--hf-token secret", "cannot pass through"),
    ],
)
def test_bad_flags(flags, cause):
    with pytest.raises(UserError, match=cause):
        Plan.from_flags(flags.split())


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        ([99, 100, 101], [109, 110, 111], "+10.0%"),
        ([99, 100, 101], [89, 90, 91], "-10.0%"),
        ([90, 100, 110], [100, 110, 120], "+10.0% (noise)"),
        ([99, 100, 101], [101.2, 102.2, 103.2], "+2.2% (noise)"),  # the interval is 2.776 * sqrt(2 / 3) = 2.27
        ([99, 100, 101], [101.3, 102.3, 103.3], "+2.3%"),
        ([100, 100], [100.9, 100.9], "+0.9% (noise)"),
        ([100], [200], "+100.0% (noise)"),
    ],
)
def test_gain(before, after, text):
    assert str(Gain.between(Speed.of(before), Speed.of(after))) == text


@pytest.mark.parametrize("n_sample", [2, 3, 12])
def test_equal_speeds_seldom_show_a_gain(n_sample):
    rng = random.Random(0)
    speeds = [Speed.of([rng.gauss(100, 10) for _ in range(n_sample)]) for _ in range(2000)]
    gains = list(map(Gain.between, speeds[::2], speeds[1::2]))
    assert sum(not gain.is_noise for gain in gains) < 0.065 * len(gains)


def _advice(speeds):
    """`speeds` maps each ubatch to stock's, ours, and perhaps ours with the threshold lowered."""
    rows = [
        Row(ubatch, *(Series([mean - 1, mean, mean + 1], paths=["fused"]) for mean in means))
        for ubatch, means in speeds.items()
    ]
    return advise(Sweep(Plan.from_flags([]), {"min_tokens": 64}, "", rows))


def test_the_smallest_of_the_fastest_ubatches_is_recommended():
    advice = _advice({128: (900, 950), 256: (1000, 1195), 512: (1100, 1200), 1024: (800, 1100)})
    assert advice.ubatch == 256
    assert advice.text == ["Use -ub 256: 1195 tokens/s, +8.6% on stock's best, at -ub 512."]


@pytest.mark.parametrize(
    ("at_32", "at_64", "threshold"), [(1100, 1100, 31), (900, 1100, 63), (1100, 900, None), (1005, 1005, None)]
)
def test_threshold_is_lowered_only_as_far_as_it_pays(at_32, at_64, threshold):
    assert _advice({32: (1000, 1000, at_32), 64: (1000, 1000, at_64)}).min_tokens == threshold


def test_advice_tells_when_nothing_was_taken():
    row = Row(128, Series([100, 101]), Series([100, 101], declined=["one A per channel"]))
    advice = advise(Sweep(Plan.from_flags([]), {"min_tokens": 64}, "", [row]))
    assert advice.text[-1] == "The backend took no scan: one A per channel."
