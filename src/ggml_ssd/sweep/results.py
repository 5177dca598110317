"""What a sweep has measured so far."""

from dataclasses import dataclass, field
from typing import Any

from ggml_ssd.sweep.plan import Plan
from ggml_ssd.sweep.speed import Gain, Speed

OUT_OF_MEMORY = "out of memory"


@dataclass
class Series:
    """The runs of one row in one configuration."""

    samples: list[float] = field(default_factory=list)  # tokens a second
    paths: list[str] = field(default_factory=list)  # of the rule `scan`
    declined: list[str] = field(default_factory=list)  # that rule's reasons
    taken: dict[str, int] = field(default_factory=dict)  # by rule; the scans include those inside mixers
    scratch_bytes: int = 0
    failure: str | None = None  # OUT_OF_MEMORY, or llama-bench's own words

    @property
    def speed(self) -> Speed | None:
        return Speed.of(self.samples) if self.samples and not self.failure else None

    @property
    def scan_paths(self) -> list[str]:
        """Our kernels that ran scans. The short mixer's one path does so without the rule `scan`."""
        return self.paths + (["recurrent"] if self.taken.get("short_mixer") else [])

    @property
    def path(self) -> str:
        """Who ran the scans."""
        return ("+".join(self.scan_paths) or "stock") if self.speed else ""

    @property
    def scope(self) -> str:
        """What the backend ran. "scan" stands for scans without their mixers."""
        counts = self.taken | {"scan": self.taken.get("scan", 0) - self.taken.get("mixer", 0)}
        return "+".join(rule for rule, count in sorted(counts.items()) if count) if self.speed else ""

    def gain_over(self, before: "Series", drift: float = 0) -> Gain | None:
        old, new = before.speed, self.speed
        return Gain.between(old, new, drift) if old and new else None


@dataclass
class Row:
    """One test: the prompt at one ubatch size, or generation in one sequence or in several."""

    ubatch: int | None  # None for generation
    stock: Series = field(default_factory=Series)
    ours: Series = field(default_factory=Series)
    lowered: Series | None = None  # ours with the threshold put below this ubatch, where it is not already
    n_seq: int | None = None  # that generate at once; None in llama-bench's tests

    @property
    def title(self) -> str:
        if self.n_seq:
            return f"{self.n_seq} parallel sequence{'s' * (self.n_seq != 1)}"
        return f"ubatch {self.ubatch}" if self.ubatch else "generation"

    @property
    def gain(self) -> Gain | None:
        return self.ours.gain_over(self.stock)

    def series(self) -> dict[str, Series]:
        return {"stock": self.stock, "ours": self.ours} | ({"lowered": self.lowered} if self.lowered else {})


@dataclass
class Sweep:
    """A plan, where it ran, and its rows: the prompt's by rising ubatch, then generation."""

    plan: Plan
    environment: dict[str, Any]  # flat; `measure.environment` lists its keys
    started: str  # ISO 8601
    rows: list[Row] = field(default_factory=list)
    parallel_rows: list[Row] = field(default_factory=list)  # by rising count of sequences
    # The SHA-256 of each file that it may replace, by name. None in a saved sweep that does not say.
    reports: dict[str, str] | None = field(default_factory=dict)

    @property
    def all_rows(self) -> list[Row]:
        return self.rows + self.parallel_rows

    @property
    def drift(self) -> float:
        """The largest difference beyond the noise, as a fraction, in a row where the backend took nothing."""
        gains = (row.gain for row in self.all_rows if not (row.ours.scope or row.ours.paths))
        return max((abs(gain.value) for gain in gains if gain and not gain.is_noise), default=0)

    @property
    def prompt_rows(self) -> list[Row]:
        return [row for row in self.rows if row.ubatch]

    def runs_left(self, series: Series) -> int:
        return 0 if series.failure else max(0, self.plan.rounds - len(series.samples) // self.plan.repetitions)

    def all_series(self) -> list[Series]:
        return [series for row in self.all_rows for series in row.series().values()]

    @property
    def n_run_left(self) -> int:
        return sum(map(self.runs_left, self.all_series()))

    @property
    def failures(self) -> list[Series]:
        """The series that failed, and not for want of memory."""
        return [series for series in self.all_series() if series.failure not in (None, OUT_OF_MEMORY)]

    def test_name(self, row: Row) -> str:
        """As llama-bench names it, with any count of sequences after that."""
        if row.n_seq:
            return f"tg{self.plan.n_gen} x{row.n_seq}"
        return f"pp{self.plan.n_prompt}" if row.ubatch else f"tg{self.plan.n_gen}"

    def conditions(self) -> dict[str, Any]:
        """All that two figures must share to be figures of the same thing."""
        plan = self.plan
        flags = {"-p": plan.n_prompt, "-n": plan.n_gen, "-b": plan.n_batch, "-r": plan.repetitions}
        return flags | {"-fa": plan.flash_attn, "other flags": " ".join(plan.other_flags)} | self.environment

    def differences(self, later: "Sweep") -> list[str]:
        """The conditions that differ, in words."""
        old, new = self.conditions(), later.conditions()
        return [f"{key} {old.get(key)!r} -> {new.get(key)!r}" for key in old | new if old.get(key) != new.get(key)]
