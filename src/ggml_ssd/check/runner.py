"""Runs jobs side by side, each in a process of its own, and judges how each one ended."""

import json
import pickle
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ggml_ssd.check import sanitizer, worker
from ggml_ssd.check.launcher import Finished, Launcher
from ggml_ssd.check.worker import FAILED, PASSED, SKIPPED, CaseResult
from ggml_ssd.hosts.host import describe_exit
from ggml_ssd.spec.jobs import Job
from ggml_ssd.spec.place import Place

TIMED_OUT = "timed out"
_LOG_ENDS = 60  # lines that are kept from each end of a log


@dataclass(frozen=True)
class Run:
    op: str
    job: Job
    tool: str | None = None  # of compute-sanitizer


@dataclass(frozen=True)
class JobResult:
    op: str
    job: str
    stage: str  # "api", "host", or the sanitizer's tool
    status: str
    problem: str  # of the process; the cases have their own
    seconds: float
    cases: list[CaseResult]
    log: list[str]  # if it did not pass

    @property
    def ok(self) -> bool:
        return self.status in (PASSED, SKIPPED)


def log_lines(done: Finished) -> list[str]:
    lines = [line.lstrip("= ")[:220] for line in f"{done.stdout}\n{done.stderr}".splitlines() if line.strip("= ")]
    return lines if len(lines) <= 2 * _LOG_ENDS else [*lines[:_LOG_ENDS], "...", *lines[-_LOG_ENDS:]]


def _problem(done: Finished, unfinished: Sequence[str], sanitized: bool) -> str:
    where = f" in the case {unfinished[0]}" if unfinished else ""
    if done.status is None:
        return f"it was stopped after {done.seconds:.0f} s{where}" if done.seconds else "no time was left to start it"
    if sanitized and not sanitizer.is_clean(done.stdout + done.stderr):
        return "the sanitizer did not find it clean" + (where and f", and it ended{where}")
    return f"it ended{where}: {describe_exit(done.status)}" if done.status or unfinished else ""


def run_job(run: Run, device: str, launcher: Launcher) -> JobResult:
    job, tool = run.job, run.tool
    cases = [case for case in job.cases if not (case.large and (tool == "racecheck" or device == "cpu"))]
    with tempfile.TemporaryDirectory(prefix="ggml-ssd-") as folder:
        order, answers = Path(folder, "cases.pickle"), Path(folder, "results.jsonl")
        order.write_bytes(pickle.dumps((Place(device, sanitized=bool(tool)), cases)))
        answers.touch()
        prefix = sanitizer.prefix(tool, job.uses_cublas) if tool else []
        done = launcher.run([*prefix, sys.executable, "-m", worker.__name__, str(order), str(answers)], job.settings)
        results = [CaseResult(**json.loads(line)) for line in answers.read_text().split("\n")[:-1]]

    problem = _problem(done, [case.name for case in cases[len(results) :]], bool(tool))
    statuses = {result.status for result in results}
    if problem or FAILED in statuses:
        status, log = TIMED_OUT if done.status is None else FAILED, log_lines(done)
    else:
        status, log = PASSED if PASSED in statuses else SKIPPED, []
    stage = tool or ("host" if job.in_host else "api")
    return JobResult(run.op, job.name, stage, status, problem, done.seconds, results, log)


def run_jobs(runs: Sequence[Run], device: str, launcher: Launcher, n_process: int) -> list[JobResult]:
    """They start in their order."""
    with ThreadPoolExecutor(n_process) as pool:
        try:
            return list(pool.map(lambda run: run_job(run, device, launcher), runs))
        except BaseException:
            launcher.cancel()
            raise
