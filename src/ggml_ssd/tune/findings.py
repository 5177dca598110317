"""Searches each trial's sizes for those at which its rule gains."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ggml_ssd.spec.trials import Trial
from ggml_ssd.sweep.table import Table
from ggml_ssd.tune.worker import Outcome, Point

Measure = Callable[[Point], Outcome]


@dataclass(frozen=True)
class Finding:
    rule: str
    case: str
    least: int | None = None  # size that gains. 0: none does. None: the search did not end.
    most: int | None = None  # None: there is no limit
    speedups: dict[int, float] = field(default_factory=dict)  # by size, on the build that gains least
    note: str = ""  # why it did not end
    is_wrong: bool = False

    @property
    def key(self) -> str:
        """In a tuning record."""
        return f"{self.rule}:{self.case}" if self.case else self.rule

    @property
    def verdict(self) -> str:
        if self.least is None:
            return "WRONG, so off" if self.is_wrong else "not measured"
        return "never" if not self.least else f"{self.least} to {self.most}" if self.most else f"from {self.least}"


def search(trial: Trial, measure: Measure, margin: float) -> Finding:
    """It comes down from the largest size. A rule with no limit must gain from there on, so a loss ends its search.

    Any other gets the longest run of sizes that gain.
    """
    speedups: dict[int, float] = {}
    runs: list[list[int]] = [[]]
    for size in reversed(trial.sizes):
        for build in trial.builds:
            outcome = measure(Point(trial, build, size))
            if outcome.speedup is None:
                note = f"at {size}, {outcome.note}"
                return Finding(trial.rule, trial.case, speedups=speedups, note=note, is_wrong=outcome.is_wrong)
            speedups[size] = min(outcome.speedup, speedups.get(size, math.inf))
        if speedups[size] >= 1 + margin:
            runs[-1].append(size)
        elif trial.has_most:
            runs.append([])
        else:
            break
    best = max(reversed(runs), key=len)
    return Finding(
        trial.rule, trial.case, min(best, default=0), max(best) if best and trial.has_most else None, speedups
    )


def search_all(trials: Iterable[Trial], measure: Measure, margin: float, deadline: float) -> Iterator[Finding]:
    """Until `deadline`, by time.monotonic. A rule that is found wrong gets no more trials."""

    def in_time(point: Point) -> Outcome:
        return measure(point) if time.monotonic() < deadline else Outcome(note="the time ran out")

    wrong: set[str] = set()
    for trial in trials:
        if trial.rule not in wrong and time.monotonic() < deadline:
            finding = search(trial, in_time, margin)
            if finding.is_wrong:
                wrong.add(trial.rule)
            yield finding


def table(card: str, findings: Sequence[Finding], margin: float, ending: str) -> Table:
    def details(finding: Finding) -> str:
        return finding.note or "  ".join(f"{size}: {ratio:.2f}x" for size, ratio in sorted(finding.speedups.items()))

    lines = [[each.key, each.verdict, details(each)] for each in sorted(findings, key=lambda each: each.rule)]
    title = f"{card}: the sizes at which each rule is {1 + margin:g}x stock or more"
    return Table([title], ["rule", "taken", "speed-up by size"], "<<<", lines, [ending])
