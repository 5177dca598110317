"""Sweeps over prompts, depths and experts on the CPU, and those of version 1 among them, with no process run."""

import json
import shlex
from pathlib import Path

import pytest

from ggml_ssd.errors import UserError
from ggml_ssd.sweep import chart, compare, measure, report, store
from ggml_ssd.sweep.advice import advise
from ggml_ssd.sweep.panels import panels
from ggml_ssd.sweep.plan import Plan
from ggml_ssd.sweep.results import OUT_OF_MEMORY, Sweep

VERSION_1 = Path(__file__).with_name("sweep-version-1.json")


def _sweep(flags, speed=lambda row, kind: 1000):
    """A speed of None is a lack of memory."""
    empty = Sweep(Plan.from_flags(flags.split()), store.load(VERSION_1).environment, "")
    sweep = measure.resume(empty, empty)
    for row in sweep.all_rows:
        for kind, series in row.series().items():
            if mean := speed(row, kind):
                series.samples, series.paths = [mean - 1, mean, mean + 1], ["fused"] * (kind != "stock")
            else:
                series.failure = OUT_OF_MEMORY
    return sweep


def test_a_short_prompt_runs_as_one_ubatch():
    cases = Plan.from_flags(["-p", "2048,100", "-p", "100", "-ub", "64,512,1024", "-n", "0"]).cases()
    sizes = [(case.n_prompt, case.ubatch) for case in cases]
    assert sizes == [(100, 64), (100, 100), (2048, 64), (2048, 512), (2048, 1024)]


def test_the_file_and_the_reports_command_give_the_same_sweep(tmp_path):
    store.save(sweep := _sweep("-p 100,512 -ub 64,512 -d 0,8 -ncmoe 2,4 -npl 2 -ngl 9"), tmp_path)
    assert store.load(tmp_path) == sweep
    words = shlex.split(report.command(sweep))
    assert Plan.from_flags(words[words.index("--") + 1 :]) == sweep.plan


def test_joined_lists_have_the_same_limit():
    with pytest.raises(UserError, match="at most 1024"):
        measure.resume(_sweep("-ub 128 -d 0-99"), _sweep("-ub 128 -ncmoe 0-99"))


def test_each_combination_has_its_own_ubatch():
    def speed(row, kind):
        return None if not row.n_cpu_moe else 2000 if (row.n_cpu_moe, row.ubatch) in ((8, 128), (16, 512)) else 1000

    advice = advise(_sweep("-ub 128,512 -ncmoe 0,8,16", speed))
    assert advice.ubatch == 128
    assert [line.split(":")[0] for line in advice.text] == ["Use -ub 128 with -ncmoe 8", "Use -ub 512 with -ncmoe 16"]


@pytest.mark.parametrize(("deep", "threshold"), [(1100, 63), (900, None)])
def test_a_lower_threshold_must_gain_at_every_depth(deep, threshold):
    sweep = _sweep(
        "-ub 64 -d 0,8,16", lambda row, kind: 1000 if kind != "lowered" else deep if row.depth == 8 else 1200
    )
    assert advise(sweep).min_tokens == threshold


def test_each_list_is_charted_with_the_others_held():
    def speed(row, kind):
        return 1000 + (row.ubatch or 0) if row.n_cpu_moe else None

    sweep = _sweep("-p 100,512 -ub 128,512 -d 0,64,1024 -ncmoe 0,8 -npl 4", speed)
    assert [[(panel.held, list(panel.rows)) for panel in line] for line in panels(sweep)] == [
        [("-p 512 -d 0 -ncmoe 8", [128, 512]), ("-d 0 -ncmoe 8", [1, 4])],
        [("-ub 512 -d 0 -ncmoe 8", [100, 512])],
        [("-ub 512 -p 512 -ncmoe 8", [0, 64, 1024]), ("-ncmoe 8", [0, 64, 1024])],
        [("-ub 512 -p 512 -d 0", [0, 8]), ("-d 0", [0, 8])],
    ]
    assert [tuple(row.case) for row in panels(sweep)[2][0].rows.values()] == [
        (8, depth, 512, 512, None) for depth in (0, 64, 1024)
    ]
    assert chart.draw(sweep).startswith(b"\x89PNG")


def test_a_list_in_which_nothing_ran_is_charted():
    assert chart.draw(_sweep("-ub 128 -n 0 -d 0,64", lambda row, kind: None))


@pytest.mark.parametrize(
    ("before", "after", "tests"),
    [
        ("-d 0,64", "-d 64,128", ["pp16384 @ d64"]),
        ("-d 64", "-d 0,64", ["pp16384 @ d64"]),
        ("", "-ncmoe 8", ["pp16384"]),
    ],
)
def test_comparison(before, after, tests):
    old, new = (_sweep(f"-ub 128 -n 0 {flags}") for flags in (before, after))
    assert [record["test"] for record in compare.records(old, new)] == tests
    assert len(old.differences(new)) == 1


@pytest.mark.parametrize(
    ("flags", "depth", "n_cpu_moe", "others"),
    [
        ("-d 64 -t 4 -ncmoe 8", 64, 8, "-t 4"),
        ("--n_cpu_moe 3, --n-depth 64-100+64", 64, 3, ""),
        ("-ngl 9", 0, 0, "-ngl 9"),
        ("-d 5-3", 0, 0, "-d 5-3"),
    ],
)
def test_version_1_has_its_depth_and_experts_among_its_flags(flags, depth, n_cpu_moe, others, tmp_path):
    old = json.loads(VERSION_1.read_text())
    old["plan"]["other_flags"] = flags.split()
    (tmp_path / "sweep.json").write_text(json.dumps(old))
    sweep = store.load(tmp_path)
    assert sweep.plan.other_flags == tuple(others.split())
    assert {(row.depth, row.n_cpu_moe) for row in sweep.all_rows} == {(depth, n_cpu_moe)}
    new = store.to_json(sweep)
    for key in ("rows", "parallel_rows", "summary", "parallel_summary"):
        assert all(was.items() <= now.items() for was, now in zip(old[key], new[key], strict=True))
    assert new["advice"] == old["advice"]
