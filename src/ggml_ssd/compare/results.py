"""What a comparison measured, and which of its differences are beyond the noise."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from ggml_ssd.compare.agreement import Agreement
from ggml_ssd.compare.soak import Reading
from ggml_ssd.compare.workload import Timing, Workload
from ggml_ssd.sweep.speed import Gain, Speed

Metric = Literal["first_token", "prompt", "generation"]


@dataclass
class Side:
    """One way to run the server, over all the times that it was started."""

    turns: list[list[list[Timing]]] = field(default_factory=list)  # by start, round and repetition
    attached: bool = False
    taken: Counter[str] = field(default_factory=Counter)

    def samples(self, index: int, metric: Metric) -> list[list[float]]:
        """Of one round, by start."""
        values = ([value for timing in turn[index] if (value := getattr(timing, metric))] for turn in self.turns)
        return list(filter(None, values))

    def speed(self, index: int, metric: Metric) -> Speed | None:
        samples = [value for turn in self.samples(index, metric) for value in turn]
        return Speed.of(samples) if samples else None

    def drift(self, index: int, metric: Metric) -> float:
        """How far apart two starts of the same server came out, as a fraction."""
        means = list(map(fmean, self.samples(index, metric)))
        return max(means) / min(means) - 1 if means else 0

    def gain_over(self, other: "Side", index: int, metric: Metric) -> Gain | None:
        before, after = other.speed(index, metric), self.speed(index, metric)
        drift = max(self.drift(index, metric), other.drift(index, metric))
        return Gain.between(before, after, drift) if before and after else None


@dataclass
class Trial:
    """Flags that are added to the user's, and timed with the backend on the first round."""

    flags: list[str]
    metric: Metric  # that they are meant to improve
    side: Side = field(default_factory=Side)
    failure: str | None = None

    def gain(self, ours: Side) -> Gain | None:
        return self.side.gain_over(ours, 0, self.metric)

    def is_promising(self, ours: Side) -> bool:
        gain = self.gain(ours)
        other = self.side.gain_over(ours, 0, "generation" if self.metric == "prompt" else "prompt")
        costs = other and other.value < 0 and not other.is_noise
        return bool(gain and gain.pays and not costs and not self.failure)

    def is_advised(self, ours: Side) -> bool:
        """One start alone may have met a quiet moment."""
        return len(self.side.turns) > 1 and self.is_promising(ours)


@dataclass
class Comparison:
    environment: dict[str, str]
    flags: list[str]  # fit to be printed
    workload: Workload
    stock: Side
    ours: Side
    agreement: Agreement
    trials: list[Trial]
    soak: list[Reading]

    @property
    def advice(self) -> list[Trial]:
        """Of the values of one flag, the best."""
        advised = [trial for trial in self.trials if trial.is_advised(self.ours)]
        advised.sort(key=lambda trial: gain.value if (gain := trial.gain(self.ours)) else 0)
        return list({trial.flags[0]: trial for trial in advised}.values())[::-1]
