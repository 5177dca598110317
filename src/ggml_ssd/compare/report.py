"""A comparison as a table with its verdicts, and as JSON."""

import dataclasses
import itertools
import shlex
from typing import Any

from ggml_ssd.compare.agreement import Agreement
from ggml_ssd.compare.results import Comparison, Metric, Side, Trial
from ggml_ssd.compare.workload import TELLING_LENGTH
from ggml_ssd.sweep.speed import Gain, Speed
from ggml_ssd.sweep.table import Table

_LABELS: dict[Metric, str] = {
    "first_token": "First token, ms",
    "prompt": "Prompt, tokens/s",
    "generation": "Generation, tokens/s",
}


def _spelled(lengths: list[int]) -> str:
    """As --prompts takes them."""
    runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
    return ",".join(f"{count}x{length}" if count > 1 else str(length) for count, length in runs)


def _cell(speed: Speed | None, metric: Metric) -> str:
    if speed and metric == "first_token":
        speed = Speed(1000 * speed.mean, speed.spread and 1000 * speed.spread, speed.n_sample)
    return str(speed or "-")


def _taken(ours: Side) -> str:
    if not ours.attached:
        return "The backend did not attach, so both sides ran as stock: `ggml-ssd doctor` says why."
    if not ours.taken:
        return "The backend took nothing, so both sides ran as stock: `ggml-ssd doctor -m MODEL` says why."
    return f"The backend took: {', '.join(f'{rule} ({count})' for rule, count in sorted(ours.taken.items()))}."


def _agreement(found: Agreement) -> str:
    if found.agrees is None:
        return "The predictions were not compared: the server gave no probabilities."
    same = f"the same token in {found.n_same} of {found.n_prediction}"
    gap = "one side gave stock's token no chance"
    if found.mean_gap is not None:
        gap = f"log-probabilities differ by {found.mean_gap:.2g} on average"
    if found.agrees:
        return f"The predictions agree: {same}, and {gap}."
    return f"The predictions DIFFER: {same}, and {gap}. `ggml-ssd precision` measures this closely."


def _outcome(trial: Trial, ours: Side) -> str:
    if not (trial.failure or trial.side.turns):
        return "not tried for lack of time; raise --seconds"
    if trial.failure or not (gain := trial.gain(ours)):
        return trial.failure or "it could not be timed"
    costs = gain.pays and not trial.is_promising(ours)
    return f"{trial.metric} {gain}" + ", but the other speed fell" * costs


def _advice(result: Comparison) -> list[str]:
    advice = result.advice
    others = [trial for trial in result.trials if trial not in advice]
    lines = [f"Not advised, {' '.join(trial.flags)}: {_outcome(trial, result.ours)}." for trial in others]
    lines += [f"Add {' '.join(trial.flags)}: {_outcome(trial, result.ours)} with the backend." for trial in advice]
    if not advice and any(trial.side.turns for trial in others):
        lines.append("No flag that was tried is worth changing.")
    return lines


def table(result: Comparison) -> Table:
    about, workload, rows, notes = result.environment, result.workload, [], []
    for (index, lengths), (metric, label) in itertools.product(enumerate(workload.rounds), _LABELS.items()):
        cells = [_cell(side.speed(index, metric), metric) for side in (result.stock, result.ours)]
        gain = result.ours.gain_over(result.stock, index, metric)
        rows.append([_spelled(lengths), label, *cells, str(gain or "-")])
    if any(row[-1] == "-" for row in rows):
        notes.append("A dash: the slots were never all generating. Raise --tokens, or send no more prompts than slots.")
    if len(result.stock.turns) < 2:
        notes.append("There was time for only one start of each side, so the noise may be larger: raise --seconds.")
    if max(map(max, workload.rounds)) < TELLING_LENGTH:
        notes.append(f"The backend may leave prompts this short to llama.cpp: try --prompts {2 * TELLING_LENGTH}.")
    above = [
        f"{about['model']}, llama.cpp {about['llama_cpp']}, {about['gpus'] or 'no GPU'}",
        f"Flags: {shlex.join(result.flags) or 'none'}. Answers of {workload.n_token} tokens.",
        *([f"Variables: {about['variables']}"] if about["variables"] else []),
    ]
    soak = [f"Soak, {reading}." for reading in result.soak]
    below = [*notes, _taken(result.ours), _agreement(result.agreement), *soak, *_advice(result)]
    sizes = ["--prompts", *map(_spelled, workload.rounds), "--tokens", str(workload.n_token)]
    command = ["ggml-ssd", "compare", "-m", about["model"], *sizes, *(["--", *result.flags] if result.flags else [])]
    return Table(
        above, ["Prompts", "Measure", "Stock", "ggml-ssd", "Change"], "<<>>>", rows, below, shlex.join(command)
    )


def _record(value: Speed | Gain | None) -> dict[str, Any] | None:
    return dataclasses.asdict(value) if value else None


def to_json(result: Comparison) -> dict[str, Any]:
    sides, advice = {"stock": result.stock, "ours": result.ours}, result.advice

    def measured(index: int, metric: Metric) -> dict[str, Any]:
        speeds = {name: _record(side.speed(index, metric)) for name, side in sides.items()}
        return speeds | {"change": _record(result.ours.gain_over(result.stock, index, metric))}

    return {
        **result.environment,
        "flags": result.flags,
        "n_token": result.workload.n_token,
        "rounds": [
            {"prompts": lengths} | {str(metric): measured(index, metric) for metric in _LABELS}
            for index, lengths in enumerate(result.workload.rounds)
        ],
        **{
            name: {"n_start": len(side.turns), "attached": side.attached, "taken": dict(side.taken)}
            for name, side in sides.items()
        },
        "agreement": dataclasses.asdict(result.agreement),
        "trials": [
            {
                "flags": trial.flags,
                "metric": trial.metric,
                "n_start": len(trial.side.turns),
                "change": _record(trial.gain(result.ours)),
                "failure": trial.failure,
                "advised": trial in advice,
            }
            for trial in result.trials
        ],
        "soak": [reading._asdict() for reading in result.soak],
    }
