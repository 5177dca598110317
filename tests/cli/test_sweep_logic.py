"""A sweep's plan, its judgement of noise and its advice, with no process run."""

import random

import pytest

from ggml_ssd.errors import UserError
from ggml_ssd.sweep import batched_bench
from ggml_ssd.sweep.advice import advise
from ggml_ssd.sweep.plan import Case, Plan
from ggml_ssd.sweep.results import Row, Series, Sweep
from ggml_ssd.sweep.speed import Gain, Speed


def test_flags_replace_the_defaults_and_others_pass_through():
    plan = Plan.from_flags(["--n_prompt", "512", "-ngl", "20", "-fa", "0", "--no-warmup", "-r", "5"])
    assert plan.ubatches == (32, 64, 128, 256, 512)
    flags = plan.flags(Case(0, 0, 512, 64))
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
        ("-n 16,32", "one whole number"),
        ("-b 512 -b 1024", "one whole number"),
        ("-p 0,512", "-p takes up to 256 positive sizes"),
        ("-p 64,128 -ub 256", "never filled with -p 128"),
        ("-d -1", "-d takes up to 256 whole numbers"),
        ("-d 0,", "-d takes"),
        ("-d 0-4096*2", "-d takes"),
        ("-d 2147483648", "-d takes"),
        pytest.param("-d " + "9" * 5000, "-d takes", id="endless digits"),
        ("--n_cpu_moe all", "-ncmoe takes"),
        ("-ncmoe", "needs a value"),
        ("-d 0-255 -ncmoe 0-255", "655360 tests"),
        ("-r 0", "1 or more"),
        ("-npl 4,0", "-npl takes up to"),
        ("-npl 257", "at most 256"),
        ("-npl 4 -n 0", "-n 0 leaves out"),
        ("-m other.gguf", "before the --"),
        ("-o csv", "--format"),
        ("--hf-token secret", "cannot pass through"),
    ],
)
def test_bad_flags(flags, cause):
    with pytest.raises(UserError, match=cause):
        Plan.from_flags(flags.split())


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("-ngl 20 --cache_type_k q8_0 --no-warmup --delay 1", "--n-gpu-layers 20 --cache-type-k q8_0"),
        ("-ts 3/1 -ot a/b=CPU;c=CPU -dev auto", "--tensor-split 3,1 --override-tensor a/b=CPU,c=CPU"),
        ("-nkvo 1 -nopo 0 --repack 0 -mmp 1", "--no-kv-offload --no-repack"),
    ],
)
def test_parallel_sequences_run_under_the_same_flags(given, passed):
    flags = batched_bench.flags(Plan.from_flags(["-r", "2", *given.split()]), Case(0, 72, n_seq=5))
    assert " ".join(flags) == f"-fa 1 -c 1000 -b 8192 -ub 512 -npp 72 -ntg 128 -npl 5,5,5 {passed}"


def test_a_flag_is_never_dropped_from_parallel_sequences():
    with pytest.raises(UserError, match="nothing for llama-bench's -embd"):
        batched_bench.flags(Plan.from_flags(["-embd", "1"]), Case(0, 0, n_seq=4))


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


def _advice_on(samples):
    rows = [Row(ubatch, Series(each), Series(each, paths=["fused"])) for ubatch, each in samples.items()]
    return advise(Sweep(Plan.from_flags([]), {"min_tokens": 64}, "", rows))


@pytest.mark.parametrize(
    ("samples", "ubatch"),
    [
        ({128: [900, 1000, 1100], 256: [1000, 1100, 1200]}, None),
        ({128: [1000], 256: [2000]}, None),
        ({128: [499, 500, 501], 256: [980, 1000, 1020], 512: [1010, 1030, 1050]}, 256),
        ({128: [100, 600, 1100], 256: [999, 1000, 1001], 512: [1199, 1200, 1201]}, 512),
    ],
)
def test_no_ubatch_is_chosen_by_noise(samples, ubatch):
    advice = _advice_on(samples)
    assert advice.ubatch == ubatch
    assert advice.text[0].startswith("Use -ub" if ubatch else "The ubatches differ by no more than the noise")


@pytest.mark.parametrize(("untouched", "ubatch", "threshold"), [(1000, 256, 63), (1080, None, None)])
def test_no_advice_comes_from_less_than_the_machine_drifted(untouched, ubatch, threshold):
    def series(mean, **fields):
        return Series([mean - 1, mean, mean + 1], **fields)

    rows = [
        Row(64, series(1000), series(1000), series(1050, paths=["fused"])),
        Row(256, series(1000), series(1050, paths=["fused"])),
        Row(None, series(1000), series(untouched)),
    ]
    advice = advise(Sweep(Plan.from_flags([]), {"min_tokens": 64}, "", rows))
    assert (advice.ubatch, advice.min_tokens) == (ubatch, threshold)
    assert advice.text[1].startswith("Set" if threshold else "No advice on")


def test_advice_tells_when_nothing_was_taken():
    row = Row(128, Series([100, 101]), Series([100, 101], declined=["one A per channel"]))
    advice = advise(Sweep(Plan.from_flags([]), {"min_tokens": 64}, "", [row]))
    assert advice.text[-1] == "The backend took no scan: one A per channel."
