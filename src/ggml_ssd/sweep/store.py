"""sweep.json, from which a sweep resumes and its reports are made."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from ggml_ssd import files
from ggml_ssd.errors import UserError
from ggml_ssd.sweep import report
from ggml_ssd.sweep.advice import advise
from ggml_ssd.sweep.checks import check_document
from ggml_ssd.sweep.migration import from_version_1
from ggml_ssd.sweep.plan import Case, Plan
from ggml_ssd.sweep.results import Row, Series, Sweep

FORMAT = "ggml-ssd-sweep"
VERSION = 2
RESULTS_NAME = "sweep.json"


def to_json(sweep: Sweep) -> dict[str, Any]:
    """The sweep, and for other readers what follows from it: `load` does not read the last four keys."""
    fields, records = dataclasses.asdict(sweep), report.records(sweep)
    del fields["plan"]["sequences"]  # `parallel_rows` has them
    fields["plan"]["n_prompt"] = sweep.plan.prompts[-1]  # for readers that know of one prompt
    return {
        "format": FORMAT,
        "version": VERSION,
        **fields,
        "complete": not sweep.n_run_left,
        "summary": records[: len(sweep.rows)],
        "parallel_summary": records[len(sweep.rows) :],
        "advice": dataclasses.asdict(advise(sweep)),
    }


def save(sweep: Sweep, folder: Path) -> None:
    """Replaces sweep.json in one step, so that a crash at any moment leaves a whole file."""
    files.replace(folder / RESULTS_NAME, (json.dumps(to_json(sweep), indent=2, allow_nan=False) + "\n").encode())


def load(path: Path) -> Sweep:
    """Reads a sweep from its folder or its JSON file."""
    file = path / RESULTS_NAME if path.is_dir() else path
    try:
        data = files.read_json(file)
    except ValueError as error:
        raise UserError(f"{file} is not a saved sweep: it is not valid JSON ({error})") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise UserError(f'{file} is not a saved sweep: its "format" is not "{FORMAT}"')
    if (version := data.get("version")) not in (1, VERSION):
        raise UserError(f"{file} is a sweep of version {version}, and this ggml-ssd reads 1 and {VERSION}")
    try:
        check_document(data)
        sweep = _from_json(from_version_1(data) if version == 1 else data)
        report.table(sweep)  # reads every field, so that a missing one shows here
    except KeyError as error:
        raise UserError(f"{file} is damaged: it lacks {error}") from error
    except (TypeError, ValueError, RecursionError, UserError) as error:
        raise UserError(f"{file} is damaged: {error}") from error
    return sweep


def _from_json(data: dict[str, Any]) -> Sweep:
    rows, parallel_rows = list(map(_row, data["rows"])), list(map(_row, data.get("parallel_rows", [])))
    fields: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in data["plan"].items()
    }
    fields.pop("n_prompt", None)
    fields["sequences"] = tuple(sorted({row.n_seq or 0 for row in parallel_rows}))
    plan = Plan(**fields)
    if [row.case for row in rows + parallel_rows] != plan.cases():
        raise ValueError("its rows are not those of its plan")
    return Sweep(plan, data["environment"], data["started"], rows, parallel_rows, data.get("reports"))


def _row(data: dict[str, Any]) -> Row:
    lowered = _series(data["lowered"]) if data["lowered"] is not None else None
    case = Case(data["n_cpu_moe"], data["depth"], data["n_prompt"], data["ubatch"], data.get("n_seq"))
    return Row(**case._asdict(), stock=_series(data["stock"]), ours=_series(data["ours"]), lowered=lowered)


def _series(data: dict[str, Any]) -> Series:
    if "samples" not in data:
        raise KeyError("samples")
    return Series(**data)
