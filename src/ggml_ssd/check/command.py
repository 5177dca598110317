"""The command line of tools/gpu-check: the checks and sanitizers side by side, and then each timing alone."""

import argparse
import json
import os
import platform
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ggml_ssd import files, library
from ggml_ssd.bench.options import choose_device
from ggml_ssd.check import older, report, sanitizer
from ggml_ssd.check.launcher import Launcher
from ggml_ssd.check.runner import JobResult, Run, run_jobs
from ggml_ssd.check.timings import TimingResult, run_timing
from ggml_ssd.console import add_host_argument, positive_int, run_tool
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host, find_host
from ggml_ssd.interop.device import Device
from ggml_ssd.spec import Card, Spec

_TIMINGS_SHARE = 0.25  # of the budget, which the checks must leave


def find_card(device: str) -> Card:
    """The first GPU for "cuda", with the compute capability that its kernels were built for; or the CPU."""
    kind, name = choose_device(device)
    return Card(name, Device.cuda(0).compute_capability if kind == "cuda" else 0)


def _parse(ops: Sequence[str], description: str | None, argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"of {', '.join(ops)} (default: all)")
    parser.add_argument(
        "-o", "--output", type=Path, default="gpu-check.json", metavar="FILE", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--older",
        type=Path,
        metavar="DIR",
        help="check the results of the libraries that scripts/older-builds left there",
    )
    parser.add_argument("--no-sanitizers", action="store_true", help="for a machine where they do not work")
    parser.add_argument("--no-timings", action="store_true", help="for a GPU that is not idle")
    for flag, default, meaning in (
        ("--processes", 2 * len(os.sched_getaffinity(0)), "at once (default: two a core)"),
        ("--timeout", 180, "seconds for each process (default: %(default)s)"),
        ("--budget", 290, "seconds for them all (default: %(default)s)"),
    ):
        parser.add_argument(flag, type=positive_int, default=default, metavar="N", help=meaning)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu checks the ops that run there")
    add_host_argument(parser)
    args = parser.parse_args(argv)
    if unknown := [op for op in args.ops if op not in ops]:
        parser.error(f"there is no op {unknown[0]!r}: choose from {', '.join(ops)}")
    if args.older:
        args.no_sanitizers = args.no_timings = True
    return args


def _versions(host: Host, sanitized: bool, launcher: Launcher) -> dict[str, Any]:
    described = library.describe()
    banner = launcher.run([sanitizer.find(), "--version"]).stdout if sanitized else ""
    return {
        "ggml_ssd": described["version"],
        "library": str(library.library_path()),
        "host": str(host.bin_dir),
        "cuda_toolkit": described["cuda"]["toolkit"],
        "cuda_driver": described["cuda"]["driver"],
        "compute_sanitizer": banner.strip().rpartition("\n")[2] or None,
        "python": platform.python_version(),
        "numpy": np.__version__,
    }


def _run(args: argparse.Namespace, known: Mapping[str, Spec]) -> int:
    files.check_own_json(args.output, lambda document: {"passed", "checks", "timings"} <= document.keys())
    start, card, host = time.monotonic(), find_card(args.device), find_host(args.host)
    specs = {op: known[op] for op in args.ops or known}
    tools = sanitizer.DEFAULT_TOOLS if card.is_gpu and not args.no_sanitizers else ()
    # The plain jobs tell most, so they never wait. Of the others, the slow racecheck starts first.
    runs = [Run(op, job) for op in specs for job in specs[op].jobs_on(card)]
    runs += [Run(op, job, tool) for tool in reversed(tools) for op in specs for job in specs[op].jobs_on(card, True)]
    if args.older:
        runs = older.runs_for(args.older, card, specs)
    if not runs:
        raise UserError(f"{', '.join(specs)} cannot run on {card.name}")
    to_time = [spec for spec in specs.values() if spec.runs_on(card) and not args.no_timings]

    deadline = start + args.budget * (1 - _TIMINGS_SHARE * bool(to_time))
    launcher = Launcher(args.timeout, deadline, {"GGML_SSD_HOST": str(host.bin_dir)})
    facts = {"card": asdict(card), "versions": _versions(host, bool(tools), launcher), "ops": list(specs)}
    results: list[JobResult] = []
    timings: list[TimingResult] = []

    def save(passed: bool = False) -> None:
        """After each step, so that a run that is cut short is not lost."""
        outcome = {"passed": passed, "seconds": round(time.monotonic() - start, 1)}
        lists = {"checks": list(map(asdict, results)), "timings": list(map(asdict, timings))}
        args.output.write_text(json.dumps(outcome | facts | lists, indent=1, allow_nan=False) + "\n")

    save()
    results += run_jobs(runs, args.device, launcher, args.processes)
    ops = list(dict.fromkeys(run.op for run in runs) if args.older else specs)
    print(report.checks_table(ops, results, card.name).terminal(), flush=True)
    launcher.deadline = start + args.budget
    for spec in to_time:
        save()
        timings.append(run_timing(spec, args.device, launcher))

    failures = report.failures(results, timings)
    save(passed=not failures)
    if timings:
        print(report.timings_table(timings).terminal())
    verdict = (
        f"{'FAILED' if failures else 'Passed'} in {time.monotonic() - start:.0f} s. Every case is in {args.output}."
    )
    print(*failures, *([older.CAVEAT] if args.older else []), verdict, sep="\n")
    return int(bool(failures))


def main(specs: Mapping[str, Spec], description: str | None = None, argv: Sequence[str] | None = None) -> int:
    args = _parse(list(specs), description, argv)
    return run_tool("gpu-check", lambda: _run(args, specs))
