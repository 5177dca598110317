"""tools/gpu-check's runner, on toy cases and a scripted sanitizer: its verdicts, its JSON and its exit status."""

import json
import os
import runpy
import select
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import toy_cases
from toy_cases import ToySpec

from ggml_ssd.check import command, runner
from ggml_ssd.check.launcher import Finished, Launcher
from ggml_ssd.check.runner import JobResult, Run, run_job
from ggml_ssd.check.timings import run_timing
from ggml_ssd.spec.jobs import Card, Case, Job

SANITIZER = f"""#!/bin/sh
[ "$1" = --version ] && echo "Version 1.2" && exit
echo "$@" >> "$0.calls"
while [ "$1" != "{sys.executable}" ]; do shift; done
"$@"
echo "========= $SUMMARY"
"""


def job(*functions, **fields):
    return Job("toy job", [Case(each.__name__, each) for each in functions], **fields)


@pytest.fixture
def gpu_check(tmp_path, monkeypatch, capsys):
    """Runs the command on a card that is not there, and gives its status, its JSON and what it printed."""
    for name in ("llama-cli", "compute-sanitizer"):
        (tmp_path / name).write_text(SANITIZER)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SUMMARY", "ERROR SUMMARY: 0 errors")
    monkeypatch.setattr(command, "find_card", lambda _: Card("a card", 90))

    def run(*flags, output=tmp_path / "out.json", **specs):
        untimed = [] if any(spec.example for spec in specs.values()) else ["--no-timings"]
        status = command.main(specs, argv=["-o", str(output), "--host", str(tmp_path), *untimed, *flags])
        return status, output.exists() and json.loads(output.read_text()), "".join(capsys.readouterr())

    return run


