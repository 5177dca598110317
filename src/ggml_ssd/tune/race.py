"""What the timings of one size say: which engine is the fastest there, or stock, and what is still in doubt."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ggml_ssd.spec.trials import Trial
from ggml_ssd.tune.worker import Outcome, Point

# The share by which a long timing may move a short one's speed-up. A power limit slows arithmetic, and leaves the
# memory's clock alone. Neither figure has been measured on a GeForce.
_PROMPT_DRIFT, _FEW_TOKENS_DRIFT = 0.15, 0.03
_TIE = 0.02  # by which an engine must beat one that its trial lists earlier


@dataclass(frozen=True)
class _Estimate:
    speedup: float
    doubt: float  # the share by which it may be off
    is_long: bool

    @property
    def low(self) -> float:
        return self.speedup / (1 + self.doubt)

    @property
    def high(self) -> float:
        return self.speedup * (1 + self.doubt)


def _scatter(seconds: Sequence[float]) -> float:
    """Of the median over the quickest fifth. A disturbance only ever slows a sample."""
    return statistics.median(seconds) / sorted(seconds)[(len(seconds) - 1) // 5] - 1


class Race:
    """Its trial's engines against stock, at one size. An engine counts by the build on which it gains least."""

    def __init__(self, trial: Trial, size: int, margin: float) -> None:
        self.trial, self.size, self._margin = trial, size, margin
        self._estimates: dict[str, dict[int, _Estimate]] = {}  # by engine and build

    def add(self, point: Point, outcome: Outcome) -> None:
        drift = 0 if point.is_long else _FEW_TOKENS_DRIFT if self.trial.rank.has_few_tokens else _PROMPT_DRIFT
        for engine, seconds in outcome.ours.items():
            speedup = statistics.median(outcome.stock) / statistics.median(seconds)
            doubt = drift + math.hypot(_scatter(outcome.stock), _scatter(seconds))
            self._estimates.setdefault(engine, {})[point.build] = _Estimate(speedup, doubt, point.is_long)

    def _weakest(self, engine: str) -> _Estimate:
        return min(self._estimates[engine].values(), key=lambda each: each.speedup)

    def hopefuls(self, n_build: int) -> list[str]:
        """The engines that have run the first `n_build` builds, and have not clearly lost on any."""
        return [
            engine
            for engine in self.trial.engines
            if len(estimates := self._estimates.get(engine, {}).values()) == n_build
            and all(each.high >= 1 + self._margin for each in estimates)
        ]

    def gains(self, engine: str) -> bool:
        """By the margin, and by more than its timings leave in doubt."""
        return engine in self.hopefuls(len(self.trial.builds)) and all(
            each.speedup >= 1 + max(self._margin, each.doubt) for each in self._estimates[engine].values()
        )

    @property
    def winner(self) -> str | None:
        """None is stock."""
        speedups = {engine: self._weakest(engine).speedup for engine in self.trial.engines if self.gains(engine)}
        return next((engine for engine in speedups if speedups[engine] * (1 + _TIE) >= max(speedups.values())), None)

    @property
    def speedup(self) -> float:
        """The winner's, or else the best."""
        engines = self._estimates if self.winner is None else [self.winner]
        return max(self._weakest(engine).speedup for engine in engines)

    @property
    def surely_gains(self) -> bool:
        engines = filter(self.gains, self.trial.engines)
        return any(all(each.low >= 1 + self._margin for each in self._estimates[engine].values()) for engine in engines)

    def next_long_timing(self) -> Point | None:
        """One that could change the winner, of the engines that could still be it."""
        weakest = {engine: self._weakest(engine) for engine in self.hopefuls(len(self.trial.builds))}
        if not weakest:
            return None
        best = self._estimates[max(weakest, key=lambda engine: weakest[engine].speedup)].values()
        likely, least = min(each.speedup for each in best), min(each.low for each in best)
        rivals = [engine for engine, each in weakest.items() if each.high >= likely or each.speedup >= least]
        doubts = [
            (each.speedup, build)
            for engine in rivals
            for build, each in self._estimates[engine].items()
            if not each.is_long and each.low < (weakest[engine].speedup if len(rivals) > 1 else 1 + self._margin)
        ]
        if not doubts:
            return None
        _, build = min(doubts)
        engines = [engine for engine in rivals if not self._estimates[engine][build].is_long]
        return Point(self.trial, build, self.size, engines, is_long=True)
