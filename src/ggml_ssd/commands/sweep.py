"""Measure a model's prompts and generation, stock against the backend, and recommend a ubatch.

It drives llama-bench, by default with -fa 1 -p 16384 -n 128 -b 8192 -ub 32,64,...,8192 -r 3, and
llama-batched-bench with -npl 4,8,32 parallel sequences. Flags after -- are llama-bench's or -npl, and replace those.
-ub, -p, -d, -ncmoe and -npl take lists, such as 0,4096 or 512-8192*4, and every combination is measured.
JSON, Markdown, CSV and a chart are saved in a folder; the same command resumes a sweep that was interrupted.

examples:
  ggml-ssd sweep -m model.gguf
  ggml-ssd sweep -m model.gguf -o short -- -p 2048 -ub 128,512 -ngl 20
  ggml-ssd sweep -m model.gguf -o slots -- -p 512 -ub 512 -npl 2-64*2
  ggml-ssd sweep -m model.gguf -o deep -- -p 512,4096 -ub 512 -d 0,8192,32768
  ggml-ssd sweep -m model.gguf -o experts -- -p 2048 -ub 512,2048 -ncmoe 0-24+8
  ggml-ssd sweep --show short --format markdown
  ggml-ssd sweep --compare before after
"""

import argparse
import dataclasses
import os
from functools import partial
from pathlib import Path
from typing import Any

from ggml_ssd.console import add_host_argument, positive_int, print_json
from ggml_ssd.errors import UserError, say
from ggml_ssd.hosts import find_host, gpus
from ggml_ssd.signals import exit_on_termination
from ggml_ssd.sweep import batched_bench, compare, measure, report, store
from ggml_ssd.sweep.folder import check_reports, claim, present_reports, save_reports
from ggml_ssd.sweep.plan import DEFAULT_SEQUENCES, SEQUENCES_FLAG, Plan
from ggml_ssd.sweep.results import Sweep
from ggml_ssd.sweep.table import Table, to_csv


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("-m", "--model", type=Path, help="the GGUF file to measure")
    subject.add_argument("--show", type=Path, metavar="SWEEP", help="print a saved sweep: its folder or its JSON file")
    subject.add_argument("--compare", type=Path, nargs=2, metavar=("BEFORE", "AFTER"), help="compare two saved sweeps")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="the folder to save in (default: sweep-MODEL)")
    parser.add_argument("--force", action="store_true", help="start again, and replace sweep.json, .md, .csv and .png")
    parser.add_argument(
        "--rounds",
        type=positive_int,
        default=1,
        metavar="N",
        help="let stock and the backend take N turns each at every row, for a machine whose speed drifts (default: 1)",
    )
    parser.add_argument("--format", choices=["table", "markdown", "csv"], default="table", help="what to print")
    add_host_argument(parser)
    parser.add_argument("flags", nargs="*", metavar="-- FLAG", help="flags for llama-bench, and -npl")


def run(args: argparse.Namespace) -> int:
    if not args.model and (args.flags or args.output):
        raise UserError("-o and llama-bench's flags go with -m: --show and --compare only print")
    if args.compare:
        before, after = map(store.load, args.compare)
        records = compare.records(before, after)
        _print(args, compare.table(before, after), records, {"changed": before.differences(after), "rows": records})
        return 0
    sweep = store.load(args.show) if args.show else _measure(args)
    _print(args, report.table(sweep), report.records(sweep), store.to_json(sweep))
    return 1 if args.model and sweep.failures else 0


def _measure(args: argparse.Namespace) -> Sweep:
    plan = Plan.from_flags(args.flags, args.rounds)
    with args.model.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise UserError(f"{args.model} is not a GGUF file: `ggml-ssd convert` makes one from a checkpoint")
    host = find_host(args.host)
    gpus.warn_if_backend_misses_gpu()
    if plan.n_gen and SEQUENCES_FLAG not in args.flags:
        if problem := batched_bench.problem(host, plan):
            say(f"parallel sequences are left out: {problem}")
        else:
            plan = dataclasses.replace(plan, sequences=DEFAULT_SEQUENCES)
    folder = args.output or Path(f"sweep-{args.model.stem}")
    with exit_on_termination(), claim(folder):  # a signal stops llama-bench too, and saves
        saved = store.load(folder) if os.path.lexists(folder / store.RESULTS_NAME) and not args.force else None
        sweep = measure.begin(host, args.model, plan)
        if saved:
            if differences := saved.conflicts(sweep):
                raise UserError(
                    f"{folder} holds a sweep made under other conditions ({', '.join(differences)}): "
                    "name another folder with -o, or replace it with --force"
                )
            sweep = measure.resume(saved, sweep)
            left = sweep.n_run_left
            say(f"resuming {folder}: {left} to run" if left else f"{folder} is complete: --force measures it again")
        if args.force or sweep.reports is None:
            sweep.reports = present_reports(folder)
        check_reports(sweep, folder)
        store.save(sweep, folder)
        try:
            measure.finish(sweep, host, args.model, partial(store.save, folder=folder))
        finally:
            save_reports(sweep, folder)
            say(f"saved {folder}/sweep.{{json,md,csv,png}}" + ("; the same command resumes" * bool(sweep.n_run_left)))
    return sweep


def _print(args: argparse.Namespace, table: Table, records: list[dict[str, Any]], document: object) -> None:
    if args.json:
        print_json(document)
    elif args.format == "csv":
        print(to_csv(records), end="")
    else:
        print(table.markdown() if args.format == "markdown" else table.terminal(), end="")
