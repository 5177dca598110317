"""The runs of sizes at which a rule gains, each with its fastest engine."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ggml_ssd.sweep.table import Table
from ggml_ssd.tune.race import Race


@dataclass(frozen=True)
class Run:
    least: int
    most: int | None = None  # None: there is no limit
    engine: str = ""  # empty for a rule that has no choice

    def __str__(self) -> str:
        sizes = f"{self.least} to {self.most}" if self.most else f"from {self.least}"
        return f"{sizes} on {self.engine}" if self.engine else sizes


@dataclass(frozen=True)
class Finding:
    rule: str
    case: str
    runs: Sequence[Run] | None = None  # ascending. None: the search did not end.
    speedups: dict[int, float] = field(default_factory=dict)  # by size, on the build that gains least
    note: str = ""  # why it did not end
    is_wrong: bool = False

    @property
    def key(self) -> str:
        """In a tuning record."""
        return f"{self.rule}:{self.case}" if self.case else self.rule

    @property
    def verdict(self) -> str:
        if self.runs is None:
            return "WRONG, so off" if self.is_wrong else "not measured"
        return ", ".join(map(str, self.runs)) or "never"

    def document(self) -> dict[str, Any]:
        """`least` and `most` are the ends of all the runs together, and `least` is 0 where there is none."""
        least, most = (
            (self.runs[0].least, self.runs[-1].most) if self.runs else (None if self.runs is None else 0, None)
        )
        return asdict(self) | {"least": least, "most": most}


def _border(lower: Race, upper: Race) -> tuple[int, int]:
    """One winner's last size, and the next one's first. Sizes between two races need an engine that gains in both."""
    goes_up = lower.winner is not None and upper.gains(lower.winner)
    goes_down = upper.winner is not None and lower.gains(upper.winner)
    if not (goes_up or goes_down):
        return lower.size, upper.size
    last = math.isqrt(lower.size * upper.size) if goes_up and goes_down else upper.size - 1 if goes_up else lower.size
    return last, last + 1


def runs_of(races: Sequence[Race]) -> list[Run]:
    """Of one trial, in ascending order."""
    runs: list[Run] = []
    for lower, race in zip([None, *races], races, strict=False):
        if (engine := race.winner) is None:
            continue
        least = race.size
        if lower and lower.winner == engine:
            least = runs.pop().least
        elif lower and lower.winner is not None:
            last, least = _border(lower, race)
            runs[-1] = replace(runs[-1], most=last)
        is_open = race is races[-1] and not race.trial.has_most
        runs.append(Run(least, None if is_open else race.size, engine))
    return runs


def table(card: str, findings: Sequence[Finding], margin: float, ending: str) -> Table:
    def details(finding: Finding) -> str:
        return finding.note or "  ".join(f"{size}: {ratio:.2f}x" for size, ratio in sorted(finding.speedups.items()))

    lines = [[each.key, each.verdict, details(each)] for each in sorted(findings, key=lambda each: each.rule)]
    title = f"{card}: the sizes at which each rule is {1 + margin:g}x stock or more"
    return Table([title], ["rule", "taken", "speed-up by size"], "<<<", lines, [ending])
