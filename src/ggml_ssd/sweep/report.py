"""One sweep, as a table and as flat records."""

import re
import shlex
from typing import Any

from ggml_ssd.sweep.advice import advise
from ggml_ssd.sweep.plan import SEQUENCES_FLAG, write_list
from ggml_ssd.sweep.results import OUT_OF_MEMORY, Row, Series, Sweep
from ggml_ssd.sweep.speed import Gain
from ggml_ssd.sweep.table import Table

DEFAULT_SETTINGS = {
    "scan": "auto",
    "precision": "fast",
    "mixer": True,
    "projection": "auto",
    "experts": "auto",
    "decode_attention": "auto",
    "prefill_attention": "auto",
    "indexer": "auto",
    "sampler": "auto",
    "short_mixer": "auto",
    "delta_net": "auto",
    "short_delta_net": "auto",
    "router": "auto",
    "skinny": "auto",
    "skinny_experts": "auto",
    "min_tokens": 64,
    "early_start": True,
    "stage_inputs": True,
    "uploads": "auto",
    "prefetch_mib": 2048,
}


def table(sweep: Sweep) -> Table:
    header = ["test", "ubatch", "stock t/s", "ggml-ssd t/s", "gain", "path", "took", "scratch MB"]
    rows = [_cells(sweep, row, row.ours) for row in sweep.all_rows]
    rows += [_cells(sweep, row, row.lowered) for row in sweep.rows if row.lowered]
    return Table(describe(sweep), header, "<>>><<<>", rows, _notes(sweep) + advise(sweep).text, command(sweep))


def _cells(sweep: Sweep, row: Row, ours: Series) -> list[str]:
    return [
        sweep.test_name(row, sweep.plan.varied) + (" (lowered)" if ours is row.lowered else ""),
        str(row.ubatch or ""),
        speed_cell(row.stock),
        speed_cell(ours),
        str(ours.gain_over(row.stock) or ""),
        ours.path,
        ours.scope,
        f"{ours.scratch_bytes / 1e6:.1f}" if ours.scope else "",
    ]


def speed_cell(series: Series) -> str:
    if series.failure:
        return OUT_OF_MEMORY if series.failure == OUT_OF_MEMORY else "failed"
    return str(series.speed or "not run")


def machine(sweep: Sweep) -> str:
    facts = sweep.environment
    return str(facts["gpu"] or f"{facts['cpu']}, {facts['threads']} thread{'s' * (facts['threads'] != 1)}")


def describe(sweep: Sweep) -> list[str]:
    facts = sweep.environment
    n_byte = facts["model_bytes"]
    size = f"{n_byte / 2**30:.2f} GiB" if n_byte >= 2**30 else f"{n_byte / 2**20:.1f} MiB"
    return [
        f"{facts['model']} ({facts['model_type']}, {size}) on {machine(sweep)}",
        f"llama.cpp {facts['llama_cpp_commit']} ({facts['llama_cpp_backends']}), ggml-ssd {facts['ggml_ssd_version']} "
        f"with {' '.join(_changed_settings(sweep)) or 'its default settings'}",
    ]


def command(sweep: Sweep) -> str:
    plan = sweep.plan
    rounds = ["--rounds", str(plan.rounds)] if plan.rounds > 1 else []
    flags = plan.flags()
    flags += [SEQUENCES_FLAG, write_list(plan.sequences)] if plan.sequences else []
    model = sweep.environment["model"]
    words = ["ggml-ssd", "sweep", "-m", f"./{model}" if model.startswith("-") else model, *rounds, "--", *flags]
    return " ".join([*_changed_settings(sweep), shlex.join(words)])


def _changed_settings(sweep: Sweep) -> list[str]:
    """The settings that were not the default, as a shell sets them."""
    values = {name: sweep.environment.get(name, default) for name, default in DEFAULT_SETTINGS.items()}
    if values["indexer"] is True:  # some files say only that it was not 0
        values["indexer"] = "auto"
    changed = {f"GGML_SSD_{name.upper()}": value for name, value in values.items() if value != DEFAULT_SETTINGS[name]}
    changed |= {name: value for name, value in sweep.environment.items() if re.fullmatch(r"GGML_\w+", name, re.ASCII)}
    return [
        f"{name}={shlex.quote(str(int(each) if isinstance(each, bool) else each))}" for name, each in changed.items()
    ]


def _notes(sweep: Sweep) -> list[str]:
    notes = []
    if any(row.lowered for row in sweep.rows):
        notes.append("(lowered): with GGML_SSD_MIN_TOKENS just below that ubatch.")
    if sweep.parallel_rows:
        notes.append("xN: N sequences generate at once, and the speed is their sum.")
    if "-d" in sweep.plan.varied:
        notes.append("dN: after N tokens of context, whose filling is not timed but counts in path, took and scratch.")
    if "-ncmoe" in sweep.plan.varied:
        notes.append("ncmoe N: with the experts of the first N layers on the CPU.")
    for row in sweep.all_rows:
        for kind, series in row.series().items():
            if series.failure not in (None, OUT_OF_MEMORY):
                notes.append(f"At {sweep.title(row)}, {kind} failed: {series.failure}")
        if row.ubatch and not row.lowered and not row.ours.scan_paths and row.ours.declined:
            notes.append(f"At {sweep.title(row)} the backend declined the scans: {'; '.join(row.ours.declined)}.")
    if sweep.drift:
        notes.append(
            "Speeds differ where the backend took nothing, so the machine's may drift: more --rounds would tell."
        )
    if left := sweep.n_run_left:
        notes.append(f"Unfinished: {left} of its runs {'is' if left == 1 else 'are'} left.")
    return notes


def records(sweep: Sweep) -> list[dict[str, Any]]:
    """A record a row, with the same keys in each."""
    return [
        {"model": sweep.environment["model"], "test": sweep.test_name(row, sweep.plan.varied), "ubatch": row.ubatch}
        | speed_fields("stock", row.stock)
        | speed_fields("ours", row.ours)
        | gain_fields("gain", row.gain)
        | {"path": row.ours.path, "took": row.ours.scope, "scratch_bytes": row.ours.scratch_bytes}
        | speed_fields("lowered", row.lowered or Series())
        | {"failure": "; ".join(f"{kind}: {each.failure}" for kind, each in row.series().items() if each.failure)}
        | case_fields(row)
        for row in sweep.all_rows
    ]


def case_fields(row: Row) -> dict[str, Any]:
    return {"sequences": row.n_seq, "n_prompt": row.n_prompt, "depth": row.depth, "n_cpu_moe": row.n_cpu_moe}


def speed_fields(name: str, series: Series) -> dict[str, Any]:
    speed = series.speed
    return {f"{name}_ts": speed and speed.mean, f"{name}_stddev": speed and speed.spread}


def gain_fields(name: str, gain: Gain | None) -> dict[str, Any]:
    return {f"{name}_percent": gain and 100 * gain.value, f"{name}_is_noise": gain and gain.is_noise}
