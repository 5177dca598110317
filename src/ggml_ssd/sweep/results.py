"""What a sweep has measured so far."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ggml_ssd.sweep.plan import Case, Plan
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
    """One test: a prompt at one ubatch size, or generation in one sequence or in several. `Case` has the sizes."""

    ubatch: int | None
    stock: Series = field(default_factory=Series)
    ours: Series = field(default_factory=Series)
    lowered: Series | None = None  # ours with the threshold put below this ubatch, where it is not already
    n_seq: int | None = None
    n_prompt: int = 0
    depth: int = 0
    n_cpu_moe: int = 0

    @property
    def case(self) -> Case:
        return Case(self.n_cpu_moe, self.depth, self.n_prompt, self.ubatch, self.n_seq)

    def setting(self, flags: Collection[str]) -> str:
        """Its values of these flags, as in `-p 512 -d 4096`."""
        values = ({"-p": self.n_prompt} if self.ubatch else {}) | {"-d": self.depth, "-ncmoe": self.n_cpu_moe}
        return " ".join(f"{flag} {value}" for flag, value in values.items() if flag in flags)

    @property
    def gain(self) -> Gain | None:
        return self.ours.gain_over(self.stock)

    def series(self) -> dict[str, Series]:
        return {"stock": self.stock, "ours": self.ours} | ({"lowered": self.lowered} if self.lowered else {})


@dataclass
class Sweep:
    """A plan, where it ran, and its rows, in the order of the plan's cases."""

    plan: Plan
    environment: dict[str, Any]  # flat; `measure.environment` lists its keys
    started: str  # ISO 8601
    rows: list[Row] = field(default_factory=list)
    parallel_rows: list[Row] = field(default_factory=list)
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

    def prompt_groups(self) -> list[list[Row]]:
        """The prompts' rows that differ only in their ubatch.

        The first group is the main one: of those that ran, it has the longest prompt, then the least depth, and then
        the fewest experts on the CPU.
        """
        groups: dict[tuple[int, int, int], list[Row]] = {}
        for row in self.prompt_rows:
            groups.setdefault((-row.n_prompt, row.depth, row.n_cpu_moe), []).append(row)
        return sorted((groups[key] for key in sorted(groups)), key=lambda rows: not any(row.ours.speed for row in rows))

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

    def title(self, row: Row) -> str:
        """A row's name in a sentence."""
        if row.n_seq:
            kind = f"{row.n_seq} parallel sequence{'s' * (row.n_seq != 1)}"
        else:
            kind = f"ubatch {row.ubatch}" if row.ubatch else "generation"
        return f"{kind} with {setting}" if (setting := row.setting(self.plan.varied)) else kind

    def test_name(self, row: Row, varied: Collection[str]) -> str:
        """As llama-bench names it, with any count of sequences, and with -d and -ncmoe if they are `varied`."""
        name = f"pp{row.n_prompt}" if row.ubatch else f"tg{self.plan.n_gen}" + f" x{row.n_seq}" * bool(row.n_seq)
        return name + f" @ d{row.depth}" * ("-d" in varied) + f" ncmoe {row.n_cpu_moe}" * ("-ncmoe" in varied)

    def conditions(self) -> dict[str, Any]:
        """All that two figures must share to be figures of the same thing."""
        plan = self.plan
        lists = {flag: list(values) if len(values) > 1 else values[0] for flag, values in plan.lists.items()}
        flags = lists | {"-n": plan.n_gen, "-b": plan.n_batch, "-r": plan.repetitions}
        return flags | {"-fa": plan.flash_attn, "other flags": " ".join(plan.other_flags)} | self.environment

    def differences(self, later: "Sweep", but: Collection[str] = ()) -> list[str]:
        """The conditions that differ, in words."""
        old, new = self.conditions(), later.conditions()
        keys = (key for key in old | new if key not in but and old.get(key) != new.get(key))
        return [f"{key} {old.get(key)!r} -> {new.get(key)!r}" for key in keys]

    def conflicts(self, later: "Sweep") -> list[str]:
        """The differences that keep `later` from resuming this sweep. A list that shares a value extends it."""
        shared = [flag for flag, values in self.plan.lists.items() if set(values) & set(later.plan.lists[flag])]
        return self.differences(later, but=shared)