def test_a_run_that_passes(gpu_check, tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_SSD_SCAN", "off")
    plain = [
        job(toy_cases.right, toy_cases.lacking),
        job(toy_cases.right, settings={"GGML_SSD_SCAN": "gemm"}, in_host=True),
    ]
    sanitized = Job("toy job", [Case("small", toy_cases.right), Case("large", toy_cases.right, large=True)])
    status, document, printed = gpu_check(
        "toy", toy=ToySpec(plain, [sanitized]), other=ToySpec([job(toy_cases.raises)])
    )
    assert (status, document["passed"], document["ops"]) == (0, True, ["toy"])
    assert document["card"] == {"name": "a card", "compute_capability": 90}
    assert document["versions"]["compute_sanitizer"] == "Version 1.2"
    api, host, racecheck, memcheck = document["checks"]
    assert [(case["status"], case["nmse"]) for case in api["cases"]] == [("passed", 1e-9), ("skipped", None)]
    assert [each["cases"][0]["detail"] for each in (api, host)] == ["unset", "gemm"]
    assert [(each["stage"], len(each["cases"])) for each in (racecheck, memcheck)] == [
        ("racecheck", 1),
        ("memcheck", 2),
    ]
    assert printed.splitlines()[3].split()[:11] == ["toy", "1", "ok,", "1", "skipped", "1", "ok", "1", "ok", "2", "ok"]
    calls = sorted((tmp_path / "compute-sanitizer.calls").read_text().splitlines())
    assert [(call.split()[1], "--kernel-name" in call) for call in calls] == [("memcheck", False), ("racecheck", True)]


def test_each_wrong_case_fails_and_the_later_ones_run(gpu_check):
    wrong = (toy_cases.nan_output, toy_cases.nan_error, toy_cases.over_its_bound, toy_cases.raises)
    status, document, printed = gpu_check(toy=ToySpec([job(*wrong, toy_cases.right)]))
    assert (status, document["passed"]) == (1, False)
    cases = document["checks"][0]["cases"]
    assert [case["status"] for case in cases] == ["failed"] * 4 + ["passed"]
    assert cases[3]["detail"] == "RuntimeError: an illegal address"
    assert "nan_output: y NMSE inf > 1e-07" in printed


@pytest.mark.parametrize("ending", [toy_cases.crashes, toy_cases.leaves_quietly])
def test_a_process_that_ends_early(gpu_check, ending):
    status, document, _ = gpu_check(toy=ToySpec([job(toy_cases.right, ending, toy_cases.right)]))
    (result,) = document["checks"]
    assert (status, result["status"], len(result["cases"])) == (1, "failed", 1)
    assert f"in the case {ending.__name__}" in result["problem"]


@pytest.mark.parametrize(
    "summary", ["ERROR SUMMARY: 10 errors", "RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)", "No summary"]
)
def test_the_sanitizers_summary_has_the_last_word(gpu_check, monkeypatch, summary):
    monkeypatch.setenv("SUMMARY", summary)
    status, document, printed = gpu_check(toy=ToySpec(sanitized=[job(toy_cases.right)]))
    assert (status, {result["status"] for result in document["checks"]}) == (1, {"failed"})
    assert summary in printed


def test_a_job_that_hangs_times_out(gpu_check, tmp_path):
    os.mkfifo(tmp_path / "fifo")  # which nobody reads
    stuck = Job("toy job", [Case("stuck", partial(toy_cases.hangs, tmp_path / "fifo"))])
    status, document, printed = gpu_check("--timeout", "1", toy=ToySpec([stuck]))
    assert (status, document["checks"][0]["status"]) == (1, "timed out")
    assert "in the case stuck" in printed


def test_a_job_is_stopped_with_its_children_and_no_other_starts(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    cases = [Case("right", toy_cases.right), Case("stuck", partial(toy_cases.hangs, tmp_path / "fifo"))]
    run, launcher = Run("toy", Job("toy job", cases)), Launcher(120)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_job, run, "cpu", launcher)
        with (tmp_path / "fifo").open() as fifo:
            launcher.cancel()
            result = future.result()
            assert select.select([fifo], [], [], 60)[0], "a process still holds the pipe"
    assert (result.status, [case.status for case in result.cases]) == ("timed out", ["passed"])
    assert run_job(run, "cpu", launcher).problem == "no time was left to start it"


def test_it_replaces_its_own_results_and_no_other_file(gpu_check, tmp_path):
    (mine := tmp_path / "mine.json").write_text('{"passed": "mine"}')
    status, document, printed = gpu_check(output=mine, toy=ToySpec([job(toy_cases.right)]))
    assert (status, document, "name another file" in printed) == (1, {"passed": "mine"}, True)
    assert [gpu_check(toy=ToySpec([job(toy_cases.right)]))[0] for _ in range(2)] == [0, 0]


def test_what_stops_it_before_any_job(gpu_check, tmp_path):
    status, _, printed = gpu_check(toy=ToySpec())
    assert (status, printed) == (1, "gpu-check: toy cannot run on a card\n")
    status, _, printed = gpu_check(output=tmp_path / "gone" / "out.json", toy=ToySpec([job(toy_cases.right)]))
    assert (status, "No such file" in printed, "against float64" in printed) == (1, True, False)
    with pytest.raises(SystemExit, match="2"):
        gpu_check("tyo", toy=ToySpec())


def test_a_timing_that_fails_fails_the_run(gpu_check):
    check = ToySpec([job(toy_cases.right)], timing="--shapes nonsense")
    status, document, printed = gpu_check("--device", "cpu", toy=check)
    assert (status, document["checks"][0]["status"], document["passed"]) == (1, "passed", False)
    assert "'nonsense' is no shape" in printed
    assert gpu_check("--no-timings", toy=check)[0] == 0


def test_a_column_that_was_declined_is_a_failure(monkeypatch):
    stock = {"us": 8.0, "detail": ""}
    rows = [
        {"label": "1 tokens", "cells": {"stock": stock, "host": {"us": 2.0, "detail": "fused"}}},
        {"label": "2 tokens", "cells": {"stock": stock, "host": {"us": None, "detail": "it declined"}}},
    ]
    monkeypatch.setattr(Launcher, "run", lambda *_: Finished(0, json.dumps({"rows": rows})))
    result = run_timing(ToySpec(), "cuda", Launcher(1))
    assert [(row.case, row.stock_us, row.ours_us) for row in result.rows] == [("1 tokens", 8, 2)]
    assert result.problems == ["host, for 2 tokens: it declined"]


@pytest.mark.parametrize(
    ("flags", "jobs"),
    [
        ("--rules attention indexer-chain --tools synccheck", ["attention synccheck", "indexer-chain synccheck"]),
        ("--rules scan mixer --paths gemm --tools memcheck", ["scan memcheck gemm fast", "scan memcheck gemm strict"]),
        ("--rules indexer --paths fused --timeout 5", ["indexer memcheck", "indexer racecheck"]),
    ],
)
@pytest.mark.usefixtures("gpu_check")
def test_the_flags_of_tools_sanitize(flags, jobs, monkeypatch, capsys):
    monkeypatch.setattr(
        runner, "run_job", lambda run, *_: JobResult(run.op, run.job.name, run.tool, "passed", "", 0, [], [])
    )
    monkeypatch.setattr(sys, "argv", ["sanitize", *flags.split()])
    assert runpy.run_path(str(Path(__file__).parents[2] / "tools/sanitize"))["main"]() == 0
    assert [line.partition(": clean")[0] for line in capsys.readouterr().out.splitlines()] == jobs
