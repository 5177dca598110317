"""Times a rule beside stock, by running `ggml-ssd bench`, which checks each column first."""

import json
import sys
from dataclasses import dataclass
from typing import Any

from ggml_ssd.check.launcher import Launcher
from ggml_ssd.check.runner import log_lines
from ggml_ssd.hosts.host import describe_exit
from ggml_ssd.spec import Spec


@dataclass(frozen=True)
class TimedRow:
    case: str
    stock_us: float
    ours_us: float
    detail: str  # what ours ran


@dataclass(frozen=True)
class TimingResult:
    op: str
    command: str
    problems: list[str]
    seconds: float
    rows: list[TimedRow]
    log: list[str]  # if the benchmark itself failed

    @property
    def ok(self) -> bool:
        return not self.problems


def _read(own: str, document: dict[str, Any]) -> tuple[list[TimedRow], list[str]]:
    """The benchmark lets a column go untimed if the backend declines. Here that is a failure."""
    rows, problems = [], [f"{column}: {reason}" for column, reason in document.get("dropped", {}).items()]
    for row in document["rows"]:
        label, cells = row["label"], row["cells"]
        if untimed := [column for column in ("stock", own) if not cells.get(column, {}).get("us")]:
            problems += [f"{each}, for {label}: {cells.get(each, {}).get('detail', 'left out')}" for each in untimed]
        else:
            ours = cells[own]
            rows.append(TimedRow(label, cells["stock"]["us"], ours["us"], ours["detail"]))
    return rows, problems


def run_timing(spec: Spec, device: str, launcher: Launcher) -> TimingResult:
    own, sizes = "host" if "host" in spec.columns else "on", spec.example if device == "cuda" else spec.cpu_example
    arguments = ["bench", f"--{spec.name}", *sizes.split(), "--columns", "stock", own, "--device", device]
    done = launcher.run([sys.executable, "-m", "ggml_ssd", *arguments, "--json"])
    try:
        rows, problems = _read(own, json.loads(done.stdout))
    except json.JSONDecodeError:
        rows, problems = [], []
    log = []
    if not problems and (done.status != 0 or not rows):
        ending = "its time ran out" if done.status is None else f"it ended: {describe_exit(done.status)}"
        problems, log = [ending], log_lines(done)
    return TimingResult(spec.name, " ".join(["ggml-ssd", *arguments]), problems, done.seconds, rows, log)
