"""Runs a sweep."""

import dataclasses
import hashlib
import os
import platform
import sys
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ggml_ssd import library
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host, cache
from ggml_ssd.hosts.host import ToolError
from ggml_ssd.hosts.probe import probe_attached
from ggml_ssd.sweep import batched_bench, llama_bench
from ggml_ssd.sweep.plan import Case, Plan
from ggml_ssd.sweep.report import DEFAULT_SETTINGS
from ggml_ssd.sweep.results import OUT_OF_MEMORY, Row, Series, Sweep

# These say where things are or what is printed, or show in the rules' settings. Any other of ggml's may change a speed.
_NEUTRAL_VARIABLES = {"GGML_BACKEND_PATH", "GGML_SSD", "GGML_SSD_RULES"} | {
    f"GGML_SSD_{name}" for name in ("HOST", "LIBRARY", "LOG", "REQUIRE_GPU", "STATS", "TUNE")
}


def begin(host: Host, model: Path, plan: Plan) -> Sweep:
    """A sweep with nothing measured. A run of one token shows first that the host takes the model and the flags."""
    if os.environ.get("GGML_SSD_EXPLAIN"):
        raise UserError("with GGML_SSD_EXPLAIN no graph is computed, so there is nothing to time: unset it")
    if plan.sequences and (problem := batched_bench.problem(host, plan)):
        raise UserError(f"parallel sequences cannot be measured: {problem}")
    description = probe_attached(host)
    smallest = Case(n_cpu_moe=plan.cpu_moe_layers[-1], depth=0, n_prompt=1, ubatch=plan.ubatches[0])  # likeliest to fit
    trial = llama_bench.run(host, model, dataclasses.replace(plan, repetitions=1).flags(smallest), {})
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return _with_every_row(Sweep(plan, environment(model, trial.test, description), started))


def _with_every_row(sweep: Sweep) -> Sweep:
    """Adds an empty row for each case of the plan that has none."""
    present, threshold = {row.case: row for row in sweep.all_rows}, sweep.environment["min_tokens"]
    rows = [
        present.get(case) or Row(**case._asdict(), lowered=Series() if 1 < (case.ubatch or 0) <= threshold else None)
        for case in sweep.plan.cases()
    ]
    return dataclasses.replace(
        sweep, rows=[row for row in rows if not row.n_seq], parallel_rows=[row for row in rows if row.n_seq]
    )


def environment(model: Path, test: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    """Where a sweep runs. It holds no path or machine name, because reports are made to be shared."""
    return {
        "model": model.name,
        "model_type": test["model_type"],
        "model_bytes": test["model_size"],
        "model_parameters": test["model_n_params"],
        "gpu": test["gpu_info"],
        "cuda_driver": description["cuda"]["driver"],
        "cpu": test["cpu_info"],
        "threads": test["n_threads"],
        "system": f"{platform.system()} {platform.machine()}",
        "llama_cpp_commit": test["build_commit"],
        "llama_cpp_backends": ",".join(name for name in test["backends"].split(",") if name != "SSD") or "CPU",
        "ggml_ssd_version": description["version"],
        "ggml_ssd_sha256": hashlib.sha256(library.library_path().read_bytes()).hexdigest()[:12],
        **{name: value for name, value in description["settings"].items() if name not in ("enabled", "cpu")},
        "cpu_kernel": description["cpu"],
        **_other_variables(description["settings"]),
        **(_tuning() if test["gpu_info"] else {}),
    }


def _tuning() -> dict[str, str]:
    """The records decide what a GPU's rules take, so figures from before and after `tune` must not mix."""
    records = b"".join(map(Path.read_bytes, sorted(cache.tuning_dir().glob("*.txt"))))
    return {"tuning_sha256": hashlib.sha256(records).hexdigest()[:12]} if records else {}


def _other_variables(settings: dict[str, Any]) -> dict[str, str]:
    """Those that are set, of the backend or of the host, and that a report does not show as a setting."""
    shown = _NEUTRAL_VARIABLES | {f"GGML_SSD_{name.upper()}" for name in settings.keys() & DEFAULT_SETTINGS}
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("GGML_") and value and name not in shown
    }


def resume(saved: Sweep, fresh: Sweep) -> Sweep:
    """`saved`, with any further rows and rounds that `fresh` asks for. Failed runs are to be tried again."""
    sweep = _with_every_row(dataclasses.replace(saved, plan=saved.plan.joined(fresh.plan)))
    for series in sweep.failures:
        series.failure = None
    return sweep


def finish(sweep: Sweep, host: Host, model: Path, save: Callable[[Sweep], None]) -> None:
    """Makes the runs that are left, and calls `save` after each."""
    n_run = sweep.n_run_left
    with tqdm(total=n_run, unit="run", leave=False, smoothing=0, disable=None) as bar:
        for index, row in enumerate(sweep.all_rows):
            for turn in range(sweep.plan.rounds):
                # Who goes first alternates too, so that a machine that is warming up favours neither.
                for kind, series in list(row.series().items())[:: -1 if (index + turn) % 2 else 1]:
                    if sweep.runs_left(series) < sweep.plan.rounds - turn:
                        continue
                    title = f"{sweep.title(row)}, {kind}"
                    bar.set_description(title)
                    if bar.disable:  # a log gets a line a run
                        print(f"[{n_run - sweep.n_run_left + 1}/{n_run}] {title}", file=sys.stderr)
                    _run(host, model, sweep.plan, row, _backend_settings(kind, row), series)
                    save(sweep)
                    bar.update(n_run - sweep.n_run_left - bar.n)


def _backend_settings(kind: str, row: Row) -> dict[str, str] | None:
    if kind == "lowered" and row.ubatch:
        return {"GGML_SSD_MIN_TOKENS": str(row.ubatch - 1)}
    return None if kind == "stock" else {}


def _run(host: Host, model: Path, plan: Plan, row: Row, settings: dict[str, str] | None, series: Series) -> None:
    try:
        if row.n_seq:
            result = batched_bench.run(host, model, plan, row.case, settings)
        else:
            result = llama_bench.run(host, model, plan.flags(row.case), settings)
    except ToolError as error:
        series.failure = OUT_OF_MEMORY if llama_bench.ran_out_of_memory(error) else error.cause
        return
    series.paths = sorted({*series.paths, *library.paths_taken(result.counters)})
    series.declined = sorted({*series.declined, *result.counters.get("declined", {}).get("scan", {})})
    series.taken = dict(Counter(series.taken) + Counter(result.counters.get("taken", {})))
    series.scratch_bytes = max(series.scratch_bytes, result.counters.get("scratch_bytes", 0))
    series.samples += result.samples
